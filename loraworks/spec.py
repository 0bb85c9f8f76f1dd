"""The one spec: the YAML file, the request body, the stored row and the library's argument."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from loraworks.errors import SpecError, did_you_mean
from loraworks.sizes import parse_size


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_text(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and "\0" in value:
        raise ValueError("should not contain a NUL character")
    return value


def _expect(wanted: str) -> WrapValidator:
    """One message for a union, where pydantic would give one for each branch."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(check)


# The bounds come before the validator in each alias, so that they reach the JSON schema.
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0, le=2**32 - 1), BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0, le=10**6), BeforeValidator(_not_bool)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_bool)]
Size = Annotated[
    int,
    Field(ge=1, le=2**60),
    BeforeValidator(_not_bool),
    BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value, int | str),
]
Name = Annotated[str, Field(min_length=1, max_length=1024), BeforeValidator(_as_text)]
Text = Annotated[str, Field(min_length=1, max_length=200_000)]
AutoCount = Annotated[Literal["auto"] | Count, _expect('"auto" or a whole number from 1 to 1,000,000,000')]
Column = Annotated[
    Count | Name, Field(union_mode="smart"), _expect("a column's name, or its position from 1")
]
Role = Literal["system", "user", "assistant", "tool"]


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                hint = did_you_mean(str(key), cls.model_fields)
                raise _FieldError(str(key)[:100], f"is not a setting.{hint or ' See docs/settings.md.'}")
        return data


class _FieldError(ValueError):
    """A fault that a whole group finds, but that one field has to fix."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


class Columns(Group):
    """Which column plays which part. Positions count from 1, for a table with no header."""

    prompt: Column | None = None
    """The user's turn."""
    completion: Column | None = None
    """The answer to learn."""
    input: Column | None = None
    """Context, added to the prompt after a blank line."""
    system: Column | None = None
    """The system turn."""
    history: Column | None = None
    """Earlier turns, as `[user, assistant]` pairs."""
    reasoning: Column | None = None
    """The reasoning that leads to the answer."""
    messages: Column | None = None
    """A whole conversation."""
    tools: Column | None = None
    """The tools that a conversation may call."""
    text: Column | None = None
    """Plain text, or a transcript."""
    chosen: Column | None = None
    """The better answer of a preference pair."""
    rejected: Column | None = None
    """The worse answer of a preference pair."""
    input_ids: Column | None = None
    """Token ids."""
    labels: Column | None = None
    """The ids again, with -100 where nothing is trained."""
    attention_mask: Column | None = None
    """0 for padding."""


class Filter(Group):
    """Rules that drop rows from the training data. The report counts each."""

    min_chars: Count | None = None
    """Drop rows with fewer characters, over all their turns."""
    max_chars: Count | None = None
    """Drop rows with more characters, over all their turns."""
    drop_duplicates: bool = False
    """Keep only the first of rows that are equal but for case and spacing."""
    max_repetition: Fraction | None = None
    """Drop rows in whose answer more than this share of word triples repeat an earlier one."""
    score_column: Column | None = None
    """A column of numbers, for `min_score`."""
    min_score: Number | None = None
    """Drop rows whose score is lower."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.score_column is None) != (self.min_score is None):
            raise _FieldError("score_column", "and min_score go together. Set both.")
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise _FieldError("min_chars", "is above max_chars, so no row could pass.")
        return self


class Curriculum(Group):
    """Train on easy examples first."""

    difficulty_column: Column | None = None
    """A column of numbers, low for easy. Without it, shorter is easier."""
    stages: Annotated[int, Field(ge=2, le=1000)] = 3
    """How many bands of difficulty the run goes through."""


class Dataset(Group):
    """One dataset of a mix. Give one of `path`, `id` and `name`."""

    path: Name | None = None
    """As `dataset_path`."""
    id: Name | None = None
    """As `dataset_id`."""
    name: Name | None = None
    """As `dataset_name`."""
    config: Name | None = None
    """As `dataset_config`."""
    split: Name | None = None
    """As `dataset_split`."""
    columns: Columns | None = None
    """Replaces `columns` for this dataset."""
    weight: Positive | None = None
    """Its share of each epoch's examples, against the other weights. Set it on all or on none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for value in (self.path, self.id, self.name)) != 1:
            raise ValueError("should have exactly one of path, id and name")
        return self


