"""The rules by which `auto` becomes a batch size, a number of epochs, a learning rate and a warm-up.

docs/good-results.md says which parts are measured, and benchmarks/defaults.py measures them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from loraworks.data.prepare import PreparedData
from loraworks.formats.checkpoint import RunIdentity
from loraworks.formats.plan import AutoSetting
from loraworks.spec import Spec
from loraworks.spec.job import FIRST_RELEASE_SCHEDULE


@dataclass(frozen=True)
class TextJob:
    """What the rules know of a job on a language model."""

    spec: Spec  # with its objective, and any head that was inferred from the data
    width: int  # the model's hidden size
    examples: int  # in the training split
    trained_tokens: int  # those of its tokens that the loss covers
    batch_size: int
    per_step: int  # examples, after gradient accumulation
    steps_per_epoch: int

    @classmethod
    def of(cls, spec: Spec, data: PreparedData) -> Self:
        order = data.order(spec.model_copy(update={"max_steps": 1, "curriculum": None}))
        return cls(
            spec=spec,
            width=data.vocabulary.config.get_text_config().hidden_size,
            examples=len(data.train),
            trained_tokens=int(data.trained[data.train].sum()),
            batch_size=order.batch_size,
            per_step=order.per_step,
            steps_per_epoch=order.steps_per_epoch,
        )

    def steps(self, auto_epochs: float) -> int:
        """Return the run's length, given what `num_epochs: auto` would be."""
        epochs = auto_epochs if self.spec.num_epochs == "auto" else self.spec.num_epochs
        return self.spec.max_steps or math.ceil(epochs * self.steps_per_epoch)


@dataclass(frozen=True)
class ObjectiveRule:
    learning_rate: float  # for LoRA or DoRA, at the width, the step size and the length below
    epochs: int  # on a small dataset
    warmup_ratio: float = 0.1


RULES = {
    "sft": ObjectiveRule(learning_rate=1e-3, epochs=3),
    "dpo": ObjectiveRule(learning_rate=3e-4, epochs=3),
    "orpo": ObjectiveRule(learning_rate=1e-3, epochs=3),
    "simpo": ObjectiveRule(learning_rate=1e-4, epochs=3),
    "kto": ObjectiveRule(learning_rate=3e-4, epochs=3),
    "distill": ObjectiveRule(learning_rate=1e-3, epochs=3),
    "grpo": ObjectiveRule(learning_rate=3e-4, epochs=3),
}
_WIDTH, _PER_STEP, _STEPS = 576, 8, 200
_LORA_OVER_FULL = 10


def text_defaults(job: TextJob) -> Iterator[AutoSetting]:
    if tokens := job.spec.batch_tokens:
        yield AutoSetting(
            "batch_size", job.batch_size, f"That many examples have {tokens:,} tokens on average."
        )
    else:
        yield batch_size_for(job.examples, job.batch_size)
    if job.spec.defaults_version == 1:
        yield from fixed_defaults("It is the first release's default, as defaults_version is 1.")
    else:
        yield from _with_heads(job) if job.spec.heads else _generative(job)


def batch_size_for(examples: int, batch_size: int) -> AutoSetting:
    reason = f"It suits {examples:,} training examples: smaller batches give a small dataset more steps."
    return AutoSetting("batch_size", batch_size, reason)


def _generative(job: TextJob) -> Iterator[AutoSetting]:
    rule = RULES[job.spec.objective]
    epochs = max(1, min(rule.epochs, round(3000 / job.steps_per_epoch)))
    yield AutoSetting("num_epochs", epochs, f"An epoch has {job.steps_per_epoch:,} steps.")
    yield _learning_rate(job, rule, job.steps(epochs))
    yield AutoSetting(
        "warmup_ratio", rule.warmup_ratio, "A warm-up keeps the first steps at this rate stable."
    )


def _learning_rate(job: TextJob, rule: ObjectiveRule, steps: int) -> AutoSetting:
    factors = {
        "full fine-tuning": 1 / _LORA_OVER_FULL if job.spec.method == "full" else 1,
        f"a hidden size of {job.width:,}": min(1, _WIDTH / job.width) ** 0.5,
        f"{job.per_step:,} examples in a step": min(2, (job.per_step / _PER_STEP) ** 0.25),
        f"{steps:,} steps": max(0.5, min(1, _STEPS / steps) ** 0.25),
    }
    rate = float(f"{rule.learning_rate * math.prod(factors.values()):.2g}")
    applied = "".join(f", times {value:.2g} for {cause}" for cause, value in factors.items() if value != 1)
    reason = f"It is {rule.learning_rate:g} for LoRA with objective={job.spec.objective}{applied}."
    return AutoSetting("learning_rate", rate, reason)


def _with_heads(job: TextJob) -> Iterator[AutoSetting]:
    yield from fixed_defaults("It is the default for a model with heads.")


def fixed_defaults(reason: str) -> Iterator[AutoSetting]:
    """Yield the first release's values, which depend on nothing."""
    for setting, value in FIRST_RELEASE_SCHEDULE.items():
        yield AutoSetting(setting, value, reason)


def with_defaults(
    spec: Spec, defaults: Iterable[AutoSetting], resumed: RunIdentity | None = None
) -> tuple[Spec, list[AutoSetting]]:
    """Apply each default whose setting the user has not set. Return the spec, and those that take effect.

    A `resumed` run keeps the values that it began with, even if the rules or its length have changed since.
    """
    by_setting = {each.setting: each for each in defaults}
    if spec.learning_rate != "auto":
        reason = "There is no warm-up unless learning_rate is auto too."
        by_setting["warmup_ratio"] = AutoSetting("warmup_ratio", 0, reason)
    if resumed and resumed.auto_settings is not None:
        # Only the epochs can have been set to `auto` since then.
        by_setting = {"num_epochs": by_setting["num_epochs"]} | {e.setting: e for e in resumed.auto_settings}
    unset = [each for name, each in by_setting.items() if not spec.differs(name)]
    overridden = {"num_epochs": spec.max_steps, "warmup_ratio": spec.warmup_steps}
    used = [each for each in unset if not overridden.get(each.setting)]
    values = {each.setting: each.value for each in unset} | ({"warmup_ratio": 0} if spec.warmup_steps else {})
    return spec.model_copy(update=values), used
