"""Every field of a row is used, named in the report, or asked about."""

import copy
import json
import random

import pytest

from loraworks import DataError
from loraworks.data.records.shapes.table import SHAPES
from tests.data.records.test_tools import VENDORS
from tests.data.samples import read, shape_examples, turns

LONG = "The pool was built in the old mill, and its deep end is closed while the roof is mended. " * 3
VALUES = [False, 7, 0.5, "word", LONG, [0, 1], {"inner": "x"}, turns("Why?", "So.")]
PAIR, CHAT = {"prompt": "Q", "completion": "A"}, {"messages": turns("Q", "A")}


def objects_in(value):
    """Yield every object in a row, at any depth."""
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def test_an_unknown_field_is_always_used_refused_or_named(write):
    rng, shapes, lost = random.Random(0), set(), []
    for row, settings in [*shape_examples(), *((row, {}) for row in VENDORS.values())]:
        shapes |= {shape.split()[0] for shape in read(write(row, row), **settings)[1].shapes}
        for depth in range(len(list(objects_in(row)))):
            for value in VALUES:
                name, changed = "".join(rng.choices("bcdfgjkvwxz", k=8)), copy.deepcopy(row)
                list(objects_in(changed))[depth][name] = value
                try:
                    records, stats = read(write(changed, changed), **settings)
                except DataError:
                    continue
                if name not in json.dumps(records) + " ".join(stats.notes):
                    lost.append(changed)
    assert lost[:3] == []
    assert shapes == {shape.name for shape in SHAPES} - {"unsupported"}


@pytest.mark.parametrize(
    ("row", "path"),
    [
        (PAIR | {"label": 0}, "label"),
        (CHAT | {"kto_tag": 0}, "kto_tag"),
        (CHAT | {"feedback": "thumbs_down"}, "feedback"),
        (CHAT | {"metadata": {"is_correct": False}}, "metadata.is_correct"),
        (PAIR | {"flagged": True}, "flagged"),
        (PAIR | {"weight": 0.3}, "weight"),
        (CHAT | {"videos": ["a.mp4"]}, "videos"),
        ({"text": "A boat.", "file_name": "a.png"}, "file_name"),
        (PAIR | {"path": "a.wav"}, "path"),
        (PAIR | {"frames": ["a.gif", "b.gif"]}, "frames"),
        (CHAT | {"feedback_type": "thumbs_down"}, "feedback_type"),
        (CHAT | {"feedback": {"rating": "down"}}, "feedback.rating"),
        (CHAT | {"feedback": {"value": False}}, "feedback.value"),
        (CHAT | {"metadata": {"check": {"passed": False}}}, "metadata.check.passed"),
        (CHAT | {"metadata": '{"passed": false}'}, "metadata.passed"),
        (CHAT | {"metadata": {"context": LONG}}, "metadata.context"),
        (PAIR | {"has_error": True}, "has_error"),
        (PAIR | {"clinical_note": LONG}, "clinical_note"),
        (PAIR | {"original_text": LONG}, "original_text"),
        (PAIR | {"prompt": "Fix this code.", "code": "def f(x): return x +* 1"}, "code"),
        (PAIR | {"option1": "left"}, "option1"),
        ({"input_ids": [4, 5], "prompt_length": 1}, "prompt_length"),
        (PAIR | {"document": LONG}, "document"),
        (PAIR | {"lore": LONG}, "lore"),
        (PAIR | {"corrected_answer": "B"}, "corrected_answer"),
        (PAIR | {"text": "Something else."}, "text"),
        (CHAT | {"replies": turns("Why?", "So.")}, "replies"),
        ({"input_ids": [4, 5], "keep_mask": [0, 1]}, "keep_mask"),
        ({"messages": [CHAT["messages"][0], CHAT["messages"][1] | {"good": False}]}, "messages.good"),
        ({"messages": [CHAT["messages"][0] | {"context": LONG}, CHAT["messages"][1]]}, "messages.context"),
        (
            {"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [{"name": "f", "kw": {"a": 1}}]}]},
            "messages.tool_calls.kw",
        ),
    ],
)
def test_a_field_that_may_change_the_meaning_stops_the_job_until_it_is_ignored(write, row, path):
    with pytest.raises(DataError, match=rf'(?s)line 1: "{path}".*ignore_columns=\[{path}\]'):
        read(write(row))
    records, stats = read(write(row), ignore_columns=[path])
    assert len(records) == 1
    assert not [note for note in stats.notes if "for ignore_columns" in note]


def test_one_bad_flag_late_in_a_file_is_found(rows):
    with pytest.raises(DataError, match='line 701: "correct" is false'):
        rows(*[PAIR | {"correct": True}] * 700, PAIR | {"correct": False})


@pytest.mark.parametrize(
    "others",
    [
        {"id": 7, "source": "forum", "created_at": "2026-01-02", "url": "https://example.org/a.png"},
        {"category": "open_qa", "language": "en", "score": 4.5, "num_tokens": 0, "in_math_train": False},
        {"original_question": LONG, "model_name": "m", "metadata": {"licence": "MIT"}},
        {"note": "Checked again on Monday morning.", "path": "chats/one.txt", "prompt_length": 1},
        {"correct": True, "images": [], "context": ""},
    ],
)
def test_harmless_fields_are_only_listed(write, others):
    records, stats = read(write(CHAT | others))
    assert records == [CHAT]
    assert stats.notes == [f"a.jsonl: these columns are not used: {', '.join(others)}."]


def test_a_bad_rating_is_found_among_ratings_that_are_no_flags(rows):
    with pytest.raises(DataError, match='line 2: "label" is "bad"'):
        rows(*(PAIR | {"label": label} for label in ("neutral", "bad", "good")))


@pytest.mark.parametrize(
    ("row", "others", "settings"),
    [
        ({"text": "A dull film."}, {"label": 0}, {"columns": {"text": "text"}}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"chosen_score": 1, "rejected_score": 0}, {}),
        ({"input_ids": [4, 5], "labels": [-100, 5]}, {"prompt_length": 1}, {}),
        ({"prompt": "Who?", "completion": '[{"name": "Mira"}]'}, {"tools": "[]"}, {}),
    ],
)
def test_a_field_that_only_describes_the_example_changes_nothing(rows, row, others, settings):
    assert rows(row | others, **settings) == rows(row, **settings)


