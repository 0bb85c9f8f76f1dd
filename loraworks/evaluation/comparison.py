"""Comparing the trained model with its base, on the spec's evaluations and sample prompts."""

import logging
import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from loraworks.data.readers.rows import RowError
from loraworks.data.readers.sources import Uploads
from loraworks.data.records.labels import HeadOutputs
from loraworks.data.records.tool_context import ToolContext
from loraworks.data.rendering.responses import Response
from loraworks.data.tokens.pictures import Picture
from loraworks.data.tokens.tokenizing import Prompt, RecordTokenizer
from loraworks.errors import SpecError
from loraworks.evaluation.answers import write_rows
from loraworks.evaluation.graded import GradedEvaluation
from loraworks.evaluation.harness import HarnessEvaluation
from loraworks.evaluation.intervals import Measurement
from loraworks.evaluation.metrics import FileEvaluation
from loraworks.formats import outputs
from loraworks.formats.evaluation import FORMAT, EvaluationResult, classes_file, rows_file
from loraworks.formats.report import Sample
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Poll
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.text_model import TextModel
from loraworks.ipc.progress import ProgressReporter
from loraworks.spec import Spec

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 64
_LONG_SAMPLE_TOKENS = 512
_MAX_PROMPT_TOKENS = 2048
_REPORTED_CLASSES = 200  # a result is stored in the database, so the others are only in a file


@dataclass(frozen=True)
class ComparisonResult:
    samples: list[Sample]
    evaluations: list[EvaluationResult]


class Comparison:
    """Runs the spec's evaluations and sample prompts on the base model and on the trained model.

    It is made before training and reads its files then, so that a bad one cannot fail a finished run.
    """

    def __init__(
        self,
        spec: Spec,
        vocabulary: Vocabulary,
        heads: list[HeadOutputs],
        chat: bool,
        uploads: Uploads,
        tool_context: ToolContext | None,
    ) -> None:
        self._spec, self._chat, self._tokenizer = spec, chat, RecordTokenizer(spec, vocabulary)
        self._tools = tool_context.tools if tool_context else None
        self._prompts = _tokenize_prompts(spec, vocabulary, self._tokenizer, chat, tool_context)
        self._evaluations = [
            HarnessEvaluation(spec, evaluation, vocabulary.architecture)
            if evaluation.kind == "harness"
            else GradedEvaluation(spec, evaluation, vocabulary, uploads)
            if evaluation.kind == "grader"
            else FileEvaluation(spec, evaluation, vocabulary, heads, uploads)
            for evaluation in spec.evaluations
        ]
        self.notes = [note for evaluation in self._evaluations for note in evaluation.notes]

    def pictures(self) -> list[Picture]:
        on_files = (each for each in self._evaluations if not isinstance(each, HarnessEvaluation))
        return [picture for evaluation in on_files for picture in evaluation.pictures.values()]

    def _runners(self) -> list[GraderRunner]:
        return [each.runner for each in self._evaluations if isinstance(each, GradedEvaluation)]

    def try_judges(self, poll: Poll) -> None:
        """Try the evaluations' grading models and unload them, so that a faulty one fails the run now."""
        for runner in self._runners():
            with runner:
                runner.try_judges(poll)

    def notes_on_failures(self) -> list[str]:
        """After `run`, say how often each evaluation's grader has failed."""
        return [f"In an evaluation, {note}" for runner in self._runners() for note in runner.notes()]

    def run(self, text_model: TextModel, progress: ProgressReporter, output: Path | None) -> ComparisonResult:
        """Measure both models, and write each row's answers under `output`."""
        if not (self._prompts or self._evaluations):
            return ComparisonResult([], [])
        progress.update(phase="evaluating")
        text_model.on_batch = progress.update
        with ExitStack() as graders:
            for runner in self._runners():
                graders.enter_context(runner)
            answers_after, measured_after = self._run_on(text_model)
            with text_model.base() as base:
                answers_before, measured_before = self._run_on(base)

        results = []
        for evaluation, *measured in zip(
            self._spec.evaluations, measured_before, measured_after, strict=True
        ):
            for before, after in zip(*measured, strict=True):
                results.append(_result(evaluation.kind, before, after))
                if output and after.answers:
                    _write_details(output, before, after)
        for each in results:
            values = each.base.value, each.result.value
            log.info("%s: %s is %.4g for the base, and %.4g now.", each.name, each.measure, *values)
        samples = zip(self._spec.sample_prompts, answers_before, answers_after, strict=True)
        return ComparisonResult([_sample(*sample) for sample in samples], results)

    def _run_on(self, model: TextModel) -> tuple[list[Response], list[list[Measurement]]]:
        """Return the model's answer to each sample prompt, and its measurements in each evaluation."""
        max_new_tokens = _LONG_SAMPLE_TOKENS if self._tools else _SAMPLE_TOKENS  # half a call does not parse
        answers = self._answers(model, max_new_tokens) if self._prompts else []
        return answers, [evaluation.run(model) for evaluation in self._evaluations]

    def _answers(self, model: TextModel, max_new_tokens: int) -> list[Response]:
        """Answer the sample prompts. If reasoning uses up a short limit, start again with a longer one."""
        parse = partial(self._tokenizer.response_format(self._chat).parse, tools=self._tools)
        generations = model.generate(self._prompts, max_new_tokens)
        responses = list(map(parse, (prompt.ids for prompt in self._prompts), generations))
        cut = any(r.reasoning and not g.stopped for r, g in zip(responses, generations, strict=True))
        if cut and max_new_tokens < _LONG_SAMPLE_TOKENS:
            return self._answers(model, _LONG_SAMPLE_TOKENS)
        return responses


