"""The messages to and from a grader process. Its first request is one of the two setups."""

from typing import Any

from loraworks.grading.judges import Question, Reply
from loraworks.grading.samples import Grade
from loraworks.ipc.messages import Message
from loraworks.spec.graders import ScoreModelGrader, SingleGrader

CPU_SECONDS = 2  # after this much on one answer, the kernel ends a pattern, a schema or a similarity


class ScorersSetup(Message):
    """Asks the process to load graders. The reply is `GraderReady` or an `ErrorEvent`."""

    graders: dict[str, SingleGrader]
    files: dict[str, str]  # of the Python graders among them


class JudgeSetup(Message):
    """Asks the process to load a grading model. The reply is `GraderReady` or an `ErrorEvent`."""

    grader: ScoreModelGrader
    model: str  # a hub id or a folder, which may be a run's
    base_only: bool  # for a run, whether its base model is meant
    device: str


class GraderReady(Message):
    pass


class GradeRequest(Message):
    key: str  # in the setup's `graders`
    arguments: list[Any]


class GradeEvent(Message):
    grade: Grade


class JudgeRequest(Message):
    questions: list[Question]


class JudgeEvent(Message):
    replies: list[Reply | Grade]
