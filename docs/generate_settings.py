"""Prints docs/settings.md from the spec and the service's settings. `make docs` runs it."""

import json

from pydantic import BaseModel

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
)

HEAD = """# Settings

<!-- Written by `make docs` from loraworks/spec/ and app/settings.py. -->

One spec is the YAML file, the body of `POST /api/v1/projects` and the argument of `loraworks.train`.
Only `base_model` and the data are required. An unknown field is refused.

In a YAML file, a relative path is looked up beside the file, then in the working folder. On the command
line, `--set key=value` overrides the file: the value is YAML, and `--set columns.prompt=question`
reaches into a group."""


def table(
    title: str, model: type[BaseModel], without: type[BaseModel] | None = None, prefix: str = ""
) -> str:
    lines = [f"## {title}", "", "| setting | default | meaning |", "|---|---|---|"]
    properties = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        if without is None or name not in without.model_fields:
            default = properties[name].get("default")
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).replace(chr(34), '')}`"
            choices = ", ".join(f"`{choice}`" for choice in properties[name].get("enum", ()))
            meaning = " ".join(field.description.split()) + (f" One of {choices}." if choices else "")
            label = (prefix + name).upper() if model is Settings else prefix + name
            lines.append(f"| `{label}` | {'required' if field.is_required() else shown} | {meaning} |")
    return "\n".join(lines)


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
        table("The service's environment", Settings, prefix="loraworks_"),
        sep="\n\n",
    )
