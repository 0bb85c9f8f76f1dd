"""`report.json`, which a run writes when it has finished."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from loraworks.formats.evaluation import EvaluationResult
from loraworks.formats.plan import AutoSetting, FastPathReport, PlanReport
from loraworks.formats.provenance import Provenance
from loraworks.formats.stored import Document, Metrics

FORMAT = 1


@dataclass(frozen=True)
class Sample:
    """What the base model and the result make of a prompt: text, or the path of an image."""

    prompt: str
    before: str | None
    after: str | None
    before_reasoning: str | None = None  # what a thinking model generated ahead of its answer
    after_reasoning: str | None = None


@dataclass(frozen=True)
class Verdict:
    """Something that is wrong with a finished run, and what to try about it."""

    code: str  # one of those that docs/good-results.md lists
    message: str
    settings: dict[str, Any]  # changes to the spec, as a clone takes them; empty if no setting would help
    step: int | None = None  # at which the overfitting began, or the run stopped


class ExportedStep(Document):
    """Which step's weights are exported, and their held-out metrics beside the base model's."""

    exported_step: int
    best_step: int | None
    eval_loss_before: float | None
    held_out_before: Metrics
    eval_loss_after: float | None
    held_out_after: Metrics
    # The 95% confidence interval of each of those metrics that has one, as its two ends.
    held_out_intervals_before: Metrics = Field(default_factory=dict)
    held_out_intervals_after: Metrics = Field(default_factory=dict)

    @property
    def held_out_measure(self) -> str:
        """The held-out metric to show. In a GRPO run, the loss is only minus the reward."""
        return "reward" if "reward" in self.held_out_after else "loss"


class TaskResult(Document):
    """The part of the report that a task's export adds."""

    export_check: dict[str, Any]
    kind: Literal["images"] | None = None
    samples: list[Sample] | None = None

    # Only language models have these.
    evaluations: list[EvaluationResult] | None = None
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    reference_seconds: float | None = None  # spent on DPO's reference log-probabilities
    writes_text: bool | None = None
    # For each classification head, the held-out accuracy of always giving the most common training label.
    commonest_label_accuracy: dict[str, float] | None = None

    @property
    def is_image_run(self) -> bool:
        """Whether the base model was a diffusion model, as `hub.modality.is_diffusion` found it to be."""
        return self.kind == "images"


class RunSummary(Document):
    """The part of the report that every run has."""

    format_version: int
    spec: dict[str, Any]  # the resolved spec
    auto_settings: list[AutoSetting] = Field(default_factory=list)
    provenance: Provenance | None = None  # the first release did not record it
    plan: PlanReport
    fast_path: FastPathReport
    trainable_parameters: int
    total_parameters: int
    training_examples: int | None = None  # the first release recorded neither of these two
    held_out_examples: int | None = None
    steps: int
    stopped_early: bool
    skipped_steps: int
    out_of_memory_recoveries: int
    peak_memory_bytes: int
    run_seconds: float
    step_seconds: float
    tokens: int
    tokens_per_second: float
    final_loss: float | None


class RunReport(TaskResult, ExportedStep, RunSummary):
    """The whole report, as one flat JSON object."""

    notes: list[str]
    verdicts: list[Verdict] = Field(default_factory=list)