class DataSpec(Group):
    """The part of the spec that says what is learnt from. `loraworks data` needs no more."""

    dataset_path: Name | None = None
    """A file, archive or folder. Through the API it must lie inside the server's data roots."""
    dataset_id: Name | None = None
    """The id of an upload to `POST /api/v1/datasets`."""
    dataset_name: Name | None = None
    """A hub dataset as `owner/name`, or `wikitext`."""
    dataset_config: Name | None = None
    """The hub dataset's configuration."""
    dataset_split: Name | None = None
    """The split of a hub or `save_to_disk` dataset; `train` if unset."""
    datasets: Annotated[list[Dataset], Field(min_length=1, max_length=100)] | None = None
    """Several datasets, mixed by weight."""
    eval_dataset_path: Name | None = None
    """Held-out data of its own, in place of a split."""
    eval_dataset_id: Name | None = None
    """The same, from an upload."""
    eval_fraction: Annotated[Literal["auto"] | Fraction, _expect('"auto" or a number from 0 to below 1')] = (
        "auto"
    )
    """The share held out; 0 turns the split off. `auto` is a tenth, and at most 200 examples."""
    columns: Columns | None = None
    """Overrides the shape that is detected."""
    roles: Annotated[dict[Name, Role], Field(max_length=100)] = {}
    """Maps the data's role names to `system`, `user`, `assistant` or `tool`."""
    encoding: Name | None = None
    """The encoding of text files that are not UTF-8 and have no byte-order mark."""
    user_marker: Name | None = None
    """With `assistant_marker`, reads text as a transcript. What starts a user's turn."""
    assistant_marker: Name | None = None
    """What starts an assistant's turn in a transcript."""
    skip_invalid_rows: bool = False
    """Drop and count bad rows, which are otherwise an error."""
    system_prompt: Text | None = None
    """A system turn for every conversation that has none."""
    chat_template: Text | None = None
    """Jinja text that replaces the model's chat template."""
    train_on: Literal["assistant", "last_assistant", "all"] = "assistant"
    """Which turns of a conversation are trained."""
    max_seq_length: AutoCount = "auto"
    """The longest sequence, in tokens. `auto` is the model's context, and at most 8,192."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a longer conversation."""
    block_size: AutoCount = "auto"
    """Plain text is cut into blocks of this many tokens. `auto` is 1,024, or `max_seq_length` if less."""
    filter: Filter | None = None
    """A quality filter."""
    curriculum: Curriculum | None = None
    """An order from easy to hard."""
    shuffle: bool = True
    """Shuffle the examples anew in each epoch."""
    seed: Whole = 42
    """Seeds the split, the order, the adapter's first weights and its dropout."""

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate settings, raising `SpecError` with every fault named."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise spec_error(error.errors()) from None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError("should be an encoding such as cp1251 or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        sources = [n for n in ("dataset_path", "dataset_id", "dataset_name", "datasets") if getattr(self, n)]
        if not sources:
            raise _FieldError("dataset_path", "is missing. Set it, or dataset_id, dataset_name or datasets.")
        held_out = [n for n in ("eval_dataset_path", "eval_dataset_id") if getattr(self, n)]
        held_out += ["eval_fraction"] if self.eval_fraction not in ("auto", 0) else []
        for names in (sources, held_out):
            if len(names) > 1:
                raise _FieldError(names[0], f"and {names[1]} cannot go together. Keep one.")
        for name in ("dataset_config", "dataset_split") if self.datasets else ():
            if getattr(self, name):
                raise _FieldError(name, "does not apply to a mix. Set it on the entry in datasets.")
        if len({entry.weight is None for entry in self.datasets or ()}) > 1:
            raise _FieldError("datasets", "needs a weight on every entry, or on none.")
        if (self.user_marker is None) != (self.assistant_marker is None):
            raise _FieldError("user_marker", "and assistant_marker go together. Set both.")
        if self.user_marker and len({self.user_marker.strip(), str(self.assistant_marker).strip(), ""}) < 3:
            raise _FieldError("user_marker", "and assistant_marker must differ, and not be blank.")
        for name in ("max_seq_length", "block_size"):
            if getattr(self, name) != "auto" and getattr(self, name) < 4:
                raise _FieldError(name, "should be at least 4 tokens.")
        return self

    def training_datasets(self) -> list[Dataset]:
        """The training data as a mix, however it was given."""
        return self.datasets or [
            Dataset(
                path=self.dataset_path,
                id=self.dataset_id,
                name=self.dataset_name,
                config=self.dataset_config,
                split=self.dataset_split,
            )
        ]

    def eval_dataset(self) -> Dataset | None:
        if self.eval_dataset_path or self.eval_dataset_id:
            return Dataset(path=self.eval_dataset_path, id=self.eval_dataset_id)
        return None

    def all_datasets(self) -> Iterator[Dataset]:
        yield from self.training_datasets()
        if held_out := self.eval_dataset():
            yield held_out