def test_a_call_whose_arguments_are_empty_may_have_other_keys(rows):
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    (record,) = rows(
        {"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [call | {"trace": "x"}]}]}
    )
    assert record["messages"][1]["tool_calls"] == [call]


@pytest.mark.parametrize("reply", [[], ["a", "b"], [{"text": "a", "rank": 1}, {"text": "b", "rank": 2}]])
def test_a_list_that_a_tool_returns_is_kept_whole(rows, reply):
    question, answer = turns("Q", "A")
    (record,) = rows({"messages": [question, {"role": "tool", "content": reply}, answer]})
    assert json.loads(record["messages"][1]["content"]) == reply


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        (
            {"question": "Cat or dog?", "choices": ["Cat", "dog"], "answer": "B"},
            "\n\nA. Cat\nB. dog",
            "B. dog",
        ),
        ({"question": "1 or 2 cats?", "choices": ["1", "2"], "answer": 1}, "\n\nA. 1\nB. 2", "B. 2"),
        ({"question": "(A) Cat (B) dog", "choices": ["Cat", "dog"], "answer": "B"}, "", "B"),
        ({"question": "Cat or dog?", "choices": ["Cat", "dog"], "answer": "dog"}, "", "dog"),
        ({"question": "Q", "A": "x", "B": "y", "i": 7, "answer": "B"}, "\n\nA. x\nB. y", "B. y"),
        (
            {"question": "Q", **{letter: letter * 2 for letter in "ABCDEFG"}, "answer": "G"},
            "\n" + "".join(f"\n{letter}. {letter * 2}" for letter in "ABCDEFG"),
            "G. GG",
        ),
    ],
)
def test_a_prompt_shows_the_choices_as_its_answer_names_them(rows, row, prompt, answer):
    assert rows(row) == [{"messages": turns(row["question"] + prompt, answer)}]


def test_a_number_among_numbers_is_not_taken_for_an_index(rows):
    with pytest.raises(DataError, match="one choice's text and another's index"):
        rows({"question": "One and one?", "choices": [2, 3, 4, 5], "answer": 2})


def test_a_flag_setting_that_no_row_has_is_pointed_out(write):
    notes = read(write(*[PAIR] * 100), columns={"skip_if": "spam"})[1].notes
    assert notes == ['no row of a.jsonl has a value in "spam", so columns.skip_if left nothing out.']


def test_the_note_counts_the_fields_that_it_does_not_list(write):
    (note,) = read(write(CHAT | {f"c{n}": n + 2 for n in range(130)}))[1].notes
    assert note.endswith("c99, and 30 more.")


def test_a_misspelt_entry_of_ignore_columns_is_pointed_out(write):
    notes = read(write(CHAT | {"source": "x"}), ignore_columns=["sorce"])[1].notes
    assert 'no unused field "sorce"' in notes[-1]
    assert "source" in notes[-1]
