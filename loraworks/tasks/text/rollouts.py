"""Sampling a group of answers to each prompt with the generator, and grading them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean, mean

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.rendering.responses import Generation, Response
from loraworks.data.sampling.order import seeded_hash
from loraworks.data.tokens.examples import Example
from loraworks.devices.meters import MemoryMeter
from loraworks.engine.sampling import CacheSizes, Sampler, Sampling
from loraworks.formats.graded_answers import KEPT_ANSWERS, GradedAnswer, GradedGroup, shortened
from loraworks.formats.stored import Metrics
from loraworks.generation import requests
from loraworks.generation.generator import Generator
from loraworks.generation.requests import FailureEvent, TokenRequest
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Grade, Sample
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.grpo import advantages, have_signal
from loraworks.tasks.text.prompts import (
    ANSWERS_AT_ONCE,
    CACHE_COPIES,
    answer_limit,
    cache_sizes,
    held_out_answers,
    with_answer,
)

_PROBED_TOKENS = 4
_LOGGED_PARTS = 64  # a Python grader may invent any number of names


@dataclass
class _Answer:
    tokens: list[int] = field(default_factory=list)  # with the stop token, which is trained like the others
    entropy: float = 0.0  # summed over the tokens
    truncated: bool = False
    grade: Grade = field(default_factory=lambda: Grade(0.0))


@dataclass(frozen=True)
class Group:
    """The answers to one prompt."""

    number: int  # the prompt's
    answers: list[_Answer]

    @property
    def rewards(self) -> list[float]:
        """An answer that could not be graded ranks last, even where its 0 is above the others' rewards."""
        lowest = min(answer.grade.reward for answer in self.answers)
        return [lowest if answer.grade.error else answer.grade.reward for answer in self.answers]


