"""Turning records into the values of their new columns."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from loraworks.data.readers.rows import Row, RowError
from loraworks.data.records.prediction_inputs import read_to_the_end
from loraworks.data.records.record import Record, Tools
from loraworks.data.rendering.responses import Generation, ResponseFormat
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.tokenizing import Prompt, RecordTokenizer
from loraworks.errors import encodable
from loraworks.inference.groups import in_groups
from loraworks.inference.text_model import TextModel
from loraworks.predictions import new_columns
from loraworks.predictions.input_file import InputFile, prompt_of
from loraworks.predictions.trained_run import TrainedRun
from loraworks.spec.prediction import PredictionOptions

Values = dict[str, Any]  # of one row's new columns

_PROMPT_TOKENS = 8192  # or the run's max_seq_length, if that is more


@dataclass
class _Pending:
    """A tokenised row. An invalid one has only its error, in `values`."""

    values: Values = field(default_factory=dict)
    example: Example | None = None  # for the heads
    prompt: Prompt = field(default_factory=lambda: Prompt([]))  # to generate from
    tools: Tools = None

    @property
    def tokens(self) -> int:
        return len(self.example.ids) if self.example else len(self.prompt.ids)


class Predictor:
    def __init__(self, model: TextModel, run: TrainedRun, options: PredictionOptions) -> None:
        self._model, self._options, self._chat = model, options, run.chat
        self._generates = run.generates(options)
        self._tokenizer = RecordTokenizer(model.spec, model.vocabulary)
        longest = max(_PROMPT_TOKENS, int(model.spec.max_seq_length))
        self._longest_prompt = min(longest, (model.vocabulary.context or longest + 1) - 1)

    @cached_property
    def _markup(self) -> ResponseFormat:
        return self._tokenizer.response_format(self._chat)

    def groups(self, file: InputFile, rows: Iterable[Row]) -> Iterator[list[Values]]:
        """Yield the values of every row, a group at a time. Starting after any group gives the same rest."""
        for group in in_groups((self._tokenize(file, row) for row in rows), lambda each: each.tokens):
            self._run_heads([each for each in group if each.example])
            self._generate([each for each in group if each.prompt.ids])
            yield [each.values for each in group]

    def _tokenize(self, file: InputFile, row: Row) -> _Pending:
        pending = _Pending()
        try:
            record = file.record(row)
            if self._model.heads:
                sequence = self._tokenizer.encode(read_to_the_end(record))[-1]
                pending.example, pending.values[new_columns.TRUNCATED] = (
                    sequence.example(),
                    sequence.truncated,
                )
            if self._generates:
                pending.prompt, pending.tools = self._prompt(record), record.tools
        except RowError as error:
            return _Pending({new_columns.ERROR: encodable(f"{row.place}: {error}")})
        return pending

    def _prompt(self, record: Record) -> Prompt:
        if not (turns := prompt_of(record)):
            raise RowError("it has no prompt to generate from.")
        prompt = self._tokenizer.prompt(turns, self._chat, record.tools, record.chat_template_kwargs)
        if not 0 < (tokens := len(prompt.ids)) <= self._longest_prompt:
            raise RowError(
                f"its prompt has {tokens:,} tokens, where 1 to {self._longest_prompt:,} fit. Shorten it."
            )
        return prompt

    def _run_heads(self, rows: Sequence[_Pending]) -> None:
        examples = [row.example for row in rows if row.example]
        predictions: list[Any] = self._model.predict(examples, self._options.top_labels or 1) if rows else []
        for row, by_head in zip(rows, predictions, strict=True):
            for head in self._model.heads:
                found, by_word = by_head[head.name], head.spec.level == "token"
                for column, key in new_columns.head_columns(head.spec, self._options).items():
                    row.values[column] = [word[key] for word in found] if by_word else found[key]

    def _generate(self, rows: Sequence[_Pending]) -> None:
        rows = sorted(rows, key=lambda row: len(row.prompt.ids))  # for less padding
        prompts = [row.prompt for row in rows]
        generations = self._model.generate(prompts, self._options.max_new_tokens) if rows else []
        for row, generation in zip(rows, generations, strict=True):
            row.values |= self._answer(row, generation)

    def _answer(self, row: _Pending, generation: Generation) -> Values:
        """Return the answer as training reads one: a text, or a list of one message if it calls tools."""
        response = self._markup.parse(row.prompt.ids, generation, row.tools)
        text = response.answer.strip() if self._chat else response.answer
        calls = [
            {
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in response.tool_calls
        ]
        turn = {"role": "assistant", "content": text, "tool_calls": calls}
        return {
            new_columns.COMPLETION: [turn] if calls else text,
            new_columns.REASONING: response.reasoning.strip() or None,
            new_columns.FINISH_REASON: "stop" if generation.stopped else "length",
        }