def _result(kind: str, before: Measurement, after: Measurement) -> EvaluationResult:
    result = EvaluationResult(after.name, kind, after.measure, after.examples, before.score, after.score)
    if not (report := after.classes):
        return result
    classes = report.classes[:_REPORTED_CLASSES]
    return replace(result, macro_f1=report.macro_f1, classes=classes, confusions=report.confusions)


def _write_details(output: Path, before: Measurement, after: Measurement) -> None:
    (output / outputs.EVALUATIONS).mkdir(parents=True, exist_ok=True)
    with outputs.published(output / rows_file(after.name)) as path:
        write_rows(path, before.answers, after.answers)
    if after.classes:
        outputs.write_json(
            output / classes_file(after.name), {"format_version": FORMAT, **asdict(after.classes)}
        )


def _sample(prompt: str, before: Response, after: Response) -> Sample:
    reasonings = (each.reasoning.strip() or None for each in (before, after))
    return Sample(prompt, before.as_text(), after.as_text(), *reasonings)


def _tokenize_prompts(
    spec: Spec, vocabulary: Vocabulary, tokenizer: RecordTokenizer, chat: bool, context: ToolContext | None
) -> list[Prompt]:
    limit = min(_MAX_PROMPT_TOKENS, (vocabulary.context or _MAX_PROMPT_TOKENS) - 1)
    prompts = []
    for number, text in enumerate(spec.sample_prompts, 1):
        question = {"role": "user", "content": text}
        try:
            prompts.append(tokenizer.prompt([question], chat))
            with_tools = context and tokenizer.prompt(
                [*context.opening_turns(), question], chat, context.tools
            )
        except RowError as error:
            raise SpecError(f"sample_prompts, prompt {number}: {error}", "sample_prompts") from None
        if not 0 < len(prompts[-1].ids) <= limit:
            raise SpecError(
                f"sample_prompts: prompt {number} should have 1 to {limit} tokens. Change it.",
                "sample_prompts",
            )
        if with_tools and len(with_tools.ids) < (vocabulary.context or math.inf):
            prompts[-1] = with_tools
    return prompts
