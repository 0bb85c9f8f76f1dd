"""The table of model families: all that is known of one family and cannot be read from its model.

A family that is not listed follows the general rules, as most do. Those rules read the checkpoint's
config and the model's modules, and never its name.
"""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

from loraworks.errors import ModelError


class Config(Protocol):
    """What is read here of transformers' config. The API reads this table, and cannot import transformers."""

    model_type: str

    def get_text_config(self) -> "Config": ...


@dataclass(frozen=True)
class GgufFamily:
    """How llama.cpp holds a family's models."""

    name: str
    model_class: str  # in transformers
    architecture: str  # in GGUF
    activation: str = "silu"  # the one that llama.cpp uses, whatever the config says
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    # llama.cpp rotates neighbouring features, where transformers pairs the two halves of a head.
    interleaves_rope: bool = False
    takes_biases: bool = False  # those that `attention_bias` and `mlp_bias` add
    norm_offset: float = 0  # transformers adds this to a norm's weight at each use, and llama.cpp does not
    # llama.cpp gives every such layer full attention, and the others a sliding window. At 0, none has one.
    full_attention_every: int = 0


@dataclass(frozen=True)
class VisionFamily:
    """How a family's models read pictures."""

    name: str
    processor: str  # its module in `transformers.models`, and its class
    image_processor: str  # the class of the Pillow form
    towers: tuple[str, ...]  # the model's own children that read pictures: the vision tower and its projector
    # The modules that turn the vision tower's output into embeddings, as a regular expression for the ends of
    # their names. The first gives the picture tokens. Each other one adds to a layer's output (DeepStack).
    projectors: str
    # What the image processor's `size` bounds: a picture's pixels, its longer side, or that in whole tiles.
    size_limit: Literal["area", "side", "tiles", "fixed"]
    grid: bool = False  # whether a picture's tokens have their row and column as positions
    bidirectional: bool = False  # whether each of a picture's tokens attends to all the others


@dataclass(frozen=True)
class Family:
    # Linear layers that `all-linear` leaves out, as the ends of their names.
    skipped_layers: tuple[str, ...] = ()
    # False if vLLM's list of supported models has the family without LoRA.
    vllm_loads_adapters: bool = True
    gguf: GgufFamily | None = None  # None if it cannot be exported as GGUF
    vision: VisionFamily | None = None  # None if it is trained on text alone


# Mamba's fused kernels read these layers' weights and never call the layers, so an adapter would be ignored.
# For that reason PEFT refuses `out_proj` in the families below.
_MAMBA = ("out_proj", "dt_proj")

_LLAMA = GgufFamily(
    "Llama",
    "LlamaForCausalLM",
    "llama",
    rope_types=(*GgufFamily.rope_types, "llama3"),
    interleaves_rope=True,
    takes_biases=True,
)
_GEMMA3 = GgufFamily(
    "Gemma 3",
    "Gemma3ForCausalLM",
    "gemma3",
    activation="gelu_pytorch_tanh",
    rope_types=("default", "linear"),
    norm_offset=1,
    full_attention_every=6,
)

_SMOLVLM = VisionFamily(
    "SmolVLM",
    "idefics3.processing_idefics3.Idefics3Processor",
    "Idefics3ImageProcessorPil",
    ("vision_model", "connector"),
    "connector",
    "tiles",
)
_QWEN3_VL = VisionFamily(
    "Qwen3-VL",
    "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
    "Qwen2VLImageProcessorPil",
    ("visual",),
    r"visual\.(merger|deepstack_merger_list\.\d+)",
    "area",
    grid=True,
)
_GEMMA3_VISION = VisionFamily(
    "Gemma 3",
    "gemma3.processing_gemma3.Gemma3Processor",
    "Gemma3ImageProcessorPil",
    ("vision_tower", "multi_modal_projector"),
    "multi_modal_projector",
    "fixed",
    bidirectional=True,
)
_MISTRAL3 = VisionFamily(
    "Mistral 3",
    "pixtral.processing_pixtral.PixtralProcessor",
    "PixtralImageProcessorPil",
    ("vision_tower", "multi_modal_projector"),
    "multi_modal_projector",
    "side",
)

