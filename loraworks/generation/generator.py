"""The generator: requests wait, join a batch, get a token at each step, and leave.

transformers has continuous batching of its own. It has no recurrent or chunked attention layers and no
encoder-decoders, and it packs a batch into one row, where PEFT can give only one adapter.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
from transformers import PreTrainedModel

from loraworks.devices.kernel_thread import keep_few_kernels
from loraworks.devices.selection import attention_settings
from loraworks.errors import first_line
from loraworks.generation.adapters import SharedAdapter
from loraworks.generation.attention import grouped_queries
from loraworks.generation.batches import Batch, ContinuousBatch
from loraworks.generation.requests import FailureEvent, LanguageModel, TokenEvent, TokenRequest
from loraworks.generation.scheduler import MAX_ANSWERS, Scheduler
from loraworks.system import host
from loraworks.system.out_of_memory import is_out_of_memory, unless_out_of_memory
from loraworks.system.sizes import GIB

log = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 8 * GIB
_CPU_PROMPT_TOKENS, _GPU_PROMPT_TOKENS = 1024, 8192

Event = TokenEvent | FailureEvent


def _default_cache_bytes(device: torch.device) -> int:
    """An eighth of all memory. It is not read from what is free, as a job's ranks must batch alike."""
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else host.total_memory()
    return min(total // 8, _MAX_CACHE_BYTES)


class Generator:
    """Generates for many requests at once. No model's weights may change while it is in use."""

    def __init__(
        self,
        device: torch.device,
        cache_bytes: int | None = None,
        *,
        retries: bool = True,
        max_answers: int = MAX_ANSWERS,
    ) -> None:
        """Without `retries`, a forward pass that fails is raised, and not tried again with fewer rows."""
        prompt_tokens = _CPU_PROMPT_TOKENS if device.type == "cpu" else _GPU_PROMPT_TOKENS
        self._scheduler = Scheduler(cache_bytes or _default_cache_bytes(device), prompt_tokens, max_answers)
        self._retries = retries
        keep_few_kernels()

    def share_base(self, model: LanguageModel, base: PreTrainedModel) -> None:
        """Let `model` share batches with the other adapters of `base`, if its kind of adapter allows that."""
        if model is not base and model not in self._scheduler.adapters:
            self._scheduler.adapters[model] = SharedAdapter.of(model, base)

    def add(self, request: TokenRequest) -> None:
        self._scheduler.add(request)

    def cancel(self, request: TokenRequest) -> None:
        """End a request with no further event. It may have ended already."""
        self._scheduler.cancel(request)

    @property
    def is_busy(self) -> bool:
        return self._scheduler.is_busy

    def run(
        self, requests: Iterable[TokenRequest], on_step: Callable[[], None] = lambda: None
    ) -> Iterator[TokenEvent]:
        """Yield all the tokens of these requests. `on_step` may report progress, or raise to stop."""
        for request in requests:
            self.add(request)
        while self.is_busy:
            on_step()
            for event in self.step():
                if isinstance(event, FailureEvent):
                    raise event.error
                yield event

    @torch.no_grad()
    @attention_settings()
    @grouped_queries()
    def step(self) -> list[Event]:
        """Run one forward pass of each batch."""
        return [event for batch in self._scheduler.next_batches() for event in self._advance(batch)]

    def _advance(self, batch: Batch) -> list[Event]:
        reading = batch if isinstance(batch, ContinuousBatch) and batch.reads_prompts else None
        try:
            if (logits := batch.forward(self._scheduler.prompt_tokens)) is None:
                return []
            logits = logits.float()
            likeliest = logits.argmax(-1).tolist()
        except Exception as error:
            if not self._retries:
                raise
            return self._recover(batch, error)
        if reading and not batch.traits.is_recurrent:  # a recurrent state cannot be cut back to a prefix
            unless_out_of_memory(lambda: self._keep_prompts(reading))
        events: list[Event] = []
        for index, row in enumerate(batch.rows):
            for answer in list(row.answers):
                event: Event
                try:
                    event = answer.extend(logits[index], likeliest[index])
                except Exception as error:
                    event = FailureEvent(answer.request, error)
                events.append(event)
                if isinstance(event, FailureEvent) or event.finish_reason:
                    self._scheduler.finish(answer)
        return events

    def _keep_prompts(self, batch: ContinuousBatch) -> None:
        for index, row in enumerate(batch.rows):
            for answer in row.answers[:1]:
                model, nbytes = answer.request.model, len(answer.tokens) * batch.traits.token_bytes
                self._scheduler.prefixes.add(model, answer.tokens, batch.cache_row(index), nbytes)

    def _recover(self, batch: Batch, error: Exception) -> list[Event]:
        """Drop a batch that has failed, and try its answers again. One fails only if it fails alone."""
        answers = batch.answers
        if is_out_of_memory(error):
            tries_again = self._scheduler.use_less_memory()
        elif tries_again := not all(answer.runs_alone for answer in answers):
            cause = f"{type(error).__name__}: {first_line(error)}"
            log.warning("A batch failed with %s. Each of its answers is tried again by itself.", cause)
            for answer in answers:
                answer.runs_alone = True
        if tries_again:
            self._scheduler.put_back(answers)
            return []
        for answer in answers:
            self._scheduler.finish(answer)
        return [FailureEvent(answer.request, error) for answer in answers]
