"""A fine-tuning job's request as a spec, and a project as a fine-tuning job."""

import re
import time
from contextlib import suppress
from typing import Any

from app import checkers
from app.context import Context
from app.inference import models
from app.openai import result_files
from app.openai.graders import as_openai_has_it
from app.openai.schemas import FineTuningJob, JobRequest
from app.projects.checks import small_enough_to_check
from app.store import inputs
from app.store.results import summary_of
from app.store.scratch import scratch_folder
from app.store.tables import ProjectRow
from loraworks.errors import DataError, InputError, ModelError, SpecError
from loraworks.ipc.checks import FirstRowRequest
from loraworks.ipc.job_kinds import TRAIN
from loraworks.spec import Spec
from loraworks.spec.job import MAX_GENERATIONS
from loraworks.spec.model_names import OPENAI_MODEL

_BASE_LEARNING_RATE = 2e-4  # the learning rate at a multiplier of 1
_BASE_GENERATIONS = 8  # the answers to each prompt at a compute_multiplier of 1
_OPENAI_NAMES = {
    "base_model": "model",
    "initial_project": "model",
    "dataset_id": "training_file",
    "eval_dataset_id": "validation_file",
    "num_epochs": "n_epochs",
    "learning_rate": "learning_rate_multiplier",
    "dpo_beta": "beta",
    "method": "training_method",
    "grader": "method.reinforcement.grader",
    "num_generations": "compute_multiplier",
    "eval_steps": "eval_interval",
}
_STATUSES = {"created": "validating_files", "paused": "queued", "completed": "succeeded"}


def spec_of(context: Context, request: JobRequest) -> Spec:
    tuning, own = request.settings().model_dump(), request.model_extra or {}
    multiplier, compute = tuning["learning_rate_multiplier"], tuning.get("compute_multiplier", "auto")
    reinforcement = request.method.reinforcement if request.method else None
    theirs = _start(context, request.model) | {
        "dataset_id": request.training_file,
        "eval_dataset_id": request.validation_file,
        "seed": request.seed,
        "method": request.training_method,
        "num_epochs": tuning["n_epochs"],
        "batch_size": tuning["batch_size"],
        "learning_rate": None if multiplier == "auto" else multiplier * _BASE_LEARNING_RATE,
        "dpo_beta": tuning.get("beta"),
        "grader": reinforcement and reinforcement.grader,
        "num_generations": None if compute == "auto" else _generations(compute),
        "eval_steps": tuning.get("eval_interval"),
    }
    theirs = {name: value for name, value in theirs.items() if value not in (None, "auto")}
    for name, other in ({name: name for name in theirs} | {"max_steps": "num_epochs"}).items():
        if name in own and other in theirs:
            theirs_is = _OPENAI_NAMES.get(other, f"hyperparameters.{other}")
            raise SpecError(f"{name} and {theirs_is} set the same thing. Keep one.", name)
    # Rows with true-or-false labels must not turn a job that asks to be supervised into KTO.
    is_supervised = request.method and request.method.type == "supervised"
    objective = {"objective": "sft"} if is_supervised and not own.keys() & {"teacher_model", "grader"} else {}
    settings = {"name": request.suffix} | objective | theirs | own
    # OpenAI trains on the whole file, unless something here asks for a held-out share.
    spec = Spec.parse(settings if Spec.parse(settings).needs_held_out() else {"eval_fraction": 0} | settings)
    if "eval_steps" in theirs and spec.eval_fraction == 0 and not spec.eval_dataset():
        raise SpecError(
            "eval_interval has no effect without a validation_file. Give one, or leave it out.",
            "eval_interval",
        )
    return spec


def _generations(multiplier: float) -> int:
    if not 2 <= (count := round(multiplier * _BASE_GENERATIONS)) <= MAX_GENERATIONS:
        raise SpecError(
            f"compute_multiplier should be from {2 / _BASE_GENERATIONS:g} to "
            f"{MAX_GENERATIONS / _BASE_GENERATIONS:g}, as it multiplies the {_BASE_GENERATIONS} answers to "
            "each prompt.",
            "compute_multiplier",
        )
    return count


def _start(context: Context, name: str) -> dict[str, Any]:
    if OPENAI_MODEL.fullmatch(name):
        raise ModelError(
            f'model "{name}" is OpenAI\'s own, whose weights cannot be had. Name a hub id such as '
            "HuggingFaceTB/SmolLM2-135M-Instruct, or a folder on the server.",
            "model",
        )
    with context.database.read() as session:
        if not (earlier := models.named(context, session, name)):
            return {"base_model": name}
    if earlier.step is not None:
        raise ModelError("Training from a checkpoint is not supported. Name the fine_tuned_model.", "model")
    further = {"initial_project": earlier.project.id} if earlier.variant == "tuned" else {}
    return {"base_model": earlier.project.spec["base_model"]} | further


