"""The names of models that are neither a folder nor a hub id."""

import os
import re

# A service's project: its id, alone or in OpenAI's form, and then `:base` or a checkpoint's step.
PROJECT_MODEL = re.compile(r"(?:ft:.*:)?(proj-[0-9a-f]+)(?::(base)|:ckpt-step-([0-9]{1,10}))?", re.DOTALL)
OPENAI_MODEL = re.compile(r"(gpt-[3-9]|o[1-9]\b|babbage-|davinci-)[\w.-]*")


def is_on_judge_server(model: str) -> bool:
    """Say whether the operator's server for `score_model` graders provides a model of this name."""
    listed = [name.strip() for name in os.environ.get("LORAWORKS_JUDGE_MODELS", "").split(",")]
    return bool(os.environ.get("LORAWORKS_JUDGE_URL")) and model in listed


def is_hub_id_or_folder(model: str) -> bool:
    """Say whether a grader's model is to be looked for on the disk and on the hub."""
    return not (is_on_judge_server(model) or PROJECT_MODEL.fullmatch(model))
