"""One answer as it grows, and the choice of its next token."""

import random
from typing import Literal

import torch
from torch import Tensor

from loraworks.errors import ModelError
from loraworks.generation.requests import TokenEvent, TokenRequest

_MIN_TEMPERATURE = 1e-4  # below this, logits overflow and the result is greedy anyway
_LIKELY_TOKENS = 256  # these usually hold `top_p` of the probability, which saves sorting the vocabulary


class Answer:
    """Everything about a request but its key-value cache, which can be dropped and computed again."""

    def __init__(self, request: TokenRequest, number: int) -> None:
        self.request, self.number = request, number  # numbered in the order of arrival
        self.tokens = list(request.prompt)  # and then the generated ones
        self.runs_alone = False  # set once a batch that it was in has failed
        seed = request.sampling.seed
        # Each token takes one number from here, so that no other request can change what a seed gives.
        self._random = random.Random(None if seed is None else seed % 2**64)

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    def extend(self, logits: Tensor, likeliest: int) -> TokenEvent:
        """Choose the next token from `logits`, [vocabulary], whose argmax is `likeliest`."""
        request = self.request
        scores, entropy = self._scores(logits), None
        if request.sampling.temperature > _MIN_TEMPERATURE:
            token, entropy = self._sample(scores)
        else:
            token = likeliest if scores is logits else int(scores.argmax())
        if request.constraint:
            request.constraint.accept(token)
        self.tokens.append(token)
        reason: Literal["stop", "length"] | None = None
        if token in request.stop_ids:
            reason = "stop"
        elif len(self.tokens) - len(request.prompt) >= request.max_new_tokens:
            reason = "length"
        if request.top_logprobs is None:
            return TokenEvent(request, token, reason, entropy=entropy)
        logprobs = logits.log_softmax(-1)
        values, ids = logprobs.topk(min(request.top_logprobs, len(logprobs)))
        top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        return TokenEvent(request, token, reason, float(logprobs[token]), top, entropy)

    def _scores(self, logits: Tensor) -> Tensor:
        """Apply the penalties and the constraint to a copy, if there are any."""
        sampling, scores = self.request.sampling, logits
        if sampling.frequency_penalty or sampling.presence_penalty:
            generated = torch.tensor(self.generated, dtype=torch.long, device=logits.device)
            counts = torch.bincount(generated, minlength=len(logits))
            scores = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if constraint := self.request.constraint:
            constraint.mask(scores := scores.clone())
        return scores

    def _sample(self, scores: Tensor) -> tuple[int, float | None]:
        """Return a token, and the entropy if the request asks for it."""
        sampling = self.request.sampling
        scaled = scores if sampling.temperature == 1 else scores / sampling.temperature
        probabilities, ids = scaled.softmax(-1), None
        if sampling.top_p < 1:
            probabilities, ids = _nucleus(probabilities, sampling.top_p)
        cumulative = probabilities.cumsum(-1)
        if not (total := float(cumulative[-1])) > 0:
            raise ModelError("The model's output is not a number. Its training has probably diverged.")
        # The point is above zero, so the first token that reaches it has some probability.
        place = int(torch.searchsorted(cumulative, total * (1 - self._random.random())))
        if ids is not None:
            return int(ids[place]), None
        return place, _entropy(scaled, probabilities, place) if self.request.reports_entropy else None


def _entropy(scores: Tensor, probabilities: Tensor, token: int) -> float:
    """One token's probability gives the softmax's normaliser, which saves a logarithm of all the others."""
    return max(0.0, float(scores[token] - probabilities[token].log() - probabilities.dot(scores)))


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Return the probabilities and the ids of the fewest tokens that hold `top_p` together."""
    values, ids = probabilities.topk(min(_LIKELY_TOKENS, len(probabilities)))
    if values.sum() < top_p:
        values, ids = probabilities.sort(descending=True)
    kept = int((values.cumsum(-1) < top_p).sum()) + 1
    return values[:kept], ids[:kept]
