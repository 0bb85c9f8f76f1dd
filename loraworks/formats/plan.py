"""How a job runs on its devices: `plan.json`, and the result of `loraworks plan`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from pydantic import Field

from loraworks.formats.stored import Document

FORMAT = 1

Parallelism = Literal["none", "ddp", "fsdp"]


@dataclass(frozen=True)
class MemorySavings:
    """The ways in which a micro-batch trades time for memory. None of them changes what is learnt."""

    checkpointed_layers: int = 0
    offload_activations: bool = False  # the checkpointed layers' inputs wait in the host's memory
    tiled_mlp: bool = False

    def beyond_checkpointing(self) -> str:
        """Describe offloading and tiling as a clause for a plan's reason. It is empty if neither is used."""
        offload = ["their inputs are offloaded to the host's memory"] * self.offload_activations
        return " and ".join(offload + ["the MLPs run in tiles"] * self.tiled_mlp)


@dataclass(frozen=True)
class Probe:
    """The measurements of one trial micro-batch, run forward and backward."""

    tokens: int
    checkpointed_layers: int
    peak_memory_bytes: int
    seconds: float
    # Tokens per second. Padding does not count, and a shared prefix counts once for each example.
    rate: float


@dataclass(frozen=True)
class Plan:
    """The micro-batch size and the memory savings that the tuner chose."""

    micro_batch_tokens: int
    checkpointed_layers: int
    peak_memory_bytes: int
    expected_seconds: float  # of all the steps
    reason: str
    compiled: bool = False
    probes: list[Probe] = field(default_factory=list)
    offload_activations: bool = False
    tiled_mlp: bool = False
    kv_cache_bytes: int | None = None  # the most that sampling may take, if the run samples answers

    @property
    def savings(self) -> MemorySavings:
        return MemorySavings(self.checkpointed_layers, self.offload_activations, self.tiled_mlp)

    def with_savings(self, savings: MemorySavings) -> "Plan":
        return replace(self, **asdict(savings))


@dataclass(frozen=True)
class FastPathReport:
    """Which parts and kernels of the fast path are used, as found by comparing it with the plain path."""

    used: bool  # if false, the job runs plain transformers and PEFT
    reason: str
    loss_difference: float | None = None
    gradient_difference: float | None = None
    attention: str | None = None  # the kernel's name, or several if layers differ
    kernels: dict[str, str] = field(default_factory=dict)  # each fused operation's implementation
    fallbacks: list[str] = field(default_factory=list)  # what did not get its best kernel, with the cause
    # Both are empty for a model that is not a language model, and in reports from before there were parts.
    parts: list[str] = field(default_factory=list)  # those that are used
    unused_parts: dict[str, str] = field(default_factory=dict)  # the others, each with the reason

    @property
    def compiled(self) -> bool:
        return self.attention == "cpp" or any(name != "torch" for name in self.kernels.values())

    def what_ran(self) -> str:
        """Describe the parts and the kernels in a few sentences, for the log."""
        kernels = ({"attention": self.attention} if self.attention else {}) | self.kernels
        lists = {
            "Parts": [part.replace("_", " ") for part in self.parts],
            "Kernels": [f"{operation} on {name}" for operation, name in kernels.items()],
        }
        used = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
        unused = [f"No {part.replace('_', ' ')}: {reason}" for part, reason in self.unused_parts.items()]
        return " ".join(used + unused)


@dataclass(frozen=True)
class Suggestion:
    """A setting that would lower the peak of memory, and its drawback."""

    setting: str
    value: bool | int | str
    saves_bytes: int
    cost: str


@dataclass(frozen=True)
class AutoSetting:
    """The value that a setting which was left at `auto` was given, and why."""

    setting: str
    value: bool | int | float
    reason: str


class PlanReport(Document):
    """Whether and how a job fits, as measured or as estimated."""

    fits: bool
    reason: str
    peak_memory_bytes: int
    device: str
    num_devices: int
    parallelism: Parallelism
    mixed_precision: str
    memory_budget_bytes: int
    examples_per_step: int
    total_steps: int | None
    trainable_parameters: int
    total_parameters: int
    auto_settings: list[AutoSetting] = Field(default_factory=list)

    # These are missing if the job was measured not to fit.
    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool | None = None
    checkpointed_layers: int | None = None
    offload_activations: bool | None = None
    tiled_mlp: bool | None = None
    kv_cache_bytes: int | None = None  # only a run that samples answers has one
    expected_seconds: float | None = None

    # These are known only once the model has been loaded and has run.
    compiled: bool | None = None
    probes: list[Probe] | None = None
    parameters_per_rank: list[int] | None = None
    fast_path: FastPathReport | None = None

    # `loraworks plan` adds these. A training run leaves them out.
    estimated: bool | None = None
    memory_by_part: dict[str, int] | None = None
    suggestions: list[Suggestion] | None = None
    notes: list[str] | None = None
