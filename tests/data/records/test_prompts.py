"""Reading rows as prompts whose other columns are kept for a grader."""

import datetime

import pyarrow as pa
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from loraworks import DataError, Spec
from loraworks.data.prepare import prepare
from loraworks.data.records.checks import check_data
from loraworks.data.records.reader import record_readers
from loraworks.hub.vocabulary import load_vocabulary
from tests.support import tiny

QUESTION = {"role": "user", "content": "When?"}
ANSWER = {"role": "assistant", "content": "At nine."}


def spec_for(path, **changes):
    grader = {"type": "string_check", "reference": "{{item.answer}}"}
    return Spec.parse(
        {"base_model": "m", "dataset_path": str(path), "grader": grader, "eval_fraction": 0} | changes
    )


@pytest.mark.parametrize(
    ("row", "content"),
    [
        ({"question": "When?"}, "When?"),
        ({"prompt": [QUESTION], "label": False}, "When?"),
        ({"messages": [QUESTION], "solution": "A long and well argued case for leaving at nine."}, "When?"),
        ({"messages": [QUESTION, ANSWER]}, "When?"),
        ({"prompt": [QUESTION], "reward_model": {"ground_truth": "9"}}, "When?"),
        ({"prompt": "When?", "chosen": "9", "rejected": "8", "a": 4, "b": 5}, "When?"),
        ({"instruction": "When?", "input": "It leaves at nine."}, "When?\n\nIt leaves at nine."),
        ({"question": "When?", "choices": ["8", "9"]}, "When?\n\nA. 8\nB. 9"),
    ],
    ids=str,
)
def test_the_model_reads_the_prompt_and_the_grader_the_whole_row(tmp_path, row, content):
    row = row | {"answer": "9"}
    (reader,) = record_readers(spec_for(tiny.write_jsonl(tmp_path / "rows.jsonl", [row])), {})
    (record,) = reader
    reader.finish()
    assert (record.messages, record.item) == ([{"role": "user", "content": content}], row)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "When?", "answers": 9}], r'line 1: the grader reads {{item.answer}}, but .* "answers"'),
        ([{"prompt": "When?", "answer": 9}, {"prompt": "Who?", "answer": None}], "line 2: .* no value there"),
        ([{"riddle": "When?", "answer": 9}], r"known to hold a prompt\. Set columns\.prompt"),
        ([{"messages": [ANSWER], "answer": 9}], "no question to answer"),
        ([{"prompt": "What is this?", "image": "a.png", "answer": 9}], '"a.png" is missing'),
    ],
)
def test_a_row_that_cannot_be_answered_or_graded_is_refused_without_a_model(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        check_data(spec_for(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), {}, seconds=60)


def test_a_prompt_has_the_tokens_of_inference_and_is_never_cut(llama, tmp_path):
    columns = {
        "prompt": ["When?", "tea " * 50, "Who?"],
        "answer": ["9", "8", None],
        "day": [datetime.date(2030, 1, 2)] * 3,
    }
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "rows.parquet")
    spec, vocabulary = spec_for(path, max_seq_length=40, skip_invalid_rows=True), load_vocabulary(llama)
    data = prepare(spec, vocabulary, {})
    expected = AutoTokenizer.from_pretrained(llama).apply_chat_template(
        [QUESTION], add_generation_prompt=True
    )
    assert data.example(0).ids.tolist() == expected["input_ids"]
    assert data.example(0).extras["item"] == {"prompt": "When?", "answer": "9", "day": "2030-01-02"}
    assert data.parts[0].tokens.summary["dropped"] == {
        "invalid": 1,
        "no room for an answer within max_seq_length": 1,
    }
    # The tokens that were cached for one grader do not stand in for another's rows.
    by_day = spec_for(
        path,
        max_seq_length=40,
        skip_invalid_rows=True,
        grader={"type": "number", "reference": "{{item.day}}"},
    )
    assert len(prepare(by_day, vocabulary, {}).train) == 2
