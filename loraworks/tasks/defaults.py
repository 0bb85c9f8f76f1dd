"""The rules by which `auto` becomes a batch size, a number of epochs, a learning rate and a warm-up.

docs/good-results.md says which parts are measured, and names the benchmarks that measure them.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from loraworks.data.prepare import PreparedData
from loraworks.data.records.labels import can_be_fitted
from loraworks.data.sampling.order import divide_epoch
from loraworks.formats.checkpoint import RunIdentity
from loraworks.formats.plan import AutoSetting
from loraworks.spec import Spec
from loraworks.spec.job import FIRST_RELEASE_SCHEDULE
from loraworks.spec.objectives import OBJECTIVES, Rows


@dataclass(frozen=True)
class TextJob:
    """What the rules know of a job on a language model."""

    spec: Spec  # with its objective, and any head that was inferred from the data
    width: int  # the model's hidden size
    examples: int  # in the training split
    held_out: int  # examples
    epoch_size: int  # examples, which a weighted mix rounds for each dataset
    batch_size: int
    only_heads: bool  # whether there are heads and no next-token loss
    head_outputs: int  # of the largest head
    long_answers: bool = False  # whether it is a decoder, and is trained on many tokens of each answer

    @classmethod
    def of(cls, spec: Spec, data: PreparedData) -> Self:
        order = data.order(spec.model_copy(update={"max_steps": 1, "curriculum": None}))
        answers = 2 if OBJECTIVES[spec.objective].rows is Rows.PAIRS else 1  # in each example
        return cls(
            spec=spec,
            width=data.vocabulary.config.get_text_config().hidden_size,
            examples=len(data.train),
            held_out=len(data.held_out),
            epoch_size=order.epoch_size,
            batch_size=order.batch_size,
            only_heads=bool(spec.heads)
            and (spec.next_token_weight == 0 or data.vocabulary.architecture == "encoder"),
            head_outputs=max((head.width for head in data.heads), default=0),
            long_answers=data.vocabulary.architecture == "decoder"
            and bool(data.trained[data.train].mean() / answers >= _LONG_ANSWER),
        )

    @property
    def per_step(self) -> int:
        """The number of examples in a step, after gradient accumulation."""
        return divide_epoch(self.spec, self.epoch_size, self.batch_size)[0]

    @property
    def steps_per_epoch(self) -> int:
        return divide_epoch(self.spec, self.epoch_size, self.batch_size)[1]

    def steps(self, auto_epochs: float) -> int:
        """Return the run's length, given what `num_epochs: auto` would be."""
        epochs = auto_epochs if self.spec.num_epochs == "auto" else self.spec.num_epochs
        return self.spec.max_steps or math.ceil(epochs * self.steps_per_epoch)


@dataclass(frozen=True)
class ObjectiveRule:
    learning_rate: float  # for LoRA or DoRA, at the width, the step size and the length below
    epochs: int  # on a dataset of a few thousand examples
    warmup_ratio: float = 0.1
    short_run_factor: float = 1  # the most that a run of fewer steps multiplies the learning rate by
    # Whether a small dataset gets smaller batches and more epochs, of which the best is exported. That needs
    # a held-out loss which rises when the model gets worse, as DPO's does not.
    selects_epoch: bool = False


RULES = {
    "sft": ObjectiveRule(learning_rate=1.5e-3, epochs=3, short_run_factor=2, selects_epoch=True),
    # In a short run, a higher rate lowers DPO's held-out loss further, but ruins the chosen answers.
    "dpo": ObjectiveRule(learning_rate=2e-4, epochs=3, short_run_factor=1.5),
    "orpo": ObjectiveRule(learning_rate=1e-3, epochs=3, short_run_factor=2),
    # SimPO has no reference, and at twice this rate 200 steps made the chosen answers much less likely.
    "simpo": ObjectiveRule(learning_rate=5e-5, epochs=3, short_run_factor=2),
    "kto": ObjectiveRule(learning_rate=3e-4, epochs=3, short_run_factor=2),
    "distill": ObjectiveRule(learning_rate=1e-3, epochs=3),
    "grpo": ObjectiveRule(learning_rate=3e-4, epochs=3),
}
_WIDTH, _PER_STEP, _STEPS = 768, 8, 200
_ENOUGH_STEPS = 3000  # a larger dataset gets fewer epochs, to stay near this
_MOST_EPOCHS, _ENOUGH_EXAMPLES = 6, 2400  # a small dataset is repeated until about this many have been seen
_SMALL_DATASET, _SMALL_BATCH = 256, 4
_LONG_ANSWER = 50  # trained tokens
_FEWEST_HELD_OUT = 10  # with which one epoch can be told from another
_LORA_OVER_FULL = 10
_HEADS_RATE, _HEADS_WIDTH, _HEADS_EXAMPLES = 1e-3, 384, 10_000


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
        yield from _only_heads(job) if job.only_heads else _generative(job)


def batch_size_for(examples: int, batch_size: int) -> AutoSetting:
    reason = f"It suits {examples:,} training examples: smaller batches give a small dataset more steps."
    return AutoSetting("batch_size", batch_size, reason)


