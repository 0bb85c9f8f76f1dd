import csv
import json
import random

import pytest
import yaml

import loraworks
from loraworks import Spec, SpecError
from loraworks.data.records.inferred_head import with_inferred_head
from loraworks.errors import DataError
from loraworks.ipc.checks import DataCheckRequest
from loraworks.ipc.progress import Stopped
from loraworks.process.checker import _check
from loraworks.tasks.registry import task_builder
from tests.support import tiny
from tests.support.training import train_with

_rng = random.Random(0)
CELLS = {
    "text": [tiny.sentence(_rng, 4, 9) for _ in range(40)],
    "label": ["glad", "calm"] * 20,
    "sorted": ["glad"] * 40,
    "number": [0, 1, 2, 1] * 10,
    "code": [1, 0] * 20,
    "unique": [f"intent_{n}" for n in range(40)],
    "joined": ["glad", "calm", "glad,calm", "sad, calm"] * 10,
    "place": ["Paris, France", "Rome, Italy", "Paris", "Oslo"] * 10,
    "id": list(range(40)),
    "score": [n / 8 for n in range(40)],
    "list": ['["a", "b"]', '["a"]'] * 20,
}


def table(folder, columns, header=True):
    """Write a CSV file. Each column is `name=kind`, where the kind is a key of `CELLS`."""
    names, kinds = zip(*(column.split("=") for column in columns.split(",")), strict=True)
    with (path := folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names] * header + list(zip(*map(CELLS.get, kinds), strict=True)))
    return str(path)


def inferred(path, **settings):
    spec = Spec.parse({"base_model": "m", "dataset_path": path} | settings)
    spec = with_inferred_head(spec, spec.training_datasets()[0], {})
    (head,) = spec.heads
    return head.name, head.column, spec.columns and spec.columns.text


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ("text=text,category=label", {}, ("category", "category", None)),
        ("text=text,category=sorted", {}, ("category", "category", None)),
        ("text=text,category=unique", {}, ("category", "category", None)),
        ("text=text,category=place", {}, ("category", "category", None)),
        ("body=text,label=code,label_text=label", {}, ("label_text", "label_text", "body")),
        ("sentence=text,label=number,idx=id", {}, ("label", "label", "sentence")),
        ("premise=text,hypothesis=text,label=number", {}, ("label", "label", None)),
        ("text=text,label=number,genre=label", {}, ("label", "label", None)),
        ("Review=text,Star Rating=number,split=label", {}, ("star_rating", "Star Rating", "Review")),
        ("text=text,label=number,topic=label", {"ignore_columns": ["label"]}, ("topic", "topic", None)),
        (
            "topic=label,b=text,class=label",
            {"columns": {"text": "{topic}: {b}"}},
            ("class", "class", "{topic}: {b}"),
        ),
    ],
)
def test_the_column_of_labels_is_found_by_its_name_or_its_repeats(tmp_path, columns, settings, expected):
    assert inferred(table(tmp_path, columns), **settings) == expected


def test_a_table_with_no_header_gets_a_head_by_position(tmp_path):
    assert inferred(table(tmp_path, "a=label,b=text", header=False), columns={"text": 2}) == ("label", 1, 2)


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ("text=text,intent=label,topic=number", r'more than one column looks like labels: "intent", "topic"'),
        ("text=text,a=label,b=number", r"heads=\[\{name: a, kind: classification, column: a\}\]"),
        ("question=text,answer=text", r'No column of rows.csv looks like labels: the columns are "question"'),
        ("source=text,target=text", "No column of rows.csv looks like labels"),
        ("text=text,label=score", "kind: regression"),
        ("text=text,labels=list", "kind: multi_label"),
        ("text=text,labels=joined", "kind: multi_label"),
        ("text=text,feelings=joined", "kind: multi_label"),
        ("title=text,body=text,label=label", r"not clear which text.*columns\.text=NAME"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_setting_that_decides(tmp_path, columns, problem):
    with pytest.raises(SpecError, match=problem):
        inferred(table(tmp_path, columns))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inferred")
    return {
        "base_model": tiny.save_model(folder / "bert", "bert"),
        "dataset_path": (path := table(folder, "review=text,mood=label")),
        "evaluations": [{"kind": "classification", "path": path, "head": "mood"}],
        "device": "cpu",
        "mixed_precision": "no",
        "max_steps": 4,
        "learning_rate": 0.01,
        "heads_learning_rate": 0.02,
        "micro_batch_tokens": 256,
    }


def test_the_api_accepts_such_data_unless_the_model_is_known_not_to_be_an_encoder(job, llama):
    def check(base, datasets=True, **changes):
        spec = Spec.parse(job | {"base_model": base} | changes)
        options = {"skipped": frozenset(), "evaluations": True, "is_image_job": False}
        return _check(DataCheckRequest(spec=spec, datasets=datasets, **options))

    def refusal(**changes):
        with pytest.raises(SpecError) as error:
            check(**changes)
        return error.value.param

    other_head = [job["evaluations"][0] | {"head": "topic"}]
    assert refusal(base=job["base_model"], evaluations=other_head) == "evaluations.0.head"
    assert refusal(base=llama) == "heads_learning_rate"
    assert check(job["base_model"]) == check("some/model") == check(job["base_model"], datasets=False)
    with pytest.raises(DataError, match="not clear what to learn"):
        check(llama, heads_learning_rate=None, evaluations=[])


def test_every_stage_treats_it_as_the_job_that_names_the_head(job, command, tmp_path):
    head = {"name": "mood", "kind": "classification", "column": "mood"}
    named = job | {"heads": [head], "columns": {"text": "review"}}
    expected = loraworks.train(named, tmp_path / "named")
    with pytest.raises(Stopped):
        train_with(job, run := tmp_path / "run", lambda now: "pause" if now.current_step == 2 else None)
    report = loraworks.train(job, run, resume=True)

    assert tiny.same_tensors(tiny.adapter(run), tiny.adapter(tmp_path / "named"))
    assert (report["spec"], report["evaluations"]) == (expected["spec"], expected["evaluations"])
    again = task_builder(Spec.parse(report["spec"]), {})  # the resolved spec is a valid job
    assert again.held_out == task_builder(Spec.parse(job), {}).held_out
    (note,) = set(report["notes"]) - set(expected["notes"])
    assert 'learns the column "mood" from the text in "review"' in note
    texts = CELLS["text"][:5]
    assert loraworks.load(run).predict(texts) == loraworks.load(tmp_path / "named").predict(texts)

    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    data = json.loads(command("data", config, "--json").out)
    assert note in data["notes"] and data["samples"][0]["labels"] == {"mood": '"glad"'}
    assert len(command("data", config, "--jsonl").lines()) == 40
    assert note in loraworks.plan(job, device_memory="8GiB")["notes"]
    assert loraworks.plan(job)["trainable_parameters"] == expected["trainable_parameters"]
    (later,) = json.loads(command("evaluate", config, "--output", run, "--json").out)["evaluations"]
    assert later["result"] == report["evaluations"][0]["result"]
    assert command("predict", run, job["dataset_path"], "--output", tmp_path / "out.csv").status == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 40
