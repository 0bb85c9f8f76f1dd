"""Refusing a grader that cannot be loaded, before a project with it is stored."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from app.admission import CallerLeft
from app.context import Context
from app.store import inputs
from loraworks.errors import SpecError
from loraworks.grading.parts import GraderContext
from loraworks.grading.runner import GraderRunner
from loraworks.spec.graders import Grader, judges_in
from loraworks.spec.model_names import is_hub_id_or_folder
from loraworks.spec.paths import exists

_CHECK_SECONDS = 15  # what has not loaded by then is left to the job

_slots = threading.Semaphore(4)  # each check may start a process


def check_graders(context: Context, graders: Mapping[str, Grader]) -> None:
    """`graders` has each by its setting, with its paths confined. No grading model is loaded."""
    deadline = time.monotonic() + _CHECK_SECONDS

    def poll() -> None:
        if context.admission.caller_left.is_set():
            raise CallerLeft
        if time.monotonic() > deadline:
            raise TimeoutError

    with context.database.read() as session:
        inputs.judge_projects(session, graders, context.caller.owner_filter)
    for param, judge in judges_in(graders):
        is_folder = is_hub_id_or_folder(judge.model) and Path(judge.model).is_absolute()
        if is_folder and not exists(Path(judge.model)):
            raise SpecError(
                f"{param} is neither a folder that exists, a hub id, a project nor one of "
                "LORAWORKS_JUDGE_MODELS. Correct the name.",
                param,
            )
    without_models = GraderContext(home=context.settings.home, judge=lambda *_: [], poll=poll)
    with suppress(TimeoutError):
        for param, grader in graders.items():
            with _slots:
                poll()
                GraderRunner(grader, param, without_models).close()
