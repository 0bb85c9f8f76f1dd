"""The evaluation that has a grader score each model's answers to a file of prompts."""

from collections.abc import Sequence
from itertools import islice

from loraworks.data.readers.rows import RowError
from loraworks.data.readers.sources import Uploads
from loraworks.data.records.items import column_text
from loraworks.data.records.record import Record
from loraworks.data.rendering.responses import Response
from loraworks.data.tokens.pictures import merged
from loraworks.data.tokens.tokenizing import Prompt, RecordTokenizer, resolve_lengths
from loraworks.errors import DataError, encodable
from loraworks.evaluation import files
from loraworks.evaluation.answers import Answer, input_of, shown
from loraworks.evaluation.intervals import Measurement, mean, proportion
from loraworks.grading.parts import GraderContext
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Grade, Sample
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.text_model import TextModel, process_rank
from loraworks.spec import Evaluation, Spec
from loraworks.spec.graders import MultiGrader, ScoreModelGrader


class GradedEvaluation:
    """It reads its file and loads its grader at once, so that errors show before training."""

    def __init__(self, spec: Spec, evaluation: Evaluation, vocabulary: Vocabulary, uploads: Uploads) -> None:
        files.refuse_encoder(spec, evaluation, vocabulary.architecture)
        self._evaluation, (param, self._grader) = evaluation, spec.grader_of(evaluation)
        self._tokenizer = RecordTokenizer(files.settings_for(spec, evaluation), vocabulary)
        reader, longest = files.reader_for(spec, evaluation, uploads), resolve_lengths(spec, vocabulary)[0]
        records = list(islice(reader, evaluation.max_examples))
        (reader.raise_faults if len(records) == evaluation.max_examples else reader.finish)()
        for record in records:
            files.check_record(spec, evaluation, record)
        self._rows = [
            (record, prompt) for record in records if len((prompt := self._prompt(record)).ids) < longest
        ]
        self.pictures = merged(prompt.pictures for _, prompt in self._rows)
        if not self._rows:
            raise DataError(
                f"All prompts of {reader.source.name} fill max_seq_length, so there is nothing to evaluate.",
                "evaluations",
            )
        left_out = len(records) - len(self._rows)
        note = f"The evaluation {evaluation.title} leaves out {left_out} prompt(s) that fill max_seq_length."
        self.notes = [note] if left_out else []
        self.runner = GraderRunner(self._grader, param, GraderContext(spec.device, uploads))
        self.runner.close()  # until training has ended

    def _prompt(self, record: Record) -> Prompt:
        try:
            return self._tokenizer.prompt(
                record.messages or [], True, record.tools, record.chat_template_kwargs
            )
        except RowError as error:
            raise DataError(encodable(f"{record.place}: {error}"), "evaluations") from None

    def run(self, text_model: TextModel) -> list[Measurement]:
        markup, title = self._tokenizer.response_format(chat=True), self._evaluation.title
        generations = text_model.generate(
            [prompt for _, prompt in self._rows], self._evaluation.max_new_tokens
        )
        responses = [
            markup.parse(prompt.ids, generation, record.tools)
            for (record, prompt), generation in zip(self._rows, generations, strict=True)
        ]
        grades = self._grades(responses, text_model)
        answers = list(map(self._answer, (record for record, _ in self._rows), responses, grades))
        scores = {}
        if self._grader.pass_threshold is not None:
            scores["pass_rate"] = proportion([bool(answer.correct) for answer in answers])
        for key in self._grader.graders if isinstance(self._grader, MultiGrader) else ():
            scores[f"reward/{key}"] = mean([grade.parts.get(key, 0) for grade in grades])
        reward = Measurement(title, "reward", len(grades), mean([each.reward for each in grades]), answers)
        return [reward, *(Measurement(title, name, len(grades), score) for name, score in scores.items())]

    def _grades(self, responses: Sequence[Response], text_model: TextModel) -> list[Grade]:
        """Of several ranks, only the first reports, so only it grades. It may not call what they meet in."""
        if rank := process_rank():
            return [Grade(0.0)] * len(responses)
        samples = (Sample(each.answer, each.tool_calls, each.reasoning) for each in responses)
        answers = list(zip((record.item or {} for record, _ in self._rows), samples, strict=True))
        return self.runner.grade(answers, text_model.on_batch if rank is None else lambda: None)

    def _answer(self, record: Record, response: Response, grade: Grade) -> Answer:
        grader = self._grader
        best = grader.range[1] if isinstance(grader, ScoreModelGrader) else 1
        passed = grade.passes(best if grader.pass_threshold is None else grader.pass_threshold)
        columns = {each.path: column_text(each, record.item or {}) for each in grader.columns()}
        lines = (f"{name}: {text}" if len(columns) > 1 else text for name, text in columns.items())
        expected = "\n".join(lines) or None
        return Answer(record.place, input_of(record), expected, shown(response), passed, grade)
