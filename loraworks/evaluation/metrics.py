"""The evaluations that run on a user's own file."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from itertools import islice
from typing import Any

import numpy as np

from loraworks.data.readers.sources import Uploads
from loraworks.data.records.calls import ToolCall, same_calls, same_names
from loraworks.data.records.labels import HeadOutputs, LabelReader
from loraworks.data.records.record import Record
from loraworks.data.rendering.responses import Response
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.pictures import merged
from loraworks.data.tokens.sequences import TokenSequence
from loraworks.data.tokens.tokenizing import Prompt, RecordTokenizer
from loraworks.errors import DataError, SpecError, did_you_mean
from loraworks.evaluation import files
from loraworks.evaluation.answer_pattern import extract_answers
from loraworks.evaluation.answers import Answer, input_of, shown
from loraworks.evaluation.classes import ClassReport, class_report
from loraworks.evaluation.intervals import Measurement, perplexity, proportion, ratio
from loraworks.formats.evaluation import Score
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.text_model import TextModel
from loraworks.spec import Evaluation, Spec

_ROWS_PER_GROUP = 32  # whose choices are tokenised and held in memory together
_LISTED_LABELS = 5


class FileEvaluation:
    """An evaluation on a user's file. It reads the file at once, so that errors show before training."""

    def __init__(
        self,
        spec: Spec,
        evaluation: Evaluation,
        vocabulary: Vocabulary,
        heads: list[HeadOutputs],
        uploads: Uploads,
    ) -> None:
        self._evaluation, head = evaluation, spec.head_of(evaluation)
        self._head = next((each for each in heads if head and each.head.name == head.name), None)
        if head and not self._head:
            raise SpecError(
                f"The evaluation {evaluation.title} needs the head {head.name}, which was not trained.",
                "heads",
            )
        if not head:
            files.refuse_encoder(spec, evaluation, vocabulary.architecture)
        self._rows = self._read(spec, vocabulary, uploads)
        self.pictures = merged(row.pictures for row in self._rows)
        if evaluation.answer_pattern:  # try it now, so that a slow one fails before training
            files.expected_answers(evaluation, [row.record for row in self._rows])
        if evaluation.kind == "tool_call" and not any(
            r.record.tools or _calls_of(r.record) for r in self._rows
        ):
            raise DataError(
                f"No row of the evaluation {evaluation.title} has tools or ends in a tool call. Use the kind "
                "exact_match.",
                "evaluations",
            )
        by_labels = evaluation.kind == "classification" and not head
        self._labels = sorted({files.answer_of(row.record) for row in self._rows}) if by_labels else []
        if by_labels and not 2 <= len(self._labels) <= files.MAX_CHOICES:
            raise DataError(
                f"The evaluation {evaluation.title} has {len(self._labels):,} different answers, where "
                f"classification needs 2 to {files.MAX_CHOICES:,}. Use the kind exact_match.",
                "evaluations",
            )

    def _read(self, spec: Spec, vocabulary: Vocabulary, uploads: Uploads) -> list[TokenSequence]:
        evaluation, head = self._evaluation, self._head
        self._tokenizer = RecordTokenizer(files.settings_for(spec, evaluation), vocabulary)
        reader = files.reader_for(spec, evaluation, uploads)
        read = list(islice(self._tokenizer.sequences(reader), evaluation.max_examples))
        (reader.raise_faults if len(read) == evaluation.max_examples else reader.finish)()
        for row in read:
            files.check_record(spec, evaluation, row.record)
        if head:
            labels = [row.extras.get("targets", {}).get(head.head.name) for row in read]
            rows = [row for row, label in zip(read, labels, strict=True) if label is not None]
        else:
            rows = [row for row in read if evaluation.kind == "perplexity" or not row.truncated]
        why = f'have no "{head.head.column}"' if head else "are longer than max_seq_length"
        if not rows:
            raise DataError(
                f"All rows of {reader.source.name} {why}, so there is nothing to evaluate.", "evaluations"
            )
        left_out = len(read) - len(rows) + reader.stats.dropped.total()
        self.notes = [f"The evaluation {evaluation.title} leaves out {left_out} row(s) that {why}."] * bool(
            left_out
        )
        if head:
            self.notes += _notes_on_unseen_labels(evaluation, head, rows)
        return rows

    def run(self, text_model: TextModel) -> list[Measurement]:
        if self._evaluation.kind == "tool_call":
            return self._tool_calls(text_model)
        kinds: dict[str, Callable[[TextModel], Measurement]] = {
            "perplexity": self._perplexity,
            "exact_match": self._exact_match,
            "multiple_choice": self._likeliest,
            "classification": self._by_head if self._head else self._likeliest,
        }
        return [kinds[self._evaluation.kind](text_model)]

    def _accuracy(self, answers: list[Answer], classes: ClassReport | None = None) -> Measurement:
        score = proportion([bool(answer.correct) for answer in answers])
        return Measurement(self._evaluation.title, "accuracy", len(answers), score, answers, classes)

    def _perplexity(self, text_model: TextModel) -> Measurement:
        losses, answers = text_model.losses([row.example() for row in self._rows]), []
        for row, loss in zip(self._rows, losses, strict=True):
            record, own = row.record, perplexity(loss / max(1, row.trained))
            if record.messages and record.messages[-1]["role"] == "assistant":
                answers.append(Answer(record.place, input_of(record), _expected(record), own, None))
            else:  # a long text has a sequence for each of its blocks
                text = text_model.vocabulary.tokenizer.decode(
                    [i for i in row.ids if i >= 0], skip_special_tokens=True
                )
                answers.append(Answer(record.place, text, None, own, None))
        score = Score(*map(perplexity, astuple(ratio(losses, [row.trained for row in self._rows]))))
        return Measurement(self._evaluation.title, "perplexity", len(answers), score, answers)

    def _exact_match(self, text_model: TextModel) -> Measurement:
        records = [row.record for row in self._rows]
        responses = list(self._generate(text_model, records))
        extracted = extract_answers(self._evaluation, [response.answer for response in responses])
        expected = files.expected_answers(self._evaluation, records)
        return self._accuracy(
            [
                Answer(
                    record.place,
                    input_of(record),
                    _expected(record),
                    shown(response),
                    (part or "") == wanted and response.tool_calls == _calls_of(record),
                )
                for record, response, part, wanted in zip(
                    records, responses, extracted, expected, strict=True
                )
            ]
        )

    def _tool_calls(self, text_model: TextModel) -> list[Measurement]:
        """Score whole calls, and then only the functions' names. Any text beside the calls is ignored."""
        records, answers, named = [row.record for row in self._rows], [], []
        for record, response in zip(records, self._generate(text_model, records), strict=True):
            correct = same_calls(response.tool_calls, _calls_of(record))
            answers.append(
                Answer(record.place, input_of(record), _expected(record), shown(response), correct)
            )
            named.append(same_names(response.tool_calls, _calls_of(record)))
        by_name = Measurement(self._evaluation.title, "name_accuracy", len(named), proportion(named))
        return [self._accuracy(answers), by_name]

    def _generate(self, text_model: TextModel, records: list[Record]) -> Iterator[Response]:
        """Yield the model's response to each record. Its `answer` is the text that is compared."""
        # A row's own reasoning may change the text before it, so each prompt is taken from a plain answer.
        answered = (self._answered(record, "a")[0] for record in records)
        prompts = [Prompt(sequence.ids[: sequence.spans[-1][0]], sequence.pictures) for sequence in answered]
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))  # for less padding
        generations = text_model.generate([prompts[i] for i in order], self._evaluation.max_new_tokens)
        markup = self._tokenizer.response_format(chat=True)
        for record, prompt, place in zip(records, prompts, np.argsort(order), strict=True):
            generation = generations[place]
            response = markup.parse(
                prompt.ids, generation, record.tools or ([] if _calls_of(record) else None)
            )
            if files.reads_reasoning(self._evaluation):
                response = replace(
                    response, answer=markup.without_special_tokens(markup.decode(generation.ids))
                )
            yield response

    def _answered(self, record: Record, answer: str) -> list[TokenSequence]:
        """Tokenise a record with another last answer."""
        messages = [*(record.messages or [])[:-1], {"role": "assistant", "content": answer}]
        return self._tokenizer.encode(replace(record, messages=messages))

    def _likeliest(self, text_model: TextModel) -> Measurement:
        answers = []
        for first in range(0, len(self._rows), _ROWS_PER_GROUP):
            records = [row.record for row in self._rows[first : first + _ROWS_PER_GROUP]]
            questions = [self._choices(record) for record in records]
            losses = iter(
                text_model.losses([choice for _, choices, _ in questions for choice in choices if choice])
            )
            for record, (texts, choices, right) in zip(records, questions, strict=True):
                best = int(np.argmin([next(losses) if choice else math.inf for choice in choices]))
                answers.append(
                    Answer(record.place, input_of(record), texts[right], texts[best], best == right)
                )
        pairs = (({answer.expected}, {answer.given}) for answer in answers)
        return self._accuracy(answers, class_report(pairs) if self._labels else None)

    def _choices(self, record: Record) -> tuple[list[str], list[Example | None], int]:
        """Return the choices, the row with each (None where that is too long), and the right one's index."""
        if self._labels:
            texts, right = self._labels, self._labels.index(files.answer_of(record))
        else:
            texts, right = files.choices_of(self._evaluation, record)
        encoded = (self._answered(record, text) for text in texts)
        examples = [found[0].example() if found and not found[0].truncated else None for found in encoded]
        return texts, examples, right

    def _by_head(self, text_model: TextModel) -> Measurement:
        """Score a classification head.

        The base model has no head, so it is scored as if it always gave the commonest training label.
        """
        assert self._head
        head, examples = self._head.head, [row.example() for row in self._rows]
        multi_label, by_token = head.kind == "multi_label", head.level == "token"
        guess: Any = [self._head.commonest] if multi_label else self._head.commonest
        predictions: list[Any] = text_model.predict(examples) if text_model.heads else []
        answers, pairs = [], []
        numerators, denominators = [], []  # of micro F1, which is accuracy when there is one label
        for index, row in enumerate(self._rows):
            wanted = row.extras["targets"][head.name]
            given = predictions[index][head.name] if predictions else guess
            if by_token:
                by_position = dict(zip(row.extras["words"], given, strict=True)) if predictions else {}
                wanted, given = (
                    [label for _, label in wanted],
                    [by_position.get(at, guess) for at, _ in wanted],
                )
            labels = zip(wanted, given, strict=True) if by_token else [(wanted, given)]
            sets = [({*w}, {*g}) if multi_label else ({w}, {g}) for w, g in labels]
            numerators.append(sum(2 * len(w & g) for w, g in sets))
            denominators.append(sum(len(w) + len(g) for w, g in sets))
            read = input_of(row.record, with_answer=True)
            answers.append(Answer(row.record.place, read, wanted, given, all(w == g for w, g in sets)))
            pairs += sets
        if not (multi_label or by_token):
            return self._accuracy(answers, class_report(pairs))
        measure, score = "f1" if multi_label else "accuracy", ratio(numerators, denominators, maximum=1)
        return Measurement(self._evaluation.title, measure, len(answers), score, answers, class_report(pairs))


def _calls_of(record: Record) -> tuple[ToolCall, ...]:
    calls = (record.messages or [])[-1].get("tool_calls", ())
    return tuple(ToolCall(call["function"]["name"], call["function"]["arguments"]) for call in calls)


def _expected(record: Record) -> Any:
    return shown(Response(answer=files.answer_of(record), tool_calls=_calls_of(record)))


def _notes_on_unseen_labels(
    evaluation: Evaluation, head: HeadOutputs, rows: list[TokenSequence]
) -> list[str]:
    counts, reader = Counter[str](), LabelReader(head.head)
    for row in rows:
        reader.count((row.record.targets or {})[head.head.name], counts)
    if not (unseen := [label for label, _ in counts.most_common() if label not in head.index]):
        return []
    listed = ", ".join(f'"{label[:60]}" ({counts[label]:,})' for label in unseen[:_LISTED_LABELS])
    more = f" and {len(unseen) - _LISTED_LABELS:,} more" if len(unseen) > _LISTED_LABELS else ""
    return [
        f"The evaluation {evaluation.title} has labels that the head {head.head.name} never saw in training, "
        f"which count as wrong: {listed}{more}.{did_you_mean(unseen[0], head.labels)}"
    ]
