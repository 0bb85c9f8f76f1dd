"""The part of the spec that only Stable Diffusion jobs have."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from loraworks.spec.data import Dataset, DataSpec
from loraworks.spec.fields import FieldError, Fraction, Name, NonNegative, Positive, Whole, expect, not_bool

_Side = Annotated[int, Field(ge=8, le=4096), BeforeValidator(not_bool)]
_Few = Annotated[int, Field(ge=1, le=1000), BeforeValidator(not_bool)]


class ImageSpec(DataSpec):
    """A text job refuses these."""

    base_model_config: Name | None = None
    """For a single-file `base_model`: the diffusers folder or hub id that has its configuration and
    tokenizers. Without it, those of the public SD 1.5 or SDXL."""
    resolution: Annotated[Literal["auto"] | _Side, expect('"auto" or a whole number from 8 to 4,096')] = (
        "auto"
    )
    """Pictures are scaled to about this many pixels squared. `auto` is the model's own: 512, or 1,024."""
    max_aspect_ratio: Annotated[float, Field(ge=1, le=16), BeforeValidator(not_bool)] = 4
    """The longest bucket, as one side over the other. 1 crops every picture to a square."""
    instance_prompt: Name | None = None
    """The caption of every picture that has none."""
    trigger_word: Name | None = None
    """Put before each caption that lacks it. It is the whole caption, if no picture has one."""
    caption_dropout: Fraction = 0
    """How often a picture is shown with an empty caption."""
    random_flip: bool = False
    """Mirror a picture half of the times that it is shown."""
    train_text_encoder: bool = False
    """Put the adapter on the text encoders too. They then stay in memory."""
    text_encoder_learning_rate: Positive | None = None
    """Their peak rate. Half of `learning_rate`, if unset."""
    snr_gamma: Positive | None = None
    """Min-SNR weighting: cap a timestep's signal-to-noise ratio at this. 5 is usual."""
    noise_offset: NonNegative = 0
    """Add this much noise that is the same across each channel. 0.05 is usual."""
    class_prompt: Name | None = None
    """Turns prior preservation on: each example comes with a picture of this, such as `a photo of a dog`."""
    class_dataset_path: Name | None = None
    """A folder or zip of such pictures. Without one, the base draws them."""
    class_dataset_id: Name | None = None
    """The same, from an upload."""
    num_class_images: _Few = 100
    """How many the base draws."""
    prior_loss_weight: Positive = 1
    """Multiplies the loss on them."""
    sample_steps: Annotated[Literal["auto"] | Whole, expect('"auto" or a whole number from 0')] = "auto"
    """Steps between sample pictures; 0 draws none at all. `auto` is a fifth of the run."""
    sample_inference_steps: _Few = 25
    """DDIM steps for a sample, and for a class picture."""
    sample_guidance_scale: NonNegative = 7
    """Their classifier-free guidance; 1 turns it off."""

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if self.text_encoder_learning_rate and not self.train_text_encoder:
            raise FieldError("text_encoder_learning_rate", "needs train_text_encoder=true to apply to.")
        sources = ("class_dataset_path", "class_dataset_id", "num_class_images")
        if len(given := list(filter(self.differs, sources))) > 1:
            raise FieldError(given[0], f"and {given[1]} cannot go together. Keep one.")
        for name in () if self.class_prompt else filter(self.differs, (*sources, "prior_loss_weight")):
            raise FieldError(name, "is for prior preservation, which needs class_prompt. Set that too.")
        if self.sample_steps == 0 and not (self.class_prompt and not self.class_dataset()):
            for name in filter(self.differs, ("sample_inference_steps", "sample_guidance_scale")):
                raise FieldError(name, "has nothing to apply to, since sample_steps is 0. Leave one out.")
        return self

    def class_dataset(self) -> Dataset | None:
        if self.class_dataset_path or self.class_dataset_id:
            return Dataset(path=self.class_dataset_path, id=self.class_dataset_id)
        return None


IMAGE_SETTINGS = tuple(name for name in ImageSpec.model_fields if name not in DataSpec.model_fields)

# The other settings that an image job takes. Any that is not listed is refused, so a new one is too.
SHARED_WITH_IMAGES = frozenset(
    {
        *("name", "priority", "base_model", "seed", "shuffle", "columns", "encoding", "skip_invalid_rows"),
        *("dataset_path", "dataset_id", "eval_dataset_path", "eval_dataset_id", "eval_fraction"),
        *("rank", "alpha", "target_modules", "lora_plus_ratio"),
        *("batch_size", "gradient_accumulation_steps", "num_epochs", "max_steps", "learning_rate"),
        *("lr_scheduler", "warmup_steps", "weight_decay", "betas", "epsilon", "max_grad_norm"),
        *(
            "device",
            "num_devices",
            "parallelism",
            "mixed_precision",
            "use_tf32",
            "use_gradient_checkpointing",
        ),
        *("use_8bit_optimizer", "memory_limit", "micro_batch_tokens", "fast_path"),
        *("eval_steps", "save_steps", "save_seconds", "save_total_limit", "load_best_model_at_end"),
        *("sample_prompts", "early_stopping", "report_to"),
    }
)