def _generative(job: TextJob) -> Iterator[AutoSetting]:
    spec, rule = job.spec, RULES[job.spec.objective]
    is_batch_auto = spec.batch_size == "auto" and not spec.batch_tokens
    if rule.selects_epoch and is_batch_auto and job.examples < _SMALL_DATASET:
        job = replace(job, batch_size=min(job.batch_size, _SMALL_BATCH))
        yield batch_size_for(job.examples, job.batch_size)
    epochs = max(1, min(rule.epochs, round(_ENOUGH_STEPS / job.steps_per_epoch)))
    size = "is enough data for fewer than" if epochs < rule.epochs else "is little enough data for"
    reason = f"An epoch has {job.steps_per_epoch:,} step(s), which {size} the usual {rule.epochs}."
    selects = rule.selects_epoch and epochs == rule.epochs and _can_select_epoch(job)
    if selects and (more := min(_MOST_EPOCHS, round(_ENOUGH_EXAMPLES / job.examples))) > epochs:
        reason = f"{job.examples:,} training examples may need more than the usual {epochs}."
        epochs = more
    yield AutoSetting("num_epochs", epochs, reason)
    if selects and not spec.early_stopping:  # whose patience counts on the usual number of evaluations
        yield AutoSetting("eval_steps", job.steps_per_epoch, "That is one epoch.")
    if selects:
        reason = "As num_epochs is auto, the held-out loss chooses among the epochs."
        yield AutoSetting("load_best_model_at_end", True, reason)
    yield _learning_rate(job, rule, job.steps(epochs))
    yield AutoSetting(
        "warmup_ratio", rule.warmup_ratio, "A warm-up keeps the first steps at this rate stable."
    )


def _can_select_epoch(job: TextJob) -> bool:
    spec = job.spec
    evaluates_each_epoch = spec.eval_steps == "auto" or spec.eval_steps <= job.steps_per_epoch
    # A curriculum's first epochs leave its hardest examples out. And with more held-out examples than this,
    # evaluating each epoch would take about as long as training it.
    is_comparable = not spec.curriculum and _FEWEST_HELD_OUT <= job.held_out <= 2 * job.examples
    return spec.may_select_epoch() and evaluates_each_epoch and is_comparable


def _learning_rate(job: TextJob, rule: ObjectiveRule, steps: int) -> AutoSetting:
    # A decoder predicts most of a long answer already, and a higher rate costs more of that than it teaches.
    highest = 1 if job.long_answers else rule.short_run_factor
    factors = {
        "full fine-tuning": 1 / _LORA_OVER_FULL if job.spec.method == "full" else 1,
        f"a hidden size of {job.width:,}": min(1, _WIDTH / job.width) ** 0.75,
        f"{job.per_step:,} examples in a step": min(2, max(1, job.per_step / _PER_STEP) ** 0.25),
        f"{steps:,} steps": max(0.5, min(highest, (_STEPS / steps) ** 0.4)),
    }
    return _scaled(
        "learning_rate", rule.learning_rate, f"for LoRA with objective={job.spec.objective}", factors
    )


def _scaled(setting: str, usual: float, case: str, factors: Mapping[str, float]) -> AutoSetting:
    rate = float(f"{usual * math.prod(factors.values()):.2g}")
    applied = "".join(f", times {value:.2g} for {cause}" for cause, value in factors.items() if value != 1)
    return AutoSetting(setting, rate, f"It is {usual:g} {case}{applied}.")


def _only_heads(job: TextJob) -> Iterator[AutoSetting]:
    """The heads start from a fit, which a small dataset can improve on only with gentle steps."""
    spec, examples = job.spec, job.examples
    suits = f"It suits heads with {examples:,} training examples."
    if not spec.batch_tokens:
        yield AutoSetting(
            "batch_size", 32 if examples >= 512 else 16 if examples >= 256 else job.batch_size, suits
        )
    yield AutoSetting("num_epochs", 5 - bisect_right((1500, 5000, 50_000, 200_000), examples), suits)
    factors = {
        f"a hidden size of {job.width:,}": min(1, _HEADS_WIDTH / job.width) ** 0.5,
        f"{examples:,} training examples": max(0.3, min(1, examples / _HEADS_EXAMPLES) ** 0.4),
    }
    full = {"full fine-tuning": 1 / _LORA_OVER_FULL} if spec.method == "full" else {}
    yield _scaled("learning_rate", _HEADS_RATE, "for LoRA with only heads", full | factors)
    yield AutoSetting("warmup_ratio", 0.1, "A warm-up keeps the first steps from undoing the heads' fit.")
    if spec.learning_rate == "auto" and can_be_fitted(job.head_outputs, job.width):
        yield _scaled("heads_learning_rate", _HEADS_RATE / 10, "for heads that start from a fit", factors)
    elif spec.learning_rate == "auto":
        yield _scaled("heads_learning_rate", _HEADS_RATE * 20, "if a head is too large for a fit", factors)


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
        began_with = {each.setting: each for each in resumed.auto_settings}
        # Only the length can have been set to `auto` since then.
        since = () if "num_epochs" in began_with else ("num_epochs", "eval_steps", "load_best_model_at_end")
        by_setting = {name: each for name, each in by_setting.items() if name in since} | began_with
        if not spec.may_select_epoch():
            by_setting.pop("load_best_model_at_end", None)
    unset = [each for name, each in by_setting.items() if not spec.differs(name)]
    overridden = {"num_epochs": spec.max_steps, "warmup_ratio": spec.warmup_steps}
    used = [each for each in unset if not overridden.get(each.setting)]
    values = {each.setting: each.value for each in unset} | ({"warmup_ratio": 0} if spec.warmup_steps else {})
    return spec.model_copy(update=values), used