class _GroupSampling(Sampling):
    def __init__(
        self, model: TextModel, groups: list[tuple[int, list[TokenRequest]]], cache_bytes: int
    ) -> None:
        self._model, self._answers = model, dict[TokenRequest, _Answer]()
        self._generator = Generator(
            model.model.device,
            max(1, cache_bytes // CACHE_COPIES),
            retries=False,
            max_answers=ANSWERS_AT_ONCE,
        )
        for request in (request for _, group in groups for request in group):
            self._answers[request] = _Answer()
            self._generator.add(request)
        self._groups = [Group(number, [self._answers[each] for each in group]) for number, group in groups]

    @property
    def is_busy(self) -> bool:
        return self._generator.is_busy

    def advance(self) -> None:
        with self._model.plain.autocast():
            events = self._generator.step()
        for event in events:
            if isinstance(event, FailureEvent):
                raise event.error
            answer = self._answers[event.request]
            answer.tokens.append(event.token)
            answer.entropy += event.entropy or 0
            answer.truncated = event.finish_reason == "length"

    def groups(self) -> list[Group]:
        return self._groups


class GroupSampler(Sampler):
    """An answer's random numbers follow from the seed, the step, its prompt and its place in the group.

    Every evaluation uses the same ones, so that a change in the held-out reward comes from the model.
    """

    def __init__(self, spec: Spec, data: PreparedData, model: TextModel, grader: GraderRunner) -> None:
        assert data.template
        self._spec, self._data, self._model, self._grader = spec, data, model, grader
        self._markup, self.answers_per_prompt = data.template.response_format, spec.num_generations

    def cache_sizes(self, prompts: int) -> CacheSizes:
        longest = int(self._data.lengths.max())
        longest += answer_limit(self._spec, self._data, longest)
        return cache_sizes(
            self._spec, self._data.vocabulary.config, self._model.model.dtype, longest, prompts
        )

    def sampling(
        self, numbers: Sequence[int], step: int | None, cache_bytes: int
    ) -> AbstractContextManager[Sampling]:
        count = held_out_answers(self._spec, self._data) if step is None else self.answers_per_prompt
        groups = [(n, self._requests(self._data.example(n), step or 0, count)) for n in numbers]
        return self._running(groups, cache_bytes)

    def _requests(self, prompt: Example, step: int, count: int) -> list[TokenRequest]:
        spec, model, ids = self._spec, self._model, prompt.ids.tolist()
        seeds = seeded_hash(np.arange(count), spec.seed, step, prompt.number).tolist()
        limit = answer_limit(spec, self._data, len(ids))
        choices = (requests.Sampling(spec.temperature, seed=seed) for seed in seeds)
        return [
            TokenRequest(
                model.model,
                ids,
                limit,
                model.stop_ids,
                choice,
                reports_entropy=True,
                pictures=prompt.pictures,
            )
            for choice in choices
        ]

    @contextmanager
    def _running(self, groups: list[tuple[int, list[TokenRequest]]], cache_bytes: int) -> Iterator[Sampling]:
        self._model.use_as_stock()  # the fast path's attention has no key-value cache
        try:
            yield _GroupSampling(self._model, groups, cache_bytes)
        finally:
            self._model.path.activate()

    def probe(self, prompts: int, cache_bytes: int, meter: MemoryMeter) -> float:
        """Sample a few tokens of as many answers as run at once, with the cache of their others held too."""
        spec, longest = self._spec, self._data.longest(min(prompts, ANSWERS_AT_ONCE))
        answers = prompts * self.answers_per_prompt
        at_once = min(answers, ANSWERS_AT_ONCE, max(1, cache_bytes // self.cache_sizes(1).least))
        every = (request for each in longest for request in self._requests(each, 0, self.answers_per_prompt))
        brief = [replace(each, max_new_tokens=_PROBED_TOKENS, stop_ids=()) for each in islice(every, at_once)]
        tokens, limit = len(longest[0].ids), answer_limit(spec, self._data, len(longest[0].ids))
        held = torch.ones(cache_bytes * limit // (tokens + limit), dtype=torch.uint8, device=meter.device)
        with self._running([(0, brief)], cache_bytes) as sampling:
            times = [meter.clock()]
            while sampling.is_busy:
                sampling.advance()
                meter.sample()
                times.append(meter.clock())
        del held
        usual_token = float(np.median(np.diff(times)))
        return (times[-1] - times[0] + usual_token * max(0, limit - _PROBED_TOKENS)) * answers / at_once

    def _response(self, prompt: Example, answer: _Answer) -> Response:
        generation = Generation(
            answer.tokens if answer.truncated else answer.tokens[:-1], not answer.truncated
        )
        return self._markup.parse(prompt.ids.tolist(), generation, prompt.extras.get("tools"))

    def graded(self, groups: list[Group], poll: Callable[[], None]) -> list[Group]:
        answers, questions = [], []
        for group in groups:
            prompt = self._data.example(group.number)
            for answer in group.answers:
                response = self._response(prompt, answer)
                answers.append(answer)
                questions.append(
                    (prompt.extras["item"], Sample(response.answer, response.tool_calls, response.reasoning))
                )
        for answer, grade in zip(answers, self._grader.grade(questions, poll), strict=True):
            answer.grade = grade
        return groups

    def examples(self, groups: list[Group]) -> list[Example]:
        examples = []
        for group in groups:
            prompt = self._data.example(group.number)
            for answer, advantage in zip(group.answers, advantages(group.rewards), strict=True):
                examples.append(with_answer(prompt, answer.tokens)._replace(extras={"advantage": advantage}))
        return examples

    def metrics(self, groups: list[Group], held_out: bool) -> Metrics:
        answers = [answer for group in groups for answer in group.answers]
        parts: dict[str, list[float]] = {}
        for name, score in (part for answer in answers for part in answer.grade.parts.items()):
            parts.setdefault(name, []).append(score)
        tokens = sum(len(answer.tokens) for answer in answers)
        metrics = {
            "reward": mean(answer.grade.reward for answer in answers),
            **{f"reward/{name}": mean(parts[name]) for name in islice(parts, _LOGGED_PARTS)},
            "completion_length": tokens / len(answers),
            "entropy": sum(answer.entropy for answer in answers) / tokens,
            "truncated_share": fmean(answer.truncated for answer in answers),
            "ungraded_share": fmean(bool(answer.grade.error) for answer in answers),
        }
        if not held_out:
            metrics["no_signal_share"] = fmean(not have_signal(group.rewards) for group in groups)
        return metrics

    def to_read(self, groups: list[Group], step: int) -> GradedGroup:
        group = next((group for group in groups if have_signal(group.rewards)), groups[0])
        prompt, (dataset, row) = self._data.example(group.number), self._data.origin_of(group.number)
        ranked = sorted(zip(group.answers, advantages(group.rewards), strict=True), key=lambda pair: -pair[1])
        places = np.unique(np.linspace(0, len(ranked) - 1, KEPT_ANSWERS).round().astype(int))
        return GradedGroup(
            step=step,
            dataset=dataset,
            row=row,
            prompt=shortened(self._markup.decode(prompt.ids.tolist())),
            answers=[self._readable(prompt, *ranked[place]) for place in places],
        )

    def _readable(self, prompt: Example, answer: _Answer, advantage: float) -> GradedAnswer:
        response, grade = self._response(prompt, answer), answer.grade
        remark = grade.error or grade.reason
        return GradedAnswer(
            text=shortened(response.as_text()),
            reasoning=shortened(response.reasoning.strip()) or None,
            reward=grade.reward,
            parts=grade.parts,
            reason=remark and shortened(remark),
            advantage=advantage,
            tokens=len(answer.tokens),
            truncated=answer.truncated,
        )