def method_of(context: Context, request: JobRequest, spec: Spec) -> str | None:
    """Return the method that the first row implies, and refuse a request that asks for another."""
    asked, found = request.method.type if request.method else None, None
    if spec.grader:  # any row can be a prompt
        if asked not in (None, "reinforcement"):
            raise SpecError(f'method.type is "{asked}", but a grader is for "reinforcement".', "method.type")
        return "reinforcement"
    # Any fault in the data is for the project's own check to report.
    with suppress(InputError), scratch_folder(context.settings.home) as scratch:
        with context.database.read() as session:
            uploads = inputs.uploads_of(session, spec, TRAIN, context.caller.owner_filter)
        if training := small_enough_to_check([upload for upload in uploads if upload.id == spec.dataset_id]):
            files = inputs.fetch_uploads(context.storage, training, scratch)
            is_pair = checkers.ask(context, FirstRowRequest(spec=spec, uploads=files)).is_preference_pair
            found = None if is_pair is None else "dpo" if is_pair else "supervised"
    if asked and found and asked != found:
        has = "preference pairs" if found == "dpo" else "no preferred_output and non_preferred_output"
        raise DataError(f'method.type is "{asked}", but training_file has {has}. Change one.', "method.type")
    return found or asked


def with_openai_names(error: InputError) -> InputError:
    """Reword an error about one of our settings, so that it names OpenAI's parameter."""
    ours, dot, inside = (error.param or "").partition(".")
    is_openais = ours == "method" and dot  # our `method` has no fields
    if not is_openais and (theirs := _OPENAI_NAMES.get(ours)):
        return type(error)(re.sub(f"^{ours}(?=[ .])", theirs, error.message), theirs + dot + inside)
    return error


def status_of(project: ProjectRow) -> str:
    """Return OpenAI's status. A job counts as cancelled as soon as that has been requested."""
    job = project.job
    return "cancelled" if job.stop_request == "cancel" else _STATUSES.get(job.state, job.state)


def _hyperparameters(project: ProjectRow) -> dict[str, Any]:
    spec = project.spec
    epochs, rate, batch = spec["num_epochs"], spec["learning_rate"], spec["batch_size"]
    whole = epochs != "auto" and epochs == int(epochs) and not spec["max_steps"]
    asked = batch if batch == "auto" else batch * spec["gradient_accumulation_steps"]
    return {
        "n_epochs": int(epochs) if whole else "auto",
        "batch_size": summary.examples_per_step if (summary := summary_of(project)) else asked,
        "learning_rate_multiplier": rate if rate == "auto" else round(rate / _BASE_LEARNING_RATE, 10),
    }


def _method_settings(kind: str, spec: dict[str, Any], tuning: dict[str, Any]) -> dict[str, Any]:
    if kind == "dpo":
        return {"hyperparameters": tuning | {"beta": spec["dpo_beta"]}}
    if kind != "reinforcement" or not spec.get("grader"):
        return {"hyperparameters": tuning}
    own = {
        "compute_multiplier": spec["num_generations"] / _BASE_GENERATIONS,
        "eval_interval": spec["eval_steps"],
    }
    return {"hyperparameters": tuning | own, "grader": as_openai_has_it(spec["grader"])}


def job_of(project: ProjectRow) -> FineTuningJob:
    spec, job, labels, status = project.spec, project.job, project.labels, status_of(project)
    summary, tuning, kind = summary_of(project), _hyperparameters(project), labels.get("method")
    left = job.progress.get("eta_seconds") if status == "running" else None
    shown = {
        "id": project.id,
        "model": labels.get("model", spec["base_model"]),
        "status": status,
        "paused": job.state == "paused",
        "fine_tuned_model": models.tuned_name(project) if status == "succeeded" else None,
        "error": {"code": job.error_code, "message": job.error_message} if status == "failed" else None,
        "training_file": spec["dataset_id"] or spec["dataset_path"] or spec["dataset_name"] or "",
        "validation_file": spec["eval_dataset_id"] or spec["eval_dataset_path"],
        "result_files": [result_files.id_of(project)] if status == "succeeded" else [],
        "hyperparameters": tuning,
        "method": kind and {"type": kind, kind: _method_settings(kind, spec, tuning)},
        "seed": spec["seed"],
        "metadata": labels.get("metadata"),
        "user_provided_suffix": labels.get("suffix"),
        "trained_tokens": summary and summary.tokens,
        "created_at": int(project.created_at),
        "estimated_finish": left and int(time.time() + left),
        "finished_at": job.completed_at and int(job.completed_at),
    }
    return FineTuningJob.model_validate(shown)
