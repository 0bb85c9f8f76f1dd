"""The part of the spec that only Stable Diffusion jobs have."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from loraworks.spec.data import Dataset, DataSpec
from loraworks.spec.fields import (
    FieldError,
    Fraction,
    Name,
    NonNegative,
    Positive,
    UploadId,
    Whole,
    expect,
    not_bool,
)
from loraworks.spec.tags import Tag

_Resolution = Annotated[int, Field(ge=8, le=4096), BeforeValidator(not_bool)]
_SmallCount = Annotated[int, Field(ge=1, le=1000), BeforeValidator(not_bool)]


class ImageSpec(DataSpec):
    """The data settings, together with the settings that only an image job accepts."""

    base_model_config: Annotated[Name | None, Tag.DIFFUSION | Tag.PER_MACHINE] = None
    """The diffusers folder or hub id that supplies the configuration and tokenizers for a single-file
    `base_model`. It defaults to the public SD 1.5 or SDXL."""
    resolution: Annotated[
        Literal["auto"] | _Resolution, expect('"auto" or a whole number from 8 to 4,096'), Tag.DIFFUSION
    ] = "auto"
    """Each image is scaled to an area of about `resolution` by `resolution` pixels. `auto` is the model's own
    resolution, 512 or 1,024."""
    max_aspect_ratio: Annotated[float, Field(ge=1, le=16), BeforeValidator(not_bool), Tag.DIFFUSION] = 4
    """The largest ratio of a bucket's long side to its short side. 1 crops every image to a square."""
    instance_prompt: Annotated[Name | None, Tag.DIFFUSION] = None
    """The caption for every image that has none of its own."""
    trigger_word: Annotated[Name | None, Tag.DIFFUSION] = None
    """A word that is put before each caption that lacks it. If no image has a caption, it is the whole
    caption."""
    caption_dropout: Annotated[Fraction, Tag.DIFFUSION] = 0
    """The probability that an image is trained with an empty caption."""
    random_flip: Annotated[bool, Tag.DIFFUSION] = False
    """Flip each image horizontally with a probability of one half."""
    train_text_encoder: Annotated[bool, Tag.DIFFUSION] = False
    """Also train adapters on the text encoders, which then stay in memory."""
    text_encoder_learning_rate: Annotated[Positive | None, Tag.DIFFUSION] = None
    """The peak learning rate for the text encoders. It defaults to half of `learning_rate`."""
    snr_gamma: Annotated[Positive | None, Tag.DIFFUSION] = None
    """Turns on Min-SNR loss weighting, which limits each timestep's signal-to-noise ratio to this value. 5 is
    usual."""
    noise_offset: Annotated[NonNegative, Tag.DIFFUSION] = 0
    """The strength of offset noise, which is constant across each channel of a latent. 0.05 is usual."""
    class_prompt: Annotated[Name | None, Tag.DIFFUSION] = None
    """Turns on prior preservation, which pairs each example with a class image that has this caption, such as
    `a photo of a dog`."""
    class_dataset_path: Annotated[Name | None, Tag.DIFFUSION | Tag.FREE_ON_RESUME | Tag.PER_MACHINE] = None
    """A folder or zip of class images. Without one, the base model generates them."""
    class_dataset_id: Annotated[UploadId | None, Tag.DIFFUSION | Tag.FREE_ON_RESUME] = None
    """The id of an uploaded zip of class images."""
    num_class_images: Annotated[_SmallCount, Tag.DIFFUSION] = 100
    """The number of class images that the base model generates."""
    prior_loss_weight: Annotated[Positive, Tag.DIFFUSION] = 1
    """The weight of the loss on the class images."""
    sample_steps: Annotated[
        Literal["auto"] | Whole, expect('"auto" or a whole number from 0'), Tag.DIFFUSION | Tag.FREE_ON_RESUME
    ] = "auto"
    """The number of steps between sample images. 0 turns them off, and `auto` is a fifth of the run."""
    sample_inference_steps: Annotated[_SmallCount, Tag.DIFFUSION] = 25
    """The number of DDIM steps used to generate a sample image or a class image."""
    sample_guidance_scale: Annotated[NonNegative, Tag.DIFFUSION] = 7
    """The classifier-free guidance scale for sample images and class images. 1 turns guidance off."""

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if self.text_encoder_learning_rate and not self.train_text_encoder:
            raise FieldError("text_encoder_learning_rate", "has no effect without train_text_encoder=true.")
        sources = ("class_dataset_path", "class_dataset_id", "num_class_images")
        if len(given := list(filter(self.differs, sources))) > 1:
            raise FieldError(given[0], f"and {given[1]} cannot go together. Keep one.")
        for name in () if self.class_prompt else filter(self.differs, (*sources, "prior_loss_weight")):
            raise FieldError(name, "is for prior preservation, which needs class_prompt. Set that too.")
        if self.sample_steps == 0 and not (self.class_prompt and not self.class_dataset()):
            for name in filter(self.differs, ("sample_inference_steps", "sample_guidance_scale")):
                raise FieldError(name, "has no effect, because sample_steps is 0. Leave one out.")
        return self

    def class_dataset(self) -> Dataset | None:
        if self.class_dataset_path or self.class_dataset_id:
            return Dataset(path=self.class_dataset_path, id=self.class_dataset_id)
        return None
