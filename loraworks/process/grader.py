"""The grader process, which runs graders or holds a grading model. Its parent ends it if it takes too long.

Only a grading model makes it import torch.
"""

import signal
from pathlib import Path

from loraworks.errors import LoraworksError, SpecError
from loraworks.grading import messages
from loraworks.grading.scorers import described, guarded, loading_grader, scorer_for
from loraworks.ipc.parent import ParentConnection
from loraworks.spec.graders import PythonGrader, SingleGrader, TextSimilarityGrader
from loraworks.system.process_tree import die_with_parent


def _limit_cpu_time(grader: SingleGrader | None) -> None:
    """A Python grader has its own `timeout_seconds` instead."""
    unlimited = grader is None or isinstance(grader, PythonGrader)
    signal.setitimer(signal.ITIMER_PROF, 0 if unlimited else messages.CPU_SECONDS)


def _run_graders(parent: ParentConnection, setup: messages.ScorersSetup) -> None:
    scorers = {}
    for key, grader in setup.graders.items():
        _limit_cpu_time(None if isinstance(grader, TextSimilarityGrader) else grader)  # NLTK loads slowly
        with loading_grader(key):
            scorers[key] = scorer_for(grader, Path(setup.files[key]) if key in setup.files else None)
    parent.send(messages.GraderReady())
    while True:
        request = parent.receive(messages.GradeRequest)
        _limit_cpu_time(setup.graders[request.key])
        parent.send(messages.GradeEvent(grade=guarded(scorers[request.key], *request.arguments)))


def _run_judge(parent: ParentConnection, setup: messages.JudgeSetup) -> None:
    from loraworks.run.preload import preload_libraries

    preload_libraries()
    from loraworks.chat.judge import LoadedJudge

    with loading_grader(setup.grader.title):
        judge = LoadedJudge(setup)
    parent.send(messages.GraderReady())
    while True:
        parent.send(
            messages.JudgeEvent(replies=judge.answer(parent.receive(messages.JudgeRequest).questions))
        )


def main() -> None:
    die_with_parent()
    parent = ParentConnection.on_standard_streams()
    try:
        if isinstance(setup := parent.requests.get(), messages.JudgeSetup):
            _run_judge(parent, setup)
        elif isinstance(setup, messages.ScorersSetup):
            _run_graders(parent, setup)
    except Exception as error:
        parent.send_error(error if isinstance(error, LoraworksError) else SpecError(described(error)))


if __name__ == "__main__":
    main()
