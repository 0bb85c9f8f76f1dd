"""Choosing where each part of a grader runs: here, on a thread, in a child process or on a server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from loraworks.errors import GraderError, SpecError
from loraworks.grading import functions, judges, messages
from loraworks.grading.isolation import GraderProcess, grade_on_thread
from loraworks.grading.judge_server import ask_server
from loraworks.grading.samples import Grade, Poll
from loraworks.grading.scorers import guarded, scorer_for
from loraworks.spec import graders
from loraworks.spec.model_names import OPENAI_MODEL, PROJECT_MODEL, is_on_judge_server
from loraworks.spec.paths import default_home, exists

# Grades several answers with one grader, given the arguments for each.
Part = Callable[[list[list[Any]], Poll], Sequence[Grade]]

# These take time in proportion to their texts, so they need no limit.
_IN_THIS_PROCESS = (graders.StringCheckGrader, graders.NumberGrader, graders.ToolCallGrader)
_BUILT_IN_SECONDS = 60  # their own limit is on CPU time, so this matters only on a machine that stalls
_LOAD_SECONDS, _LOAD_MODEL_SECONDS = 120, 3600


@dataclass(frozen=True)
class GraderContext:
    """What a grader needs besides its settings."""

    device: str = "auto"  # for a grading model
    # As in a job's request, where a project that grades has its exported folder under its id.
    uploads: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    home: Path = field(default_factory=default_home)
    judge: judges.Judge | None = None  # answers for the models that would otherwise be loaded
    poll: Poll = lambda: None  # is called while the grader loads


class Parts:
    """A grader's parts by their keys, and the processes that they use. No process is started yet."""

    def __init__(self, grader: graders.Grader, param: str, context: GraderContext) -> None:
        self._param, self._context = param, context
        self._judges: dict[str, GraderProcess] = {}
        self._on_server: dict[str, graders.ScoreModelGrader] = {}
        self._in_child: dict[str, graders.SingleGrader] = {}
        self.by_key = {key: self._part(key, part) for key, part in grader.parts().items()}
        installed = {key: g for key, g in self._in_child.items() if isinstance(g, graders.PythonGrader)}
        files = {key: str(functions.installed_file(each, param)) for key, each in installed.items()}
        setup = messages.ScorersSetup(graders=self._in_child, files=files)
        self._child = GraderProcess(setup, grader.title, param, context.home, _LOAD_SECONDS)

    def load_scorers(self, poll: Poll) -> None:
        if self._in_child:
            self._child.start(poll)

    def load_judges(self, poll: Poll) -> None:
        for process in self._judges.values():
            process.start(poll)

    def try_server(self, poll: Poll) -> None:
        for grader in self._on_server.values():
            (reply,) = ask_server(grader, [judges.question_for(grader, ["Hello."] * len(grader.input))], poll)
            if isinstance(reply, Grade) and not reply.timed_out:  # a slow server may still be starting
                raise GraderError(
                    f'The grader "{grader.title}" {reply.error}, so training has not begun. The operator can '
                    f'check that address, LORAWORKS_JUDGE_API_KEY, and that it serves "{grader.model}".',
                    self._param,
                )

    def close(self) -> None:
        for process in (self._child, *self._judges.values()):
            process.close()

    def _part(self, key: str, grader: graders.SingleGrader) -> Part:
        if isinstance(grader, graders.ScoreModelGrader):
            return partial(_judged, grader, self._judge_for(grader))
        if isinstance(grader, _IN_THIS_PROCESS):
            scorer = scorer_for(grader)
            return lambda batch, poll: [guarded(scorer, *arguments) for arguments in batch]
        seconds = getattr(grader, "timeout_seconds", _BUILT_IN_SECONDS)
        if isinstance(grader, graders.PythonGrader) and (function := functions.provided_function(grader)):
            grade = partial(grade_on_thread, partial(functions.call_function, function))
        else:
            self._in_child[key], grade = grader, partial(self._grade_in_child, key)
        return lambda batch, poll: [grade(arguments, seconds, poll) for arguments in batch]

    def _grade_in_child(self, key: str, arguments: list[Any], seconds: float, poll: Poll) -> Grade:
        request = messages.GradeRequest(key=key, arguments=arguments)
        reply = self._child.ask(request, messages.GradeEvent, seconds, poll)
        return reply if isinstance(reply, Grade) else reply.grade

    def _judge_for(self, grader: graders.ScoreModelGrader) -> judges.Judge:
        if is_on_judge_server(grader.model):
            self._on_server[grader.model] = grader
            return ask_server
        if OPENAI_MODEL.fullmatch(grader.model) and not exists(Path(grader.model)):
            raise SpecError(
                f"The grader's model \"{grader.model}\" is one of OpenAI's. Name an open model, such as "
                "Qwen/Qwen3-8B, or ask the operator to provide it in LORAWORKS_JUDGE_MODELS.",
                self._param,
            )
        if self._context.judge:
            return self._context.judge
        if grader.model not in self._judges:
            self._judges[grader.model] = GraderProcess(
                self._judge_setup(grader), grader.title, self._param, self._context.home, _LOAD_MODEL_SECONDS
            )
        return partial(_ask_process, self._judges[grader.model])

    def _judge_setup(self, grader: graders.ScoreModelGrader) -> messages.JudgeSetup:
        model, uploads = grader.model, self._context.uploads
        if project := PROJECT_MODEL.fullmatch(model):
            if project[1] not in uploads:
                raise SpecError(
                    f'The grader\'s model "{model}" is a project, which only its service can load. Send the '
                    "request there, or download the project and name its folder.",
                    self._param,
                )
            model = uploads[project[1]][0]
        elif exists(folder := Path(model).expanduser()):
            model = str(folder.absolute())  # the process works in another folder
        base_only, device = bool(project and project[2]), self._context.device
        return messages.JudgeSetup(grader=grader, model=model, base_only=base_only, device=device)


def _ask_process(
    process: GraderProcess, grader: graders.ScoreModelGrader, questions: Sequence[judges.Question], poll: Poll
) -> Sequence[judges.Reply | Grade]:
    request = messages.JudgeRequest(questions=list(questions))
    reply = process.ask(request, messages.JudgeEvent, grader.timeout_seconds, poll)
    return [reply] * len(questions) if isinstance(reply, Grade) else reply.replies


def _judged(
    grader: graders.ScoreModelGrader, judge: judges.Judge, batch: list[list[Any]], poll: Poll
) -> list[Grade]:
    replies = judge(grader, [judges.question_for(grader, each) for each in batch], poll) if batch else []
    return [reply if isinstance(reply, Grade) else judges.grade_of(grader, reply) for reply in replies]
