"""`loraworks data` on a job's YAML file, and its advice on the command line."""

import json

import pytest
import yaml
from transformers import AutoTokenizer

from tests.support import tiny, vision


@pytest.fixture
def mix(tmp_path):
    """The settings of two datasets, which lie beside the job's file."""
    (tmp_path / "a.csv").write_text("ask,say\nWhen?,At nine.\nWhere?,At the pier.\n")
    (tmp_path / "b.csv").write_text("question,answer\nWho?,The captain.\n")
    first = {"path": "a.csv", "columns": {"prompt": "ask", "completion": "say"}}
    return {"datasets": [first, {"path": "b.csv"}], "eval_fraction": 0}


def test_a_jobs_file_gives_the_trained_tokens_of_all_its_datasets(command, mix, llama, tmp_path):
    (job := tmp_path / "job.yaml").write_text(yaml.safe_dump(mix | {"base_model": llama}))
    tokenizer = AutoTokenizer.from_pretrained(llama)
    trained = [
        (
            line["dataset"],
            tokenizer.decode([x for x in line["labels"] if x != -100], skip_special_tokens=True),
        )
        for line in command("data", job, "--jsonl").lines()
    ]
    assert trained == [("a.csv", "At nine."), ("a.csv", "At the pier."), ("b.csv", "The captain.")]


def test_a_jobs_file_with_no_model_gives_the_records_of_all_its_datasets(command, mix, tmp_path):
    (job := tmp_path / "job.yml").write_text(yaml.safe_dump(mix))
    lines = command("data", job, "--jsonl", "--set", "system_prompt=Be brief.").lines()
    assert [[message["content"] for message in line["messages"][:2]] for line in lines] == [
        ["Be brief.", question] for question in ("When?", "Where?", "Who?")
    ]
    assert [each["kept"] for each in json.loads(command("data", job, "--json").out)["datasets"]] == [2, 1]
    assert "The captain." in command("data", job).out


def test_a_broken_job_is_refused_and_other_yaml_is_still_text(command, tmp_path):
    (path := tmp_path / "a.yaml").write_text("base_model: [a\n")
    done = command("data", path)
    assert done.status == 2
    assert "not valid YAML" in done.err
    path.write_text("ferry: nine\n")
    assert command("data", path, "--jsonl").lines() == [{"text": "ferry: nine\n"}]


def test_an_error_that_advises_a_setting_says_how_to_pass_it(command, mix, tmp_path):
    assert "--set 'NAME=VALUE'" in command("data", tmp_path / "a.csv").err
    (path := tmp_path / "c.csv").write_bytes(b"%PDF-1.4")
    done = command("data", path)
    assert done.status == 2
    assert "--set" not in done.err


@pytest.fixture
def forms(tmp_path):
    """A folder in the layout of an image dataset, whose table has questions and answers."""
    (folder := tmp_path / "forms").mkdir()
    for n in range(3):
        vision.picture(n, (20, 14)).save(folder / f"{n}.png")
    rows = [{"file_name": f"{n}.png", "question": "the ferry", "answer": "pier"} for n in range(3)]
    tiny.write_jsonl(folder / "metadata.jsonl", rows)
    return folder


def test_questions_about_pictures_are_conversations_with_no_model(command, forms):
    assert 'user: [picture "0.png"] the ferry' in command("data", forms).out
    first = command("data", forms, "--jsonl").lines()[0]
    assert first["messages"] == vision.chat([vision.picture(0, (20, 14)), "the ferry"], "pier")["messages"]


def test_captions_of_pictures_are_still_for_stable_diffusion(command, forms):
    tiny.write_jsonl(
        forms / "metadata.jsonl", [{"file_name": f"{n}.png", "text": "a pier"} for n in range(3)]
    )
    assert "Buckets" in command("data", forms).out


def test_a_model_gives_each_pictures_tokens_and_its_own_ids(command, forms, tmp_path):
    model, processor = vision.save_checkpoint(tmp_path / "base", "idefics3"), vision.processor("idefics3")
    first = command("data", forms, "--model", model, "--jsonl").lines()[0]
    expected = vision.model_inputs(processor, first["messages"])["input_ids"][0].tolist()
    assert first["input_ids"] == expected
    tokens, shown = expected.count(processor.image_token_id), command("data", forms, "--model", model).out
    assert f"0.png: 20 x 14, {tokens} tokens" in shown
    assert f"at most {tokens} each" in shown
