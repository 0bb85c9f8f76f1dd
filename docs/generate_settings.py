"""Prints docs/settings.md from the spec and the service's settings. `make docs` runs it."""

import json
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from app.settings import Settings
from loraworks.spec import (
    Columns,
    Curriculum,
    Dataset,
    DataSpec,
    EarlyStopping,
    Evaluation,
    Filter,
    Head,
    ImageSpec,
    Spec,
    Tag,
)
from loraworks.spec.evaluation import ForKinds
from loraworks.spec.graders import GRADER_CLASSES, JudgeMessage, JudgeSampling

HEAD = """# Settings

<!-- Written by `make docs` from loraworks/spec/ and app/settings.py. -->

A job's settings are called its spec. They are the same in a YAML file, in the body of `POST /api/v1/projects`
and in the argument of `loraworks.train`. Only `base_model` and the data are required, and an unknown setting
is refused.

In a YAML file, a relative path is looked up beside the file, then in the working folder. On the command
line, `--set key=value` overrides the file: the value is YAML, and `--set columns.prompt=question`
sets one field of a group.

The column "applies to" names the models that accept a setting. Any other model refuses a value that is not
the default. A "text" model is a decoder, an encoder or an encoder-decoder, "images" is Stable Diffusion, and
"module" is your own PyTorch module, trained with `loraworks.train_module`. The column may also say:

- **LoRA only**: the setting is refused with `method: full`.
- **no FSDP**: any value but the default is refused with `parallelism: fsdp`.
- **may change on resume**: a run can resume from a checkpoint that was written with another value. So can
  `max_steps` and `num_epochs`, unless the run has a curriculum."""

# A group of models comes before its members, so that it is named instead of them.
MODELS = {
    Tag.ANY_MODEL: "all",
    Tag.TEXT: "text",
    Tag.DECODER: "decoder",
    Tag.ENCODER: "encoder",
    Tag.ENCODER_DECODER: "encoder-decoder",
    Tag.DIFFUSION: "images",
    Tag.MODULE: "module",
}
CONDITIONS = {Tag.LORA_ONLY: "LoRA only", Tag.NO_FSDP: "no FSDP", Tag.FREE_ON_RESUME: "may change on resume"}


def applies_to(field: FieldInfo) -> str:
    """Describe where a setting applies, or return nothing if its field does not say."""
    for mark in field.metadata:
        if isinstance(mark, ForKinds):
            return ", ".join(f"`{kind}`" for kind in mark.kinds)
        if isinstance(mark, Tag):
            models, remaining = [], mark
            for group, name in MODELS.items():
                if group in remaining:
                    models.append(name)
                    remaining &= ~group
            return "; ".join([", ".join(models), *(text for tag, text in CONDITIONS.items() if tag in mark)])
    return ""


def table(
    title: str, model: type[BaseModel], without: type[BaseModel] | None = None, prefix: str = ""
) -> str:
    has_scope = any(map(applies_to, model.model_fields.values()))
    header = ["setting", "default", *["applies to"] * has_scope, "meaning"]
    lines = [f"## {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    properties = model.model_json_schema()["properties"]
    for attribute, field in model.model_fields.items():
        if without is None or attribute not in without.model_fields:
            name = field.alias or attribute
            default = properties[name].get("default")
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).replace(chr(34), '')}`"
            choices = ", ".join(f"`{choice}`" for choice in properties[name].get("enum", ()))
            meaning = " ".join(field.description.split()) + (f" One of {choices}." if choices else "")
            label = (prefix + name).upper() if model is Settings else prefix + name
            scope = [applies_to(field) or "all"] * has_scope
            cells = [f"`{label}`", "required" if field.is_required() else shown, *scope, meaning]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def grader_table(model: type[BaseModel]) -> str:
    (name,) = get_args(model.model_fields["type"].annotation)
    heading, _, rows = table(f"The grader `{name}`", model).partition("\n\n")
    return f"{heading}\n\n{model.__doc__}\n\n{rows}"


if __name__ == "__main__":
    print(
        HEAD,
        table("Model and training", Spec, without=ImageSpec),
        table("Data", DataSpec),
        table("Images", ImageSpec, without=DataSpec),
        table("Columns", Columns, prefix="columns."),
        table("Filter", Filter, prefix="filter."),
        table("Curriculum", Curriculum, prefix="curriculum."),
        table("An entry of `datasets`", Dataset),
        table("An entry of `heads`", Head),
        table("An entry of `evaluations`", Evaluation),
        table("Early stopping", EarlyStopping, prefix="early_stopping."),
        *map(grader_table, GRADER_CLASSES),
        table("An entry of a `score_model` grader's `input`", JudgeMessage),
        table("A `score_model` grader's `sampling_params`", JudgeSampling),
        table("The service's environment", Settings, prefix="loraworks_"),
        sep="\n\n",
    )
