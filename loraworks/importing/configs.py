"""Importing a config: recognising its trainer, translating it and checking the result."""

from collections.abc import Collection
from typing import Any, get_args

from loraworks.errors import SpecError
from loraworks.importing import axolotl, llamafactory, trl
from loraworks.importing.schemas import ForeignConfig, ImportedConfig, NoteKind, Trainer
from loraworks.importing.translation import Translation
from loraworks.spec import Spec
from loraworks.spec.config_file import parse_yaml

_MAX_ALIASES = 16  # YAML's aliases let a short text expand to any size
_ONLY_OURS = {"dataset_path", "dataset_id", "rank", "alpha"}
# The first trainer that has one of a config's names is taken for its trainer.
_TYPICAL_NAMES: dict[Trainer, str] = {
    "axolotl": "base_model",
    "llamafactory": "stage finetuning_type template dataset cutoff_len lora_rank lora_target",
    "trl": "model_name_or_path per_device_train_batch_size num_train_epochs learning_rate lora_r r",
}
_DATA_SOURCES = {"dataset_path", "dataset_name", "datasets"}


def import_config(request: ForeignConfig) -> ImportedConfig:
    """Translate a config. This reads no file, so the spec's paths are as the config wrote them."""
    values = parse_config(request.config, "The config")
    trainer = request.trainer or _trainer_of(values)
    if request.objective and trainer != "trl":
        raise SpecError(f"A config for {trainer} names its own objective. Leave objective out.", "objective")
    job = Translation(values, request.devices)
    match trainer:
        case "axolotl":
            axolotl.translate(job)
        case "llamafactory":
            llamafactory.translate(job, request)
        case "trl":
            trl.translate(job, request.objective)
    job.source.note_the_rest()
    _check(job)
    spec = {name: job.spec[name] for name in Spec.model_fields if name in job.spec}
    spec = {name: spec[name] for name in sorted(spec, key=lambda name: name != "base_model")}
    notes = sorted(job.notes, key=lambda note: get_args(NoteKind).index(note.kind))
    return ImportedConfig(trainer=trainer, spec=spec, notes=notes)


def parse_config(text: str, place: str) -> dict[Any, object]:
    values = parse_yaml(text, place, _MAX_ALIASES)
    if not isinstance(values, dict):
        raise SpecError(f"{place} should hold settings as `name: value` lines, or as a JSON object.")
    return values


def _trainer_of(names: Collection[str]) -> Trainer:
    if ours := sorted(_ONLY_OURS.intersection(names)):
        raise SpecError(f"The config has {ours[0]}, so it is a loraworks config already. Use it as it is.")
    for trainer, typical in _TYPICAL_NAMES.items():
        if any(name in names for name in typical.split()):
            return trainer
    raise SpecError(
        "The config has none of the usual settings of Axolotl, LlamaFactory or TRL. If it is for one, "
        "say which with --from, or as trainer in a request."
    )


def _check(job: Translation) -> None:
    """Validate the spec. A config that leaves out the model or the data gets a note, not an error."""
    missing = {} if "base_model" in job.spec else {"base_model": "model"}
    missing |= {} if _DATA_SOURCES & job.spec.keys() else {"dataset_path": "data"}
    for name in missing:
        job.source.note("different", name, "The config does not give it. Add it before you train.")
    try:
        Spec.parse(job.spec | missing)
    except SpecError as error:
        raise SpecError(f"The translated config is not valid:\n{error.message}", error.param) from None
