"""A grading model that a job loads for itself, and that answers a `score_model` grader's questions."""

from collections.abc import Sequence
from pathlib import Path

import torch

from loraworks.chat.generation import Completion
from loraworks.chat.model_cache import ModelCache, published_model
from loraworks.chat.requests import GenerationRequest, ModelSource, OutputRules, TextEvent
from loraworks.devices.selection import PRECISIONS, choose_device, choose_precision, usable_threads
from loraworks.errors import InputError, ModelError
from loraworks.generation.generator import Generator
from loraworks.grading.judges import Question, Reply
from loraworks.grading.messages import JudgeSetup
from loraworks.grading.samples import Grade
from loraworks.ipc.messages import Message
from loraworks.models.description import ExportDescription
from loraworks.spec import Spec
from loraworks.system.torchrun import RankInfo


class LoadedJudge:
    def __init__(self, setup: JudgeSetup) -> None:
        torch.set_num_threads(usable_threads())
        spec = Spec.parse({"base_model": setup.model, "dataset_path": "unused", "device": setup.device})
        device = choose_device(spec, RankInfo())
        if run := ExportDescription.find(Path(setup.model)):
            self._source = ModelSource(
                run.base_model, str(run.folder), "base" if setup.base_only else "tuned"
            )
            self._loaded = ModelCache(device).get(self._source)
        else:
            self._source = ModelSource(setup.model, "", "stock")
            self._loaded = published_model(setup.model, device, PRECISIONS[choose_precision(spec, device)])
        if self._loaded.vocabulary.architecture == "encoder":
            raise ModelError(
                f"{setup.grader.model} is an encoder, which generates no text. Name a chat model."
            )
        self._generator = Generator(device)

    def answer(self, questions: Sequence[Question]) -> list[Reply | Grade]:
        """Answer the questions in one batch. One that the model cannot read gets a failed grade."""
        events: list[list[Message]] = [[] for _ in questions]
        started = list(map(self._start, questions, events))
        by_request = {each.requests[0]: each for each in started if isinstance(each, Completion)}
        for event in self._generator.run(by_request):
            if by_request[event.request].take(event):
                self._generator.cancel(event.request)
        return [
            _reply(each, parts) if isinstance(each, Completion) else each
            for each, parts in zip(started, events, strict=True)
        ]

    def _start(self, question: Question, events: list[Message]) -> Completion | Grade:
        request = GenerationRequest(
            source=self._source,
            messages=question.messages,
            max_tokens=question.max_tokens,
            temperature=question.temperature,
            top_p=question.top_p,
            frequency_penalty=0,
            presence_penalty=0,
            seed=question.seed,
            stop=[],
            rules=OutputRules(response_schema=question.schema),
        )
        try:
            return Completion(self._loaded, request, events.append)
        except InputError as error:
            return Grade.failed(f"could not ask its model: {error.message.rstrip('.')}")


def _reply(completion: Completion, events: list[Message]) -> Reply:
    text, counts = "".join(each.text for each in events if isinstance(each, TextEvent)), completion.result()
    return Reply(text, counts.prompt_tokens + counts.completion_tokens)
