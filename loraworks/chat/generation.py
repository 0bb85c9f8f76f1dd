"""One chat request: what it asks of the generator, and the events that its tokens become."""

import json
from collections.abc import Callable

from loraworks.chat.answers import StreamedAnswer
from loraworks.chat.model_cache import LoadedModel
from loraworks.chat.requests import (
    FunctionCall,
    GenerationRequest,
    GenerationResult,
    Logprob,
    TextEvent,
    TokenLogprobs,
)
from loraworks.errors import InputError
from loraworks.generation.requests import Sampling, TokenEvent, TokenRequest
from loraworks.ipc.messages import Message

_DEFAULT_MAX_TOKENS = 1024
_MAX_LOGPROBS = 400_000  # in one completion, all of which the API may have to hold
_LOWEST_LOGPROB = -9999.0  # as OpenAI writes minus infinity


def _max_new_tokens(loaded: LoadedModel, prompt: int, request: GenerationRequest) -> int:
    if not 0 < prompt < loaded.context:
        raise InputError(
            f"messages has {prompt:,} tokens{', with the tools' if request.rules.tools else ''}, and this "
            f"model takes 1 to {loaded.context - 1:,} here. Leave earlier turns out, or shorten them.",
            "messages",
        )
    taken = prompt if loaded.vocabulary.architecture == "decoder" else 1
    return min(request.max_tokens or _DEFAULT_MAX_TOKENS, loaded.context - taken)


def _check_logprobs(count: int) -> None:
    if count > _MAX_LOGPROBS:
        raise InputError(
            f"The request could return {count:,} log-probabilities, and the limit is {_MAX_LOGPROBS:,}. "
            "Lower max_completion_tokens, n or top_logprobs.",
            "logprobs",
        )


def _sampling(request: GenerationRequest, index: int) -> Sampling:
    seed = None if request.seed is None else (request.seed + index) % 2**63
    return Sampling(
        request.temperature, request.top_p, request.frequency_penalty, request.presence_penalty, seed
    )


class Completion:
    """The `n` answers to a request. `emit` gets an empty event once it is accepted, and then each part."""

    def __init__(
        self, loaded: LoadedModel, request: GenerationRequest, emit: Callable[[Message], None]
    ) -> None:
        rules, markup = request.rules, loaded.response_format
        prompt, pictures = loaded.prompt(request.messages, request.chat_template_kwargs, rules.tools)
        limit = _max_new_tokens(loaded, len(prompt), request)
        constraint = loaded.constraints.compile(rules, markup.prefill(prompt))
        if request.top_logprobs is not None:
            _check_logprobs(request.n * limit * (1 + request.top_logprobs))
            loaded.constraints.bytes_of(prompt[-1])  # so that an unreadable tokenizer is refused now
        self.requests = [
            TokenRequest(
                loaded.model,
                prompt,
                limit,
                loaded.vocabulary.stop_ids,
                _sampling(request, index),
                constraint and constraint.copy(),
                request.top_logprobs,
                pictures=pictures,
            )
            for index in range(request.n)
        ]
        self._answers = [StreamedAnswer(markup, prompt, rules, request.stop) for _ in self.requests]
        self._bytes_of, self._emit = loaded.constraints.bytes_of, emit
        self._prompt_tokens, self._completion_tokens = len(prompt), 0
        emit(TextEvent())

    def take(self, event: TokenEvent) -> bool:
        """Emit what a token adds to its answer, and return whether that answer has ended."""
        index = self.requests.index(event.request)
        answer = self._answers[index]
        part, logprobs = answer.add(event.token, event.finish_reason), self._logprobs(event)
        self._completion_tokens += 1
        calls = [FunctionCall(c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in part.tool_calls]
        if part.answer or part.reasoning or calls or logprobs or answer.finish_reason:
            self._emit(
                TextEvent(
                    index=index,
                    text=part.answer,
                    reasoning=part.reasoning,
                    calls=tuple(calls),
                    logprobs=logprobs,
                    finish_reason=answer.finish_reason,
                )
            )
        return answer.finish_reason is not None

    def result(self) -> GenerationResult:
        return GenerationResult(prompt_tokens=self._prompt_tokens, completion_tokens=self._completion_tokens)

    def _logprobs(self, event: TokenEvent) -> TokenLogprobs | None:
        if event.logprob is None or event.finish_reason == "stop":
            return None
        likeliest = [self._described(*each) for each in event.top_logprobs]
        return TokenLogprobs(**vars(self._described(event.token, event.logprob)), top_logprobs=likeliest)

    def _described(self, token: int, logprob: float) -> Logprob:
        text = self._bytes_of(token)
        return Logprob(text.decode(errors="backslashreplace"), max(_LOWEST_LOGPROB, logprob), list(text))
