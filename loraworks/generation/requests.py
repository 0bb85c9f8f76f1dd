"""What the generator is asked for, and what it gives back. It knows token ids, and no text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from loraworks.data.tokens.pictures import NO_PICTURES, Pictures

LanguageModel: TypeAlias = PeftModel | PreTrainedModel


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The settings are those of OpenAI's API, but the default is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None


class TokenConstraint(Protocol):
    """Limits the tokens of one answer. It ends the answer by allowing only stop tokens."""

    def mask(self, logits: Tensor) -> None:
        """Set the logits of the tokens that may not come next to minus infinity, in place."""

    def accept(self, token: int) -> None:
        """Take note of the token that was chosen."""


@dataclass(frozen=True, eq=False)
class TokenRequest:
    """Asks for one answer. For several answers to one prompt, make a request for each."""

    model: LanguageModel
    prompt: Sequence[int]
    max_new_tokens: int
    stop_ids: Collection[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    constraint: TokenConstraint | None = None
    top_logprobs: int | None = None  # with 0, only the chosen token's log-probability is reported
    reports_entropy: bool = False  # of each token that is sampled, with no `top_p` or constraint
    pictures: Pictures = field(
        default_factory=lambda: NO_PICTURES
    )  # that the negative ids of `prompt` stand for


@dataclass(frozen=True)
class TokenEvent:
    """An answer's next token. Log-probabilities are the model's own, before any setting or constraint."""

    request: TokenRequest
    token: int
    finish_reason: Literal["stop", "length"] | None  # with "stop", `token` is the stop token
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    entropy: float | None = None  # in nats, of the distribution that the token was drawn from


@dataclass(frozen=True)
class FailureEvent:
    """A request has ended with an error. The others go on."""

    request: TokenRequest
    error: Exception
