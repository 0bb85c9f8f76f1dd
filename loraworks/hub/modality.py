"""Whether a job trains on text or on images. The model decides, and no weight is read to find out."""

import json
from contextlib import suppress
from importlib.util import find_spec

from loraworks.errors import ModelError, SpecError, how_to_install
from loraworks.hub.download import PIPELINE_INDEX, find_snapshot
from loraworks.hub.references import local_path, on_hub
from loraworks.hub.stable_diffusion import PUBLIC
from loraworks.spec import Spec, Tag
from loraworks.spec.paths import exists
from loraworks.spec.sweep import SweepSpec


def is_diffusion_offline(reference: str) -> bool | None:
    """Say whether this is a diffusion model, or return None for a hub id, about which only the hub knows."""
    if model := on_hub(reference):
        return True if model.id in PUBLIC.values() else None
    path = local_path(reference)
    return exists(path / PIPELINE_INDEX) or (
        exists(path) and path.suffix.lower() == ".safetensors" and path.is_file()
    )


def is_diffusion(reference: str) -> bool:
    if (known := is_diffusion_offline(reference)) is not None:
        return known
    snapshot = find_snapshot(reference)
    return snapshot is not None and PIPELINE_INDEX in snapshot.files


def may_be_encoder(reference: str) -> bool:
    """Say whether this could be an encoder, without the hub or transformers. A folder's config may say no."""
    if not on_hub(reference):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            with (local_path(reference) / "config.json").open("rb") as file:
                named = json.loads(file.read(2**20))["architectures"][0]
            return not named.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    return True


def require_diffusers() -> None:
    if not find_spec("diffusers"):
        raise ModelError(
            f"Stable Diffusion needs diffusers, which is not installed. {how_to_install('images')}.",
            "base_model",
        )


def refuse_image_settings(spec: Spec) -> None:
    for name in spec.refused_by(Tag.TEXT):
        raise SpecError(
            f"{name} is for Stable Diffusion, and {spec.base_model} is a language model. Leave it out.", name
        )


def refuse_text_settings(spec: Spec) -> None:
    refused = spec.refused_by(Tag.DIFFUSION)
    columns = spec.columns.model_dump(exclude_none=True) if spec.columns else {}
    refused += [f"columns.{part}" for part in columns if part != "text"]
    refused += ["parallelism=fsdp"] if spec.parallelism == "fsdp" else []
    for name in refused:
        raise SpecError(
            f"{name} does not apply to {spec.base_model}, which is Stable Diffusion. Leave it out. "
            "docs/images.md lists the settings that apply.",
            name.partition("=")[0],
        )


def refuse_unsuitable_space(sweep: SweepSpec, reference: str) -> None:
    """Refuse to vary a setting that this model has no use for, as far as that shows without the hub."""
    is_image_job, may_infer_head = is_diffusion_offline(reference), may_be_encoder(reference)
    for spec in sweep.variations():
        if is_image_job:
            refuse_text_settings(spec)
        elif not may_infer_head:
            spec.check_head_settings()