class Spec(DataSpec):
    """A fine-tuning job. Only `base_model` and the data are required."""

    name: Name | None = None
    """A label for people."""
    priority: Annotated[int, Field(ge=-1000, le=1000), BeforeValidator(_not_bool)] = 0
    """In a service's queue, higher goes first. It never stops a job that is running."""
    base_model: Name
    """A causal language model: a hub id or a folder."""

    method: Literal["lora", "full"] = "lora"
    """`full` is not supported yet, and is refused."""
    quantization: Literal["none", "8bit", "4bit"] = "none"
    """`8bit` and `4bit` are not supported yet, and are refused."""
    rank: Annotated[int, Field(ge=1, le=4096), BeforeValidator(_not_bool)] = 16
    """The adapter's rank."""
    alpha: Positive = 32
    """The adapter's output is scaled by `alpha / rank`."""
    dropout: Fraction = 0
    """Dropout on the adapter's input. The base model's own dropout is always off."""
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[list[Name], Field(min_length=1, max_length=10_000)],
        _expect('"all-linear" or a list of module names'),
    ] = "all-linear"
    """Module names, such as `[q_proj, v_proj]`. `all-linear` is every linear layer but the output head."""

    batch_size: AutoCount = "auto"
    """Times `gradient_accumulation_steps`, the examples in a step. `auto` follows the data's size."""
    gradient_accumulation_steps: Count = 1
    """Multiplies `batch_size`. Neither affects memory: `micro_batch_tokens` does."""
    num_epochs: Positive = 3
    """Passes over the data."""
    max_steps: Count | None = None
    """The run's length in steps. It replaces `num_epochs`."""
    learning_rate: Positive = 2e-4
    """The peak learning rate."""
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises from 0."""
    weight_decay: NonNegative = 0
    """AdamW's decay. Norms and biases get none."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    epsilon: Positive = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: NonNegative = 1
    """Gradients are clipped to this norm; 0 turns clipping off."""

    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """`auto` takes the first of CUDA, MPS and the CPU that is there."""
    num_devices: Annotated[int, Field(ge=1, le=1024), BeforeValidator(_not_bool)] = 1
    """How many devices share each step's examples. On a CPU, that many processes share it."""
    parallelism: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several devices, `ddp` copies the base to each and `fsdp` shards it. `auto` copies if it fits."""
    mixed_precision: Literal["auto", "bf16", "fp16", "no"] = "auto"
    """The base's type; the adapter stays fp32. `auto` is bf16 where the hardware has it."""
    use_tf32: bool = True
    """Let fp32 matmuls use TF32 on CUDA devices that have it."""
    use_gradient_checkpointing: Annotated[Literal["auto"] | bool, _expect('"auto", true or false')] = "auto"
    """Recompute activations in the backward pass. `auto` does so in as few layers as make the job fit."""
    use_8bit_optimizer: bool = False
    """Keep AdamW's state in 8 bits, with bitsandbytes."""
    memory_limit: Size | None = None
    """A cap on the trainer: bytes, or a size such as `3GiB`. Without it, what is free on the device."""
    micro_batch_tokens: AutoCount = "auto"
    """Tokens that go through the model at once. A number pins it, unless that runs out of memory."""
    fast_path: bool = True
    """`false` trains with plain transformers and PEFT."""
    compile: Annotated[Literal["auto"] | bool, _expect('"auto", true or false')] = "auto"
    """Fuse the fast path's kernels with `torch.compile`. `auto` does if the job is long enough."""

    eval_steps: AutoCount = "auto"
    """Steps between evaluations. `auto` is up to five in a run."""
    save_steps: Count = 500
    """Steps between checkpoints."""
    save_seconds: Positive = 300
    """A checkpoint is also written when this long has passed since the last."""
    save_total_limit: Count = 2
    """How many recent checkpoints are kept, besides the one with the best held-out loss."""
    load_best_model_at_end: bool = False
    """Export the checkpoint with the best held-out loss, not the last."""
    sample_prompts: Annotated[list[Text], Field(max_length=16)] = []
    """Prompts that the model answers before and after training, in the report."""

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

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        for name, supported in (("method", "lora"), ("quantization", "none")):
            if getattr(self, name) != supported:
                raise _FieldError(name, f"cannot be {getattr(self, name)} yet. Use {supported}.")
        if self.compile is True and not self.fast_path:
            raise _FieldError("compile", "applies to the fast path, but fast_path is false. Leave one out.")
        if self.load_best_model_at_end and self.eval_fraction == 0 and not self.eval_dataset():
            raise _FieldError("load_best_model_at_end", "needs held-out data, but eval_fraction is 0.")
        return self

    def conflicts_with(self, earlier: Mapping[str, Any]) -> list[str]:
        """The settings that stop this spec from going on with a checkpoint that `earlier` wrote."""
        # A curriculum is laid out over the whole run, so the run's length is part of its order.
        free = _FREE_ON_RESUME if self.curriculum else _FREE_ON_RESUME | {"max_steps", "num_epochs"}
        before = Spec.parse(earlier)
        return [n for n in Spec.model_fields if n not in free and getattr(self, n) != getattr(before, n)]


