"""The settings of a whole job, and the rules on which of them can be combined."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from loraworks.errors import SpecError
from loraworks.spec.all_errors import validate_with_all_errors
from loraworks.spec.data import Dataset, Head
from loraworks.spec.evaluation import EarlyStopping, Evaluation
from loraworks.spec.fields import (
    AutoCount,
    AutoPositive,
    AutoRatio,
    AutoWeight,
    Count,
    FieldError,
    Fraction,
    ModuleName,
    Name,
    NonNegative,
    Positive,
    ProjectId,
    Rank,
    Revision,
    Size,
    Text,
    Whole,
    expect,
    not_bool,
    refuse_repeats,
)
from loraworks.spec.foreign_names import hint_for_foreign_name
from loraworks.spec.grader_templates import Variable
from loraworks.spec.graders import Grader
from loraworks.spec.images import ImageSpec
from loraworks.spec.objectives import OBJECTIVES, foreign_settings, objectives_with
from loraworks.spec.tags import Tag
from loraworks.spec.trackers import TRACKERS, TrackerName

# What a stored spec means if it lacks these settings, as those of the first release do.
AS_FIRST_RELEASE = {"defaults_version": 1, "warmup_ratio": "auto", "select_best_epoch": True}
FIRST_RELEASE_SCHEDULE = {"num_epochs": 3, "learning_rate": 2e-4, "warmup_ratio": 0}  # what `auto` was then
_REPLACED_BY = {"warmup_ratio": "warmup_steps", "select_best_epoch": "load_best_model_at_end"}
_BOOLEAN = TypeAdapter(bool)
MAX_GENERATIONS, MAX_COMPLETION_TOKENS = 256, 32_768


class Spec(ImageSpec):
    """A fine-tuning job. Only `base_model` and the data are required."""

    name: Annotated[Name | None, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = None
    """A label for the job, shown in lists and on the dashboard."""
    priority: Annotated[
        int, Field(ge=-1000, le=1000), BeforeValidator(not_bool), Tag.PRETRAINED | Tag.FREE_ON_RESUME
    ] = 0
    """The job's place among its API key's jobs in a service's queue. A higher priority starts first, but
    never interrupts a job that is running."""
    base_model: Annotated[Name, Tag.PRETRAINED | Tag.PER_MACHINE]
    """The model to fine-tune, as a Hugging Face hub id or a folder. It may be a decoder, an encoder, an
    encoder-decoder or Stable Diffusion. Stable Diffusion may also be a single safetensors file,
    `stable-diffusion-v1` or `stable-diffusion-xl`."""
    base_model_revision: Annotated[Revision | None, Tag.PRETRAINED | Tag.PER_MACHINE] = None
    """The branch, tag or commit of a model on the hub. The default is `main`. A job resolves it to a commit
    when it first runs, and keeps to that commit from then on."""

    method: Annotated[Literal["lora", "full"], Tag.TEXT | Tag.NO_FSDP] = "lora"
    """`lora` trains an adapter. `full` trains every weight of the model, in fp32."""
    quantization: Annotated[Literal["none", "8bit", "4bit"], Tag.TEXT | Tag.LORA_ONLY | Tag.NO_FSDP] = "none"
    """Quantise the base model's linear layers with bitsandbytes; `4bit` is QLoRA. They compute in the dtype
    that `mixed_precision` selects. A checkpoint that bitsandbytes has already quantised stays as it is."""
    rank: Annotated[Rank, Tag.PRETRAINED | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE] = 16
    """The rank of the LoRA adapter (PEFT's `r`)."""
    alpha: Annotated[Positive, Tag.PRETRAINED | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE] = 32
    """LoRA's scaling factor. The adapter's output is multiplied by `alpha / rank`."""
    dropout: Annotated[Fraction, Tag.TEXT | Tag.LORA_ONLY] = 0
    """The dropout probability on the adapter's input. The base model's own dropout is always off."""
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[list[ModuleName], Field(min_length=1, max_length=10_000)],
        expect('"all-linear" or a list of module names'),
        Tag.PRETRAINED | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE,
    ] = "all-linear"
    """The modules that get an adapter, such as `[q_proj, v_proj]`. The name `experts` selects the experts of
    a mixture-of-experts model. `all-linear` selects the experts and every linear layer except the output
    head, the routers, any vision or audio tower, and the layers that a model's family cannot adapt."""
    rank_pattern: Annotated[
        dict[Name, Rank], Field(max_length=1000), Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE
    ] = {}
    """Overrides `rank` for the modules whose names end with a pattern, in which `*` matches anything:
    `{"layers.0.*": 4, v_proj: 8}`. The first pattern that matches is used."""
    alpha_pattern: Annotated[
        dict[Name, Positive], Field(max_length=1000), Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE
    ] = {}
    """Overrides `alpha` for some modules, with patterns like those of `rank_pattern`."""
    use_dora: Annotated[bool, Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE | Tag.NO_FSDP] = False
    """Use DoRA, which also trains the magnitude of each row of an adapted weight."""
    use_rslora: Annotated[bool, Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE] = False
    """Use rank-stabilised LoRA, which scales the adapter's output by `alpha / sqrt(rank)`."""
    lora_plus_ratio: Annotated[Positive, Tag.PRETRAINED | Tag.LORA_ONLY] = 1
    """The learning rate of the adapter's B matrices, as a multiple of `learning_rate` (LoRA+)."""
    train_biases: Annotated[
        Literal["none", "lora_only", "all"], Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE
    ] = "none"
    """Also train biases: `lora_only` for those of the adapted layers, or `all` for every bias."""
    modules_to_save: Annotated[
        list[ModuleName], Field(max_length=1000), Tag.TEXT | Tag.LORA_ONLY | Tag.ADAPTER_SHAPE | Tag.NO_FSDP
    ] = []
    """Modules that are trained in full and saved with the adapter, such as `[lm_head, norm]`."""
    train_vision: Annotated[
        Literal["projector"] | bool, expect('true, false or "projector"'), Tag.DECODER | Tag.NO_FSDP
    ] = False
    """Also train the parts of a [model that read pictures](vision.md#training-the-vision-tower): `projector`
    for the projector, or `true` for the projector and the vision tower."""
    initial_adapter: Annotated[Name | None, Tag.TEXT | Tag.LORA_ONLY | Tag.PER_MACHINE] = None
    """An adapter to continue training, as a PEFT folder or a run's output folder. The job takes its rank and
    target modules."""
    initial_project: Annotated[ProjectId | None, Tag.TEXT | Tag.LORA_ONLY] = None
    """The id of a completed project whose adapter to continue training, as with `initial_adapter`."""

    router_loss_weight: Annotated[AutoWeight, Tag.TEXT] = "auto"
    """The weight of the load-balancing loss of a mixture-of-experts model. `auto` takes it from the model's
    configuration."""
    dpo_beta: Annotated[Positive, Tag.TEXT] = 0.1
    """DPO's beta, used on preference pairs. A higher value keeps the model closer to the one that it started
    from."""
    grader: Annotated[Grader | None, Tag.DECODER] = None
    """What gives each sampled answer its reward in reinforcement learning. See [Graders](graders.md)."""
    num_generations: Annotated[
        int, Field(ge=2, le=MAX_GENERATIONS), BeforeValidator(not_bool), Tag.DECODER
    ] = 8
    """The number of answers that GRPO samples for each prompt, which make a group. `batch_size` counts the
    prompts."""
    max_completion_tokens: Annotated[
        int, Field(ge=1, le=MAX_COMPLETION_TOKENS), BeforeValidator(not_bool), Tag.DECODER
    ] = 512
    """The most tokens in an answer that GRPO samples. With its prompt, it also stays within
    `max_seq_length`."""
    temperature: Annotated[float, Field(ge=0.01, le=2), BeforeValidator(not_bool), Tag.DECODER] = 1
    """The temperature at which GRPO samples answers, in training and on the held-out prompts."""
    kl_weight: Annotated[NonNegative, Tag.DECODER] = 0
    """The weight of GRPO's KL divergence from the model that training starts from (TRL's `beta`). With 0, no
    reference model is run."""
    kto_beta: Annotated[Positive, Tag.GENERATIVE] = 0.1
    """KTO's beta. A higher value keeps the model closer to the one that it started from."""
    desirable_weight: Annotated[Positive, Tag.GENERATIVE] = 1
    """The factor by which KTO multiplies the loss of an answer whose label is true."""
    undesirable_weight: Annotated[Positive, Tag.GENERATIVE] = 1
    """The factor by which KTO multiplies the loss of an answer whose label is false."""
    orpo_beta: Annotated[Positive, Tag.GENERATIVE] = 0.1
    """The weight of ORPO's odds-ratio loss, which the paper calls lambda."""
    simpo_beta: Annotated[Positive, Tag.GENERATIVE] = 2
    """SimPO's beta. An answer's reward is its mean log-probability per token, multiplied by this."""
    simpo_gamma: Annotated[NonNegative, Tag.GENERATIVE] = 0.5
    """The margin by which SimPO wants the chosen answer's reward to exceed the rejected one's."""
    teacher_model: Annotated[Name | None, Tag.DECODER | Tag.PER_MACHINE] = None
    """The model to distil from, as a hub id or a folder. It must have the same vocabulary as `base_model`."""
    teacher_model_revision: Annotated[Revision | None, Tag.DECODER | Tag.PER_MACHINE] = None
    """The teacher's branch, tag or commit on the hub. It is pinned as `base_model_revision` is."""
    teacher_quantization: Annotated[Literal["none", "8bit", "4bit"], Tag.DECODER] = "none"
    """Quantise the teacher's linear layers, so that a larger one fits on a device."""
    teacher_top_k: Annotated[int, Field(ge=1, le=1024), BeforeValidator(not_bool), Tag.DECODER] = 32
    """The number of the teacher's likeliest tokens that are cached for each trained token."""
    distill_temperature: Annotated[float, Field(ge=0.1, le=100), BeforeValidator(not_bool), Tag.DECODER] = 1
    """Both models' logits are divided by this before they are compared, and the loss is multiplied by its
    square."""

    batch_size: Annotated[AutoCount, Tag.ANY_MODEL] = "auto"
    """The number of examples in an optimiser step, over all devices together, before it is multiplied by
    `gradient_accumulation_steps`. `auto` chooses it from the size of the dataset."""
    batch_tokens: Annotated[Count | None, Tag.TEXT] = None
    """Sets `batch_size` to the number of examples that have this many tokens on average. It gives the step
    size of a trainer that packs examples into rows of a fixed length."""
    gradient_accumulation_steps: Annotated[Count, Tag.ANY_MODEL] = 1
    """Multiplies `batch_size`. Neither setting affects memory, because each step is split into micro-batches
    of `micro_batch_tokens`."""
    num_epochs: Annotated[AutoPositive, Tag.ANY_MODEL] = "auto"
    """The number of passes over the training data. For text, `auto` [depends on the amount of
    data](good-results.md#defaults). For images, it shows each image 100 times, in at least 500 steps and at
    most 3,000."""
    max_steps: Annotated[Count | None, Tag.ANY_MODEL] = None
    """The number of optimiser steps in the run. It overrides `num_epochs`."""
    learning_rate: Annotated[AutoPositive, Tag.ANY_MODEL] = "auto"
    """The peak learning rate. For text, `auto` [depends on the job](good-results.md#defaults). For images, it
    is 1e-4."""
    modules_learning_rate: Annotated[Positive | None, Tag.TEXT | Tag.LORA_ONLY] = None
    """The peak learning rate for `modules_to_save` and `new_tokens`. It defaults to `learning_rate`."""
    heads_learning_rate: Annotated[Positive | None, Tag.TEXT] = None
    """The peak learning rate for `heads`. It defaults to `learning_rate`, or to [a share of
    it](good-results.md#a-classifiers-defaults) if that is `auto` and only heads are trained."""
    lr_scheduler: Annotated[Literal["cosine", "linear", "constant"], Tag.ANY_MODEL] = "cosine"
    """How the learning rate changes after the warm-up. `cosine` and `linear` decay it to 0."""
    warmup_steps: Annotated[Whole, Tag.ANY_MODEL] = 0
    """The number of steps over which the learning rate rises from 0 to its peak. If it is given, even as 0,
    there is no automatic warm-up."""
    warmup_ratio: Annotated[AutoRatio, Tag.ANY_MODEL] = "auto"
    """The length of the warm-up as a fraction of the run's steps, rounded up. Use it instead of
    `warmup_steps`. `auto` [adds one](good-results.md#defaults) only if `learning_rate` is `auto` too."""
    defaults_version: Annotated[
        int, Field(ge=1, le=2), BeforeValidator(not_bool), Tag.ANY_MODEL | Tag.FREE_ON_RESUME
    ] = 2
    """The version of the rules for `auto`. With 1, which the first release's projects have, a text job has a
    learning rate of 2e-4, 3 epochs and no warm-up, its heads start at random, and its held-out split ignores
    their labels. A run that has begun keeps its values in any case."""
    weight_decay: Annotated[NonNegative, Tag.ANY_MODEL] = 0
    """AdamW's weight decay. It is not applied to normalisation weights or biases."""
    betas: Annotated[tuple[Fraction, Fraction], Tag.ANY_MODEL] = (0.9, 0.999)
    """AdamW's two betas, the decay rates of its moving averages."""
    epsilon: Annotated[Positive, Tag.ANY_MODEL] = 1e-8
    """AdamW's epsilon, which is added to the denominator of each update."""
    max_grad_norm: Annotated[NonNegative, Tag.ANY_MODEL] = 1
    """The gradient is clipped to this norm. 0 turns clipping off."""

    device: Annotated[Literal["auto", "cuda", "mps", "cpu"], Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = "auto"
    """The kind of device to train on. `auto` takes the first available of CUDA, MPS and the CPU."""
    num_devices: Annotated[
        int, Field(ge=1, le=1024), BeforeValidator(not_bool), Tag.PRETRAINED | Tag.FREE_ON_RESUME
    ] = 1
    """The number of devices that share each step's examples. On a CPU, it is a number of processes."""
    parallelism: Annotated[Literal["auto", "ddp", "fsdp"], Tag.PRETRAINED | Tag.FREE_ON_RESUME] = "auto"
    """How several devices hold the base model: `ddp` puts a copy on each, and `fsdp` shards it across them.
    `auto` uses `ddp` if the model fits on one device."""
    mixed_precision: Annotated[Literal["auto", "bf16", "fp16", "no"], Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = (
        "auto"
    )
    """The dtype of the base model, where `no` means fp32. The adapter is always fp32. `auto` is bf16 on
    hardware that is fast at it."""
    use_tf32: Annotated[bool, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = True
    """Allow TF32 in fp32 matrix multiplications and convolutions, on CUDA devices that support it."""
    use_gradient_checkpointing: Annotated[
        Literal["auto"] | bool, expect('"auto", true or false'), Tag.PRETRAINED | Tag.FREE_ON_RESUME
    ] = "auto"
    """Save memory by recomputing activations in the backward pass. `auto` does so in the fewest layers that
    make the job fit."""
    use_8bit_optimizer: Annotated[bool, Tag.ANY_MODEL] = False
    """Store AdamW's state in 8 bits, using bitsandbytes."""
    memory_limit: Annotated[Size | None, Tag.ANY_MODEL | Tag.FREE_ON_RESUME | Tag.PER_MACHINE] = None
    """The most memory that training may use, in bytes or as a size such as `3GiB`. It defaults to what is
    free on the device."""
    micro_batch_tokens: Annotated[AutoCount, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = "auto"
    """The number of tokens in one forward and backward pass. `auto` measures what fits. A number is used as
    given, and is lowered only if training runs out of memory."""
    fast_path: Annotated[bool, Tag.PRETRAINED | Tag.FREE_ON_RESUME] = True
    """Use loraworks' faster implementation of the training step. With `false`, the job trains with plain
    transformers and PEFT."""
    compile: Annotated[
        Literal["auto"] | bool, expect('"auto", true or false'), Tag.TEXT | Tag.FREE_ON_RESUME
    ] = "auto"
    """Use compiled kernels in the fast path. `auto` uses them on CUDA, and on a CPU unless the model is
    tiny."""

    eval_steps: Annotated[AutoCount, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = "auto"
    """The number of steps between measurements of the held-out (validation) loss. `auto` measures it up to
    five times in a run, or after each epoch if the best epoch is selected."""
    save_steps: Annotated[Count, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = 500
    """The number of steps between checkpoints."""
    save_seconds: Annotated[Positive, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = 300
    """A checkpoint is also written when this many seconds have passed since the last one."""
    save_total_limit: Annotated[Count, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = 2
    """The number of recent checkpoints to keep. The one with the lowest held-out loss is kept too."""
    load_best_model_at_end: Annotated[bool, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = False
    """Export the checkpoint with the lowest held-out loss instead of the last one. Giving it as `false` also
    turns `select_best_epoch` off, unless that is given too."""
    select_best_epoch: Annotated[bool, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = True
    """With `num_epochs: auto`, let supervised training [export the epoch](good-results.md#the-best-epoch)
    with the lowest held-out loss, and give a small dataset more epochs."""
    sample_prompts: Annotated[
        list[Text], Field(max_length=16), Tag.GENERATIVE | Tag.DIFFUSION | Tag.FREE_ON_RESUME
    ] = []
    """Prompts that the model answers before and after training, for the report. Stable Diffusion generates an
    image for each, and uses the first caption if there are none."""
    early_stopping: Annotated[EarlyStopping | None, Tag.ANY_MODEL | Tag.FREE_ON_RESUME] = None
    """Stop the run when the held-out loss no longer improves. See [Early stopping](#early-stopping)."""
    evaluations: Annotated[
        list[Evaluation], Field(max_length=32), Tag.TEXT | Tag.FREE_ON_RESUME | Tag.PER_MACHINE
    ] = []
    """Evaluations to run on both the base model and the trained model, for the report. Each gives a score,
    such as the accuracy on a test file."""
    report_to: Annotated[
        list[TrackerName],
        Field(max_length=len(TRACKERS)),
        Tag.ANY_MODEL | Tag.FREE_ON_RESUME,
    ] = []
    """The experiment trackers that receive each step's metrics: any of `tensorboard`, `wandb` and
    `mlflow`."""

    @model_validator(mode="before")
    @classmethod
    def _explicitly_no_warmup(cls, data: Any) -> Any:
        """Record a `warmup_steps` that is given as 0, which in a stored spec would look like the default."""
        if isinstance(data, Mapping) and data.get("learning_rate", "auto") == "auto":
            return {"warmup_ratio": 0, **data} if data.get("warmup_steps") in (0, "0") else data
        return data

    @model_validator(mode="before")
    @classmethod
    def _explicitly_the_last_step(cls, data: Any) -> Any:
        """Record a `load_best_model_at_end` that is given as false, for the same reason."""
        if not isinstance(data, Mapping) or data.get("defaults_version") == 1:
            return data
        if data.get("num_epochs", "auto") != "auto" or data.get("max_steps"):
            return data
        with suppress(ValidationError):  # the field reports it
            if not _BOOLEAN.validate_python(data.get("load_best_model_at_end")):
                return {"select_best_epoch": False, **data}
        return data

    @field_validator("mixed_precision", mode="before")
    @classmethod
    def _yaml_no(cls, value: Any) -> Any:
        return "no" if value is False else value

    @field_validator("target_modules", mode="before")
    @classmethod
    def _module_list(cls, value: Any) -> Any:
        if value in (None, "all-linear", ["all-linear"]):
            return "all-linear"
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("report_to", "modules_to_save", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_adapter(self) -> Self:
        if self.method == "full" and (lora_only := self.changed(Tag.LORA_ONLY)):
            raise FieldError(lora_only[0], "cannot go with method=full, which has no adapter. Leave one out.")
        if self.parallelism == "fsdp" and self.grader:
            raise FieldError(
                "parallelism",
                "cannot be fsdp with GRPO, which would gather every layer for each token. Set ddp.",
            )
        if self.parallelism == "fsdp" and (name := self.unshardable()):
            raise FieldError(
                name, "cannot go with parallelism=fsdp, which supports only plain LoRA. Set parallelism=ddp."
            )
        if self.initial_adapter and self.initial_project:
            raise FieldError("initial_adapter", "and initial_project cannot go together. Keep one.")
        inherits = self.initial_adapter or self.initial_project
        if self.modules_learning_rate and not (self.modules_to_save or self.new_tokens or inherits):
            raise FieldError("modules_learning_rate", "has no effect without modules_to_save or new_tokens.")
        return self

    def unshardable(self) -> str | None:
        """Return the name of a changed setting that FSDP does not support, if there is one."""
        # Sampling would gather every layer again for each token.
        return "grader" if self.grader else next(iter(self.changed(Tag.NO_FSDP)), None)

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if (objective := self.requested_objective()) == "auto":
            return self
        if name := self.of_another_objective():
            owners = " or ".join(objectives_with(name))
            raise FieldError(name, f"applies to objective={owners}, not {objective}. Change one.")
        if (name := OBJECTIVES[objective].required) and not getattr(self, name):
            raise FieldError(name, f"is missing, and objective={objective} needs it.")
        return self

    def of_another_objective(self) -> str | None:
        """Return the name of a changed setting that the objective, which is not `auto`, has no use for."""
        return next(filter(self.differs, foreign_settings(self.requested_objective())), None)

    @model_validator(mode="after")
    def _check_evaluations(self) -> Self:
        refuse_repeats("evaluations", [evaluation.title for evaluation in self.evaluations])
        for index, evaluation in enumerate(self.evaluations):
            if evaluation.columns and evaluation.columns.label:
                raise FieldError(
                    f"evaluations.{index}.columns.label",
                    "is only for training with KTO. To evaluate on the good answers, use columns.train_if.",
                )
            if evaluation.kind == "grader" and not (evaluation.grader or self.grader):
                raise FieldError(
                    f"evaluations.{index}.grader", "is missing, and the job has no grader to use."
                )
        if self.heads:  # an encoder may yet get one from its data
            self._check_uses_of_heads()
        return self

    def _check_uses_of_heads(self) -> None:
        if self.heads_learning_rate and not self.heads:
            raise FieldError("heads_learning_rate", "has no effect without heads. Leave it out.")
        for index, evaluation in enumerate(self.evaluations):
            needs_head = evaluation.kind == "classification" and (self.heads or evaluation.head)
            if needs_head and not self.head_of(evaluation):
                names = ", ".join(head.name for head in self.heads if head.has_labels) or "there are none"
                raise FieldError(
                    f"evaluations.{index}.head",
                    f"should name one of the heads that give labels: {names}.",
                )

    def check_head_settings(self) -> None:
        """Refuse the settings that need a head which the job lacks. Call it once no head can be inferred."""
        try:
            self._check_uses_of_heads()
        except FieldError as error:
            raise SpecError(f"{error.field} {error}", error.field) from None

    def fits_heads(self) -> bool:
        return super().fits_heads() and self.defaults_version > 1

    def graded_columns(self) -> list[Variable]:
        return self.grader.columns() if self.grader and self.reads_prompts() else []

    def graders(self) -> dict[str, Grader]:
        """Return the graders of training and of the evaluations, each by the setting that holds it."""
        return ({"grader": self.grader} if self.grader else {}) | self.graders_of_evaluations()

    def graders_of_evaluations(self) -> dict[str, Grader]:
        return dict(self.grader_of(each) for each in self.evaluations if each.kind == "grader")

    def grader_of(self, evaluation: Evaluation) -> tuple[str, Grader]:
        """Return the setting that holds a `grader` evaluation's grader, and that grader."""
        if evaluation.grader:
            return f"evaluations.{self.evaluations.index(evaluation)}.grader", evaluation.grader
        assert self.grader
        return "grader", self.grader

    def scores_choices(self) -> bool:
        return any(evaluation.kind == "multiple_choice" for evaluation in self.evaluations)

    def head_of(self, evaluation: Evaluation) -> Head | None:
        """Return the head whose predictions an evaluation scores, or None if it scores generated text."""
        named = [head for head in self.heads if head.has_labels and evaluation.head in (None, head.name)]
        return named[0] if evaluation.kind == "classification" and len(named) == 1 else None

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.compile is True and not self.fast_path:
            raise FieldError("compile", "applies to the fast path, but fast_path is false. Leave one out.")
        if self.batch_tokens and self.grader:
            raise FieldError(
                "batch_tokens", "cannot go with GRPO, whose answers have no length yet. Set batch_size."
            )
        if self.batch_tokens and self.batch_size != "auto":
            raise FieldError("batch_tokens", "and batch_size cannot go together. Keep one.")
        if self.warmup_ratio not in ("auto", 0) and self.warmup_steps:
            raise FieldError("warmup_ratio", "and warmup_steps cannot go together. Keep one.")
        if (name := self.needs_held_out()) and self.eval_fraction == 0 and not self.eval_dataset():
            raise FieldError(
                name, "needs held-out data, but eval_fraction is 0. Raise it, or set eval_dataset_path."
            )
        return self

    # This must stay the last validator, so that it wraps all the others.
    @model_validator(mode="wrap")
    @classmethod
    def _report_all_errors(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        return validate_with_all_errors(data, handler)

    @classmethod
    def hint_for(cls, unknown: str) -> str:
        return f" {hint}" if (hint := hint_for_foreign_name(unknown)) else super().hint_for(unknown)

    @property
    def base_reference(self) -> str:
        """The base model as the loading functions take it: its name, and `@revision` if it has one."""
        return (
            f"{self.base_model}@{self.base_model_revision}" if self.base_model_revision else self.base_model
        )

    def steps_in_epochs(self, steps_per_epoch: int) -> int:
        """Return the number of steps that `num_epochs` asks for, rounded up to at least one."""
        assert self.num_epochs != "auto", "loraworks.tasks.defaults resolves it first"
        return max(1, math.ceil(round(self.num_epochs * steps_per_epoch, 6)))

    def warmup_length(self, total_steps: int) -> int:
        """Return the number of warm-up steps in a run of this length, as transformers counts them."""
        assert self.warmup_ratio != "auto", "loraworks.tasks.defaults resolves it first"
        return self.warmup_steps or math.ceil(total_steps * self.warmup_ratio)

    def size_setting(self) -> str:
        """Return the name of the setting that limits an example's size.

        Every image job has its `resolution` resolved to a number, and no other job has one.
        """
        return "resolution" if self.differs("resolution") else "max_seq_length"

    def needs_held_out(self) -> str | None:
        """Return the name of a changed setting that selects the best step by held-out loss, if any."""
        return next(filter(self.differs, ("load_best_model_at_end", "early_stopping")), None)

    def may_select_epoch(self) -> bool:
        """Say whether the settings leave both the run's length and its exported step to the defaults."""
        return self.select_best_epoch and self.num_epochs == "auto" and not self.max_steps

    def refused_by(self, model_kind: Tag) -> list[str]:
        """Return the changed settings that this kind of model has no use for."""
        accepted = self.fields_with(model_kind)
        return [name for name in Spec.model_fields if name not in accepted and self.differs(name)]

    def requested_adapter_shape(self) -> list[str]:
        """Return the adapter's settings that the user gave, even if at their default values.

        A spec that has all of them is taken for a copy of a stored project, which lists the defaults too.
        """
        names = self.fields_with(Tag.ADAPTER_SHAPE)
        given = [name for name in names if name in self.model_fields_set]
        return self.changed(Tag.ADAPTER_SHAPE) if given == names else given

    @staticmethod
    def overlay(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return stored settings with these changes. A setting that is given replaces its automatic one."""
        merged = {**stored, **changes}
        for automatic, explicit in _REPLACED_BY.items():
            default = Spec.model_fields[automatic].default
            if changes.get(automatic, default) is None:  # so that a stored default is not taken for a choice
                merged[automatic] = default
            elif explicit in changes and automatic not in changes and stored.get(automatic) == default:
                del merged[automatic]
        return merged

    def to_stored(self) -> dict[str, Any]:
        """Return every setting as JSON, except those that are left to an initial adapter."""
        inherited = set(self.fields_with(Tag.ADAPTER_SHAPE)) - set(self.requested_adapter_shape())
        inherits = self.initial_adapter or self.initial_project
        return self.model_dump(mode="json", exclude=inherited if inherits else None)

    def all_files(self) -> Iterator[Dataset]:
        """Yield every dataset that the job reads, including class images and the evaluations' files."""
        yield from self.all_datasets()
        yield from filter(None, [self.class_dataset()])
        yield from filter(None, (evaluation.dataset() for evaluation in self.evaluations))

    def conflicts_with(self, earlier: Mapping[str, Any]) -> list[str]:
        """Return the settings that prevent resuming from a checkpoint written with the `earlier` spec."""
        # A curriculum is laid out over the whole run, so the run's length is part of its order.
        free = [
            *self.fields_with(Tag.FREE_ON_RESUME),
            *([] if self.curriculum else ["max_steps", "num_epochs"]),
        ]
        if "defaults_version" not in earlier and not earlier.get("warmup_ratio"):
            free += ["warmup_ratio"] * (self.warmup_ratio in ("auto", 0))  # both mean none to such a run
        before = Spec.parse(earlier)
        return [n for n in Spec.model_fields if n not in free and getattr(self, n) != getattr(before, n)]
