"""Refusing a change that would make a paused run end before the step that it has reached."""

import json
import math

from app.store import layout
from app.store.storage import Storage
from app.store.tables import ProjectRow
from loraworks.errors import ConflictError
from loraworks.formats import outputs
from loraworks.spec import Spec
from loraworks.spec.job import FIRST_RELEASE_SCHEDULE


def check_new_length(storage: Storage, project: ProjectRow, spec: Spec) -> None:
    before, step = Spec.parse(project.spec), project.job.progress.get("current_step", 0)
    if not step or (spec.max_steps, spec.num_epochs) == (before.max_steps, before.num_epochs):
        return
    total = spec.max_steps or _steps_in_epochs(storage, project, spec)
    if total is not None and total < step:
        name = "max_steps" if spec.max_steps else "num_epochs"
        verb = "could" if getattr(spec, name) == "auto" else "would"
        raise ConflictError(
            f"{name} {verb} end the run at step {total}, but it is paused at step {step}. Set max_steps to "
            f"{step} or more, or cancel the project first, and it will start over.",
            name,
        )


def _steps_in_epochs(storage: Storage, project: ProjectRow, spec: Spec) -> int | None:
    """Work the run's length out from its data report and its plan. Return None if they cannot tell."""
    data_report, plan = (
        b"".join(storage.read_chunks(layout.project_path(project.id, str(project.job.folder), name)))
        for name in (outputs.DATA_REPORT, outputs.PLAN)
    )
    if not (data_report and plan):
        return None
    data = json.loads(data_report)
    if spec.num_epochs == "auto":  # only the trainer resolves that, so take the fewest that it could be
        if "examples_per_epoch" in data:  # an image job
            return None
        fewest = FIRST_RELEASE_SCHEDULE["num_epochs"] if spec.defaults_version == 1 else 1
        spec = spec.model_copy(update={"num_epochs": fewest})
    examples = data.get("examples_per_epoch") or data["train_sequences"]
    return spec.steps_in_epochs(math.ceil(examples / json.loads(plan)["examples_per_step"]))