# These change how or where a run is carried out, never what it learns. Data may move: a
# checkpoint knows it by its content.
_FREE_ON_RESUME = frozenset(
    {
        *("name", "dataset_path", "dataset_id", "eval_dataset_path", "eval_dataset_id", "sample_prompts"),
        *("device", "mixed_precision", "use_tf32", "use_gradient_checkpointing", "memory_limit"),
        *("micro_batch_tokens", "fast_path", "compile", "eval_steps", "save_steps", "save_seconds"),
        *("save_total_limit", "load_best_model_at_end", "priority", "num_devices", "parallelism"),
    }
)


def device_size(size: object) -> int:
    try:
        return TypeAdapter(Size).validate_python(size)
    except ValidationError as error:
        raise spec_error([fault | {"loc": ("device_memory",)} for fault in error.errors()]) from None


def spec_error(faults: list[Any]) -> SpecError:
    """Pydantic's list of faults, as sentences that start with the setting's name."""
    params, sentences = [], []
    for fault in faults[:20]:
        cause = fault.get("ctx", {}).get("error")
        path = [*fault["loc"], cause.field] if isinstance(cause, _FieldError) else fault["loc"]
        param = ".".join(map(str, path))
        if isinstance(cause, _FieldError):
            problem = str(cause)
        elif fault["type"] == "missing":
            problem = "is required."
        else:
            wanted = str(cause) if isinstance(cause, ValueError) else fault["msg"]
            if fault["type"] in ("model_type", "model_attributes_type"):
                wanted = "should be a mapping of settings"
            problem = f"{wanted.removeprefix('Input ')}, but it is {_shown(fault.get('input'))}."
        params.append(param)
        sentences.append(f"{param or 'The spec'} {problem}")
    return SpecError(" ".join(sentences).encode(errors="replace").decode(), params[0] or None)


def _shown(value: object) -> str:
    return repr(value)[:80] if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