# By `model_type` in config.json.
FAMILIES = {
    "bloom": Family(vllm_loads_adapters=False),
    "dbrx": Family(vllm_loads_adapters=False),
    "falcon": Family(vllm_loads_adapters=False),
    "falcon_h1": Family(skipped_layers=_MAMBA),
    "falcon_mamba": Family(skipped_layers=_MAMBA, vllm_loads_adapters=False),
    "flex_olmo": Family(vllm_loads_adapters=False),
    "gemma3": Family(
        gguf=replace(_GEMMA3, model_class="Gemma3ForConditionalGeneration"), vision=_GEMMA3_VISION
    ),
    "gemma3_text": Family(gguf=_GEMMA3),
    "gemma3n_text": Family(vllm_loads_adapters=False),
    # Not `gemma4_text`: stored runs on that text-only type have adapters on its routers, and must resume.
    "gemma4": Family(skipped_layers=("router.proj",)),
    "gpt2": Family(vllm_loads_adapters=False),
    "gpt_neox": Family(vllm_loads_adapters=False),
    "gptj": Family(vllm_loads_adapters=False),
    "idefics3": Family(vision=_SMOLVLM),
    "llama": Family(gguf=_LLAMA),
    "llava_next": Family(vllm_loads_adapters=False),
    "llava_onevision": Family(vllm_loads_adapters=False),
    "mamba": Family(skipped_layers=_MAMBA, vllm_loads_adapters=False),
    "mamba2": Family(skipped_layers=_MAMBA, vllm_loads_adapters=False),
    "mistral": Family(gguf=replace(_LLAMA, name="Mistral", model_class="MistralForCausalLM")),
    "mistral3": Family(vision=_MISTRAL3),
    "mpt": Family(vllm_loads_adapters=False),
    "nemotron_h": Family(skipped_layers=_MAMBA),
    "olmoe": Family(vllm_loads_adapters=False),
    "persimmon": Family(vllm_loads_adapters=False),
    "qwen2": Family(gguf=GgufFamily("Qwen2", "Qwen2ForCausalLM", "qwen2")),
    "qwen3": Family(gguf=GgufFamily("Qwen3", "Qwen3ForCausalLM", "qwen3")),
    "qwen3_5": Family(vision=replace(_QWEN3_VL, name="Qwen3.5")),
    "qwen3_5_moe": Family(vision=replace(_QWEN3_VL, name="Qwen3.5")),
    "qwen3_vl": Family(vision=_QWEN3_VL),
    "qwen3_vl_moe": Family(vision=_QWEN3_VL),
    # SmolVLM2's own processor writes the same text as Idefics3's, but needs num2words for videos.
    "smolvlm": Family(vision=replace(_SMOLVLM, image_processor="SmolVLMImageProcessorPil")),
    "stablelm": Family(vllm_loads_adapters=False),
    "zamba2": Family(vllm_loads_adapters=False),
}


def family_of(config: Config) -> Family:
    """Return a model's entry. A multimodal model with no entry of its own takes its language model's."""
    return FAMILIES.get(config.model_type) or FAMILIES.get(config.get_text_config().model_type, Family())


def vision_family(config: Config, name: str) -> VisionFamily:
    """Return how the model `name` reads pictures, or refuse one that is given none here."""
    if vision := family_of(config).vision:
        return vision
    *others, last = sorted({family.vision.name for family in FAMILIES.values() if family.vision})
    raise ModelError(
        f'base_model "{name}" is a {config.model_type} model, which takes no pictures here. The families '
        f"that do are {', '.join(others)} and {last}. Use one of those, or leave the pictures out; "
        "ignore_columns does that for a column.",
        "base_model",
    )


def gguf_family(name: str) -> GgufFamily:
    """Return the entry for a `model_type` or a model's class, or refuse a family that has no exporter."""
    known = {model_type: family.gguf for model_type, family in FAMILIES.items() if family.gguf}
    for model_type, family in known.items():
        if name in (model_type, family.model_class):
            return family
    *others, last = sorted({family.name for family in known.values()})
    raise ModelError(
        f"{name} models have no GGUF exporter. The families that have one are {', '.join(others)} and "
        f"{last}. For another, merge the adapter, and convert that with llama.cpp's convert_hf_to_gguf.py.",
        "base_model",
    )
