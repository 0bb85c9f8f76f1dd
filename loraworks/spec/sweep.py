"""A sweep's settings: a spec, the settings to vary, and how many trials to run."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from loraworks.errors import SpecError, did_you_mean
from loraworks.spec.fields import FieldError, Number, SettingsGroup, expect, not_bool
from loraworks.spec.job import Spec
from loraworks.spec.tags import Tag

MAX_TRIALS = 200
_MAX_SETTINGS, _MAX_VALUES, _MAX_SPACE_CHARS = 8, 32, 8192

# The settings that may be varied, each with the type of its range if it can have one. None of them changes
# the data, its split, or what the held-out loss means, so the trials' losses can be compared.
VARIABLE: dict[str, type | None] = {
    **dict.fromkeys(
        "learning_rate heads_learning_rate modules_learning_rate lora_plus_ratio alpha dropout num_epochs "
        "warmup_ratio weight_decay epsilon max_grad_norm".split(),
        float,
    ),
    **dict.fromkeys(
        "rank batch_size batch_tokens gradient_accumulation_steps max_steps warmup_steps".split(), int
    ),
    **dict.fromkeys(
        "lr_scheduler betas target_modules use_dora use_rslora train_biases method quantization".split()
    ),
}


class Range(SettingsGroup):
    """The numbers between two ends, both included."""

    low: Number
    high: Number
    log: bool | None = None
    """Whether to search on a logarithmic scale. By default, it is so if `high` is 10 times `low` or more."""

    @property
    def is_log(self) -> bool:
        return 0 < 10 * self.low <= self.high * (1 + 1e-9) if self.log is None else self.log


Values = Annotated[
    Annotated[list[Any], Field(min_length=1, max_length=_MAX_VALUES)] | Range,
    expect(f"a list of 1 to {_MAX_VALUES} values, or a range such as {{low: 1e-5, high: 1e-3}}"),
]
Space = dict[str, list[Any] | Range]
# The JSON schema lists the variable settings, so that a form can offer them.
_SPACE_SCHEMA: dict[str, Any] = {
    "propertyNames": {"enum": list(VARIABLE)},
    "x-ranges": [name for name, kind in VARIABLE.items() if kind],
}


class SweepSpec(SettingsGroup):
    """A search for the settings that give the lowest held-out (validation) loss."""

    spec: Spec
    """The job that each trial is a variation of."""
    space: Annotated[dict[str, Values], Field(max_length=_MAX_SETTINGS, json_schema_extra=_SPACE_SCHEMA)] = {}
    """The settings to vary, each with a list of values or a range. By default, the learning rate is, from a
    tenth of the spec's to ten times it."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), BeforeValidator(not_bool)] = 8
    """The most trials to run. There are fewer if the space has fewer combinations."""
    prune: bool = True
    """Compare the trials' held-out losses early in their runs, and stop the weak ones."""
    max_parallel: Annotated[int, Field(ge=1, le=64), BeforeValidator(not_bool)] = 4
    """The most trials that a service has queued or running at once."""

    @field_validator("space")
    @classmethod
    def _check_space(cls, space: Space) -> Space:
        for name, values in space.items():
            if name not in VARIABLE:
                hint = did_you_mean(name[:100], VARIABLE) if name not in Spec.model_fields else ""
                raise FieldError(name[:100], f"cannot be varied.{hint} These can: {', '.join(VARIABLE)}.")
            if isinstance(values, Range):
                _check_range(name, values)
            elif len(json.dumps(values, default=str)) > _MAX_SPACE_CHARS:
                raise FieldError(
                    name, f"has more than {_MAX_SPACE_CHARS:,} characters of values. Shorten it."
                )
        return space

    @model_validator(mode="after")
    def _check_trials(self) -> Self:
        """Refuse the sweep if any trial's spec could be invalid."""
        if self.spec.eval_fraction == 0 and not self.spec.eval_dataset():
            raise FieldError("spec.eval_fraction", "is 0, but trials are compared by their held-out loss.")
        if "num_epochs" in self.space and (self.spec.max_steps or "max_steps" in self.space):
            raise FieldError("space.num_epochs", "has no effect beside max_steps. Leave one out.")
        if self.spec.initial_adapter or self.spec.initial_project:
            for name in (name for name in self.space if name in Spec.fields_with(Tag.ADAPTER_SHAPE)):
                raise FieldError(f"space.{name}", "cannot be varied, because the initial adapter decides it.")
        for changes in _combinations_to_check(self.space):
            try:
                self.spec_with(self._first_settings() | changes)
            except SpecError as error:
                name = error.param if error.param in self.space else next(iter(changes))
                raise FieldError(f"space.{name}", f"would give an invalid trial: {error.message}") from None
        return self

    @property
    def measure(self) -> Literal["loss", "reward"]:
        """What the trials are compared by. With a grader, a trial's `eval_loss` is minus its reward."""
        return "reward" if self.spec.grader else "loss"

    def spec_with(self, settings: Mapping[str, Any]) -> Spec:
        return Spec.parse(Spec.overlay(self.spec.model_dump(mode="json", exclude_unset=True), settings))

    def job_options(self, sweep_id: str) -> dict[str, Any]:
        """Return the `options` of a trial's `JobRequest`."""
        return {"sweep": sweep_id, "may_be_pruned": self.prune}

    def variations(self) -> Iterator[Spec]:
        """Yield a spec for each listed value, and for each end of a range."""
        first = self._first_settings()
        for name, values in self.space.items():
            yield from (self.spec_with(first | {name: value}) for value in _corners(values))

    def _first_settings(self) -> dict[str, Any]:
        return {name: _corners(values)[0] for name, values in self.space.items()}

    def resolved(self) -> "SweepSpec":
        """Return the sweep with its default space, its values as the spec reads them, and its real size.

        The default space stays empty if the learning rate is `auto`, since only a run can resolve that.
        """
        if not self.space:
            rate = self.spec.learning_rate
            return self if rate == "auto" else self.around({"learning_rate": rate})
        first, space = self._first_settings(), dict(self.space)
        for name, values in space.items():
            if isinstance(values, list):
                read = (self.spec_with(first | {name: v}).model_dump(mode="json")[name] for v in values)
                space[name] = list({json.dumps(value): value for value in read}.values())
        size = math.prod(_count(name, values) for name, values in space.items())
        return self.model_copy(update={"space": space, "trials": int(min(self.trials, size))})

    def around(self, schedule: Mapping[str, float]) -> "SweepSpec":
        """Return the sweep over the learning rates around this schedule's, with the rest of it unchanged."""
        middle = min(schedule["learning_rate"], 1)
        rates = Range(low=float(f"{middle / 10:.3g}"), high=float(f"{middle * 10:.3g}"), log=True)
        space = {name: [value] for name, value in schedule.items()} | {"learning_rate": rates}
        return self.model_copy(update={"space": space})

    def to_stored(self) -> dict[str, Any]:
        """Return it as JSON, with the spec's defaults filled in, so that a later default changes nothing."""
        return self.model_dump(mode="json") | {"spec": self.spec.to_stored()}


def _check_range(name: str, values: Range) -> None:
    if VARIABLE[name] is None:
        raise FieldError(name, "is not a number, so it takes a list of values and not a range.")
    if values.low >= values.high:
        raise FieldError(name, "should have a low that is below its high.")
    if values.is_log and values.low <= 0:
        raise FieldError(
            name, "cannot have a logarithmic range that includes 0. Raise low, or set log=false."
        )


def _corners(values: list[Any] | Range) -> list[Any]:
    return [values.low, values.high] if isinstance(values, Range) else values


def _count(name: str, values: list[Any] | Range) -> float:
    if isinstance(values, list):
        return len(values)
    return values.high - values.low + 1 if VARIABLE[name] is int else math.inf


def _combinations_to_check(space: Space) -> Iterator[dict[str, Any]]:
    """Yield each value, and then pairs.

    Two settings conflict when neither is at its default or 0, so three different values of each are enough.
    """
    for name, values in space.items():
        yield from ({name: value} for value in _corners(values))
    few = {name: list({repr(v): v for v in _corners(values)}.values())[:3] for name, values in space.items()}
    for pair in combinations(space, 2):
        yield from (dict(zip(pair, values, strict=True)) for values in product(*map(few.__getitem__, pair)))
