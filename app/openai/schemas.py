"""OpenAI's shapes for fine-tuning jobs."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from app.openai_base import Body
from loraworks.spec.fields import AutoCount, FieldError, Name, Positive, Whole, expect
from loraworks.spec.graders import Grader

_AutoNumber = Annotated[Literal["auto"] | Positive, expect('"auto" or a number above 0')]
_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]
_Suffix = Annotated[
    str, Field(pattern=r"^[\w .-]{1,64}$"), expect("up to 64 letters, digits, spaces, _, . and -")
]


class Hyperparameters(Body):
    n_epochs: AutoCount = "auto"
    batch_size: AutoCount = "auto"
    learning_rate_multiplier: _AutoNumber = "auto"
    """Multiplies a learning rate of 2e-4."""


class DpoHyperparameters(Hyperparameters):
    beta: _AutoNumber = "auto"


class ReinforcementHyperparameters(Hyperparameters):
    neutral: ClassVar = {"eval_samples": "auto", "reasoning_effort": "default"}
    advice: ClassVar = {
        "eval_samples": "Every row of the validation_file is graded. Leave it out.",
        "reasoning_effort": 'Limit an answer with extra_body={"max_completion_tokens": 512} instead.',
    }

    compute_multiplier: _AutoNumber = "auto"
    """Multiplies the 8 answers that are sampled for each prompt."""
    eval_interval: AutoCount = "auto"


class Supervised(Body):
    hyperparameters: Hyperparameters = Hyperparameters()


class Dpo(Body):
    hyperparameters: DpoHyperparameters = DpoHyperparameters()


class Reinforcement(Body):
    advice: ClassVar = {
        "response_format": "Answers are sampled freely. Ask for JSON in the prompts, and reward it with a "
        "json_schema grader."
    }

    grader: Grader
    hyperparameters: ReinforcementHyperparameters = ReinforcementHyperparameters()


class Method(Body):
    type: Literal["supervised", "dpo", "reinforcement"]
    supervised: Supervised | None = None
    dpo: Dpo | None = None
    reinforcement: Reinforcement | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for other in self.model_fields_set - {"type", self.type}:
            raise FieldError(other, f'does not apply to the type "{self.type}". Leave it out.')
        if self.type == "reinforcement" and not self.reinforcement:
            raise FieldError("reinforcement", "is required, with the grader that gives the rewards.")
        return self

    def group(self) -> Supervised | Dpo | Reinforcement | None:
        return self.supervised or self.dpo or self.reinforcement


class JobRequest(Body):
    """Any other field is one of the spec's."""

    model_config = ConfigDict(extra="allow")
    neutral: ClassVar = {"integrations": [], "suffix": "", "hyperparameters": {}}

    model: Name
    """A hub id or a folder, or a `fine_tuned_model` to train further."""
    training_file: Name
    validation_file: Name | None = None
    method: Method | None = None
    hyperparameters: Hyperparameters | None = None
    seed: Whole | None = None
    suffix: _Suffix | None = None
    metadata: _Metadata | None = None
    training_method: Literal["lora", "full"] | None = None
    """The spec's `method`, whose name is taken here."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "integrations" in (self.model_extra or {}):
            raise FieldError("integrations", 'is not supported. Send extra_body={"report_to": ["wandb"]}.')
        if self.hyperparameters and self.method and self.method.group():
            raise FieldError("hyperparameters", "and those under method cannot go together. Keep one.")
        return self

    def settings(self) -> Hyperparameters:
        group = self.method and self.method.group()
        return group.hyperparameters if group else self.hyperparameters or Hyperparameters()


class JobError(BaseModel):
    code: str
    message: str
    param: str | None = None


class FineTuningJob(BaseModel):
    id: str
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    model: str
    status: Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]
    paused: bool  # not one of OpenAI's, whose client has no such status
    fine_tuned_model: str | None
    error: JobError | None
    training_file: str
    validation_file: str | None
    hyperparameters: dict[str, Any]
    method: dict[str, Any] | None
    seed: int
    metadata: dict[str, str] | None
    user_provided_suffix: str | None
    trained_tokens: int | None
    created_at: int
    estimated_finish: int | None
    finished_at: int | None
    organization_id: str = "loraworks"
    result_files: list[str]
    integrations: list[Any] = []


class JobEvent(BaseModel):
    id: str
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    created_at: int
    level: Literal["info", "warn", "error"] = "info"
    type: Literal["message", "metrics"] = "message"
    message: str
    data: dict[str, Any] = {}


class JobCheckpoint(BaseModel):
    id: str
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    created_at: int
    fine_tuning_job_id: str
    fine_tuned_model_checkpoint: str
    step_number: int
    metrics: dict[str, float | None]
