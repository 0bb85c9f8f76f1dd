"""Rows with a true-or-false label, and the files that only look like them."""

import hashlib
import json

import pytest

from loraworks import DataError, Spec, SpecError
from loraworks.data.prepare import prepare
from loraworks.data.records.checks import check_data
from loraworks.data.report import data_report
from loraworks.hub.vocabulary import load_vocabulary
from loraworks.tasks.text.settings import notes_on_labels
from tests.support import tiny

TWO_ANSWERS = {"messages": tiny.chat("tea", "yes")["messages"] + tiny.chat("bun", "no")["messages"]}


def labelled(*labels, column="label"):
    return [TWO_ANSWERS | ({} if label is ... else {column: label}) for label in labels]


@pytest.fixture(scope="module")
def vocabulary(llama):
    return load_vocabulary(llama)


@pytest.fixture
def spec_of(write, llama):
    def make(rows, **settings):
        return Spec.parse({"base_model": llama, "dataset_path": write(*rows), "eval_fraction": 0} | settings)

    return make


def first_sample(data):
    sample = data_report(data)["samples"][0]
    return [each["text"] for each in sample["segments"] if each["trained"]], sample.get("labels")


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (labelled(True, False), {}),
        (labelled("TRUE", "False", column="kto_tag"), {}),
        (labelled(1, 0), {"objective": "kto"}),
        (labelled("thumbs_up", "thumbs_down", column="vote"), {"columns": {"label": "vote"}}),
        (labelled({"ok": True}, {"ok": False}, column="meta"), {"columns": {"label": "meta.ok"}}),
        (labelled(True, ..., False), {"objective": "kto", "skip_invalid_rows": True}),
    ],
)
def test_the_label_is_read_and_is_about_the_last_answer(spec_of, vocabulary, rows, settings):
    data = prepare(spec_of(rows, **settings), vocabulary, {})
    assert (data.objective, [data.example(n).extras["label"] for n in data.train]) == ("kto", [True, False])
    assert first_sample(data) == (["no<|im_end|>"], {"label": "true"})
    assert any("trained with KTO" in note for note in data.notes) == (not settings)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (labelled(True, True, ...), {}),
        (labelled("true", "false", "unknown"), {}),
        (labelled(True, False), {"ignore_columns": ["label"]}),
        (labelled(True, False), {"columns": {"train_if": "label"}}),
        (labelled(True, False), {"heads": [{"name": "ok", "kind": "classification", "column": "label"}]}),
    ],
)
def test_other_uses_of_such_a_column_stay_supervised(spec_of, vocabulary, rows, settings):
    data = prepare(spec_of(rows, **settings), vocabulary, {})
    assert (data.objective, first_sample(data)[0]) == ("sft", ["yes<|im_end|>", "no<|im_end|>"])


def test_a_job_with_a_teacher_does_not_share_cached_tokens_with_kto(spec_of, vocabulary, llama):
    rows = labelled(True, False)
    prepare(spec_of(rows), vocabulary, {})
    with pytest.raises(DataError, match=r"columns\.train_if=label"):
        prepare(spec_of(rows, teacher_model=llama), vocabulary, {})


def test_without_a_model_the_rows_are_shown_as_the_job_reads_them(command, write):
    assert [row["label"] for row in command("data", write(*labelled(True, False)), "--jsonl").lines()] == [
        True,
        False,
    ]
    done = command("data", write(*labelled(True, True)), "--jsonl")
    assert (done.lines(), "not used: label" in done.err) == ([TWO_ANSWERS] * 2, True)
    assert command("data", write(*labelled(False, False))).status == 2


@pytest.mark.parametrize("column", ["prompt", "text"])
def test_a_label_with_no_other_answer_is_not_feedback(spec_of, vocabulary, column):
    rows = [{column: "tea", "label": True}, {column: "storm", "label": False}]
    assert prepare(spec_of(rows), vocabulary, {}).objective == "sft"


def test_a_released_run_that_ignored_the_labels_resumes_without_them(spec_of, vocabulary):
    spec = spec_of(labelled(True, False))
    digest = prepare(spec, vocabulary, {}).parts[0].digest
    released = hashlib.sha256(json.dumps([[digest], 2, 0]).encode()).hexdigest()[:32]
    assert prepare(spec, vocabulary, {}, resumed=released).objective == "sft"


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (labelled(False, False), {}, r"Every label in a\.jsonl is false"),
        (labelled(True, True), {"objective": "kto"}, r"Every label in a\.jsonl is true.*objective=sft"),
        (labelled(True, False, ...), {}, r"a\.jsonl line 3 has no true-or-false label"),
        (labelled(True, False, None), {"objective": "kto"}, 'line 3: it has no "label"'),
        (
            labelled(*["up", "down"] * 15, column="thumbs"),
            {"objective": "kto"},
            r'^a\.jsonl: no row of the first 21 has a "label".*"messages", "thumbs"\.$',
        ),
        ([{"question": "tea"}], {}, "prompts with no answers.*loraworks predict.*grader"),
        (labelled(True, "so-so"), {"objective": "kto"}, 'line 2: "label" is so-so, but should be true or'),
        (labelled(True, False), {"columns": {"label": "vote"}}, 'columns.label is "vote", but the columns'),
        (labelled(1, 0), {}, "set objective=kto and columns.label=label"),
        (labelled(True, False), {"objective": "sft"}, "columns.train_if=label"),
        (labelled(True, False), {"objective": "simpo"}, "set objective=kto"),
        ([{"text": "tea", "kto_tag": True}], {"objective": "kto"}, "no prompt and answer"),
        ([{"messages": TWO_ANSWERS["messages"][:1], "label": True}], {"objective": "kto"}, "answer"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], {"objective": "kto"}, "dpo or orpo or simpo"),
    ],
)
def test_bad_labels_are_refused_with_and_without_a_model(spec_of, vocabulary, rows, settings, message):
    for check in (lambda spec: prepare(spec, vocabulary, {}), lambda spec: check_data(spec, {}, 60)):
        with pytest.raises(DataError, match=message):
            check(spec_of(rows, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "dpo", "columns": {"label": "vote"}}, "columns.label is for kto"),
        ({"objective": "kto", "train_on": "all"}, "train_on cannot be all"),
        ({"objective": "kto", "beta": 1}, "kto_beta"),
        ({"objective": "kto", "dpo_beta": 1}, "dpo_beta applies to objective=dpo"),
        (
            {"evaluations": [{"kind": "perplexity", "path": "a", "columns": {"label": "b"}}]},
            "only for training",
        ),
    ],
)
def test_settings_that_kto_cannot_honour_are_refused(spec_of, settings, message):
    with pytest.raises(SpecError, match=message):
        spec_of([], **settings)


def test_unbalanced_labels_get_the_weight_that_balances_them(spec_of):
    counts = {"true": 90, "false": 10}
    assert notes_on_labels(spec_of([]), counts)[0].endswith("set undesirable_weight=9.")
    assert notes_on_labels(spec_of([], undesirable_weight=9), counts) == []
