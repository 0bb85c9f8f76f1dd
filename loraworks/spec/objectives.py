"""The table of objectives: what each learns from, and which models and settings go with it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from loraworks.spec.tags import Tag


class Rows(Enum):
    """A kind of training data. Its value is how messages describe it."""

    ANSWERS = "answers or text to imitate"
    PAIRS = "chosen and rejected answers"
    LABELLED = "answers with true-or-false labels"
    PROMPTS = "prompts to answer"


@dataclass(frozen=True)
class ObjectiveTraits:
    # In `loraworks/tasks/text/objectives/`. Its `objectives(spec, data, model)` returns the loss's terms. The
    # next-token loss, the heads and the routers are added by their own settings.
    module: str | None
    rows: Rows
    settings: tuple[str, ...] = ()  # those that any objective which does not list them refuses
    models: Tag = Tag.GENERATIVE
    next_token_weight: float = 0.0  # what `auto` stands for
    required: str | None = None  # a setting that it cannot do without, and that makes `auto` choose it


_TEACHER = (
    *("teacher_model", "teacher_model_revision", "teacher_quantization", "teacher_top_k"),
    "distill_temperature",
)
_SAMPLING = ("grader", "num_generations", "max_completion_tokens", "temperature", "kl_weight")
# Unless a setting asks for one, `objective: auto` takes the first that learns from the data's kind of rows.
OBJECTIVES = {
    "sft": ObjectiveTraits(None, Rows.ANSWERS, ("heads",), Tag.TEXT, next_token_weight=1.0),
    "dpo": ObjectiveTraits("dpo", Rows.PAIRS, ("dpo_beta",)),
    "orpo": ObjectiveTraits("orpo", Rows.PAIRS, ("orpo_beta", "orpo_prompt_loss"), next_token_weight=1.0),
    "simpo": ObjectiveTraits("simpo", Rows.PAIRS, ("simpo_beta", "simpo_gamma")),
    "kto": ObjectiveTraits("kto", Rows.LABELLED, ("kto_beta", "desirable_weight", "undesirable_weight")),
    "distill": ObjectiveTraits("distill", Rows.ANSWERS, _TEACHER, Tag.DECODER, required="teacher_model"),
    "grpo": ObjectiveTraits("grpo", Rows.PROMPTS, _SAMPLING, Tag.DECODER, required="grader"),
}

ObjectiveName: Any = Literal[("auto", *OBJECTIVES)]


def objectives_for(rows: Rows) -> list[str]:
    return [name for name, traits in OBJECTIVES.items() if traits.rows is rows]


def objectives_with(setting: str) -> list[str]:
    return [name for name, traits in OBJECTIVES.items() if setting in traits.settings]


def foreign_settings(objective: str) -> list[str]:
    """Return the settings that belong only to other objectives."""
    names = (name for traits in OBJECTIVES.values() for name in traits.settings)
    return [name for name in dict.fromkeys(names) if name not in OBJECTIVES[objective].settings]
