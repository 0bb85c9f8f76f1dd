"""Whole runs on pictures: what cannot change them, what they cache, and what they export."""

import json
import logging
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import loraworks
from loraworks.ipc.progress import Stopped
from loraworks.tasks.text.loss import TextLoss
from tests.support import families, stepping, tiny, vision
from tests.support.service import LORAWORKS, eventually
from tests.support.training import train_with

SHORT = {"batch_size": 4, "max_steps": 6, "learning_rate": 0.01, "micro_batch_tokens": 4096}


def assert_close(one, other):
    assert tiny.losses(one) == pytest.approx(tiny.losses(other), rel=1e-4)
    torch.testing.assert_close(tiny.adapter(one), tiny.adapter(other), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("family", "train_vision"), [("gemma3", False), ("qwen3_vl", True)])
def test_a_split_or_running_out_of_memory_changes_nothing(job, tmp_path, monkeypatch, family, train_vision):
    settings = job(family, vision.conversations(10), train_vision=train_vision, dropout=0.1, **SHORT)
    loraworks.train(settings, whole := tmp_path / "whole")
    loraworks.train(settings | {"micro_batch_tokens": 1}, tmp_path / "split")
    assert_close(tmp_path / "split", whole)

    sums = TextLoss.sums

    def short_of_memory(self, examples, step):
        found = sums(self, examples, step)
        if step == 2 and len(examples) > 2:
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(TextLoss, "sums", short_of_memory)
    assert loraworks.train(settings, tmp_path / "tight")["out_of_memory_recoveries"]
    assert_close(tmp_path / "tight", whole)


@pytest.mark.parametrize("train_vision", [False, "projector", True])
def test_a_paused_run_ends_as_an_unbroken_one_even_with_no_cache(job, tmp_path, monkeypatch, train_vision):
    settings = job(rows=vision.conversations(10), train_vision=train_vision, **SHORT)
    loraworks.train(settings, tmp_path / "unbroken")
    with pytest.raises(Stopped):
        train_with(settings, tmp_path / "run", lambda at: "pause" if at.current_step == 3 else None)
    monkeypatch.setenv("LORAWORKS_HOME", str(tmp_path / "another machine"))
    loraworks.train(settings, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("killed_after", ["home/cache/towers/v*", "run/checkpoints/step-*"])
def test_a_killed_run_ends_as_an_unbroken_one(job, tmp_path, monkeypatch, killed_after):
    settings = job("qwen3_5", vision.conversations(100), **SHORT) | {"max_steps": 30, "save_steps": 2}
    loraworks.train(settings, tmp_path / "unbroken")
    (config := tmp_path / "job.json").write_text(json.dumps(settings))
    monkeypatch.setenv("LORAWORKS_HOME", str(tmp_path / "home"))
    with subprocess.Popen([LORAWORKS, "train", config, "--output", tmp_path / "run"]) as process:
        eventually(lambda: list(tmp_path.glob(killed_after)), 120)
        process.kill()
    assert not (tmp_path / "run" / "report.json").exists()
    loraworks.train(settings, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))


def test_the_tower_runs_once_for_each_picture_and_then_leaves_memory(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LORAWORKS_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "loraworks")
    for message in ("on 5 of 5 pictures", "in the cache for all 5 pictures"):
        with stepping.ready(job()) as ours:
            assert message in caplog.text
            sizes = {name: p.numel() for name, p in ours.task.model.named_parameters()}
            assert {
                bool(size)
                for name, size in sizes.items()
                if "text_model" not in name and "lm_head" not in name and "bias" not in name
            } == {False}


def test_questions_about_one_picture_share_it_and_others_do_not(job):
    rows = [
        vision.chat([vision.picture(seed, (32, 32)), question], "yes")
        for seed, question in ((1, "a"), (1, "b"), (2, "a"))
    ]
    with stepping.ready(job(rows=rows)) as ours:
        first, same_picture, same_text = ours.task.batching.examples(range(3))
        picture_tokens, cost = int((first.ids < 0).sum()), ours.task.batching.cost
        assert cost([first, same_picture]) < 2 * len(first.ids) - picture_tokens
        assert cost([first, same_text]) > len(first.ids) + picture_tokens


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {"max_image_pixels": 256}),
        ("idefics3", {"method": "full", "rank": 16, "train_vision": "projector"}),
        ("gemma3", {"train_vision": True}),
        ("idefics3", {"train_biases": "all"}),
    ],
)
@pytest.mark.filterwarnings("error:You have passed exclude_modules")
def test_the_result_and_its_merge_load_with_their_processor(job, tmp_path, family, changes):
    rows, run = vision.conversations(), tmp_path / "run"
    settings = job(family, rows, **changes, **SHORT)
    settings |= {"eval_dataset_path": settings["dataset_path"]}
    settings["evaluations"] = [{"kind": "exact_match", "path": settings["dataset_path"], "max_new_tokens": 3}]
    report = loraworks.train(settings, run)
    if "method" in changes:
        loaded = {run / "model": AutoModelForImageTextToText.from_pretrained(run / "model")}
    else:
        loraworks.merge(run, merged := tmp_path / "merged")
        base = families.published_class(family).from_pretrained(settings["base_model"])
        loaded = {
            run / "adapter": PeftModel.from_pretrained(base, run / "adapter"),
            merged: AutoModelForImageTextToText.from_pretrained(merged),
        }
    assert report["eval_loss_after"] < report["eval_loss_before"]
    for folder, model in loaded.items():
        loss = vision.mean_loss(model.eval(), AutoProcessor.from_pretrained(folder), rows)
        assert loss.item() == pytest.approx(report["eval_loss_after"], rel=1e-3)


def test_evaluations_and_predictions_answer_as_generate_does(job, tmp_path, command):
    unseen = [vision.chat([vision.picture(seed), "the ferry"], "yes") for seed in (20, 21, 22)]
    test, run = tiny.write_jsonl(tmp_path / "test.jsonl", unseen), tmp_path / "run"
    evaluations = [{"kind": "exact_match", "path": test, "max_new_tokens": 4}]
    loraworks.train(settings := job(evaluations=evaluations, max_image_pixels=256, **SHORT), run)

    base = families.published_class("idefics3").from_pretrained(settings["base_model"])
    model, made = (
        PeftModel.from_pretrained(base, run / "adapter"),
        AutoProcessor.from_pretrained(run / "adapter"),
    )
    expected, stops = [], json.loads((run / "adapter/generation_config.json").read_text())["eos_token_id"]
    for row in unseen:
        inputs = vision.model_inputs(made, row["messages"][:-1], prompt=True)
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=stops)
        expected.append(made.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())

    (file,) = (run / "evaluations").glob("*.jsonl")
    evaluated = sorted(tiny.read_jsonl(file), key=lambda row: row["place"])
    assert [row["result"] for row in evaluated] == expected
    assert evaluated[0]["input"] == [{"role": "user", "content": "[picture 1] the ferry"}]
    output = tmp_path / "answers.jsonl"
    options = "--set", "max_new_tokens=4", "--json"
    assert "no pictures" not in command("predict", run, test, "--output", output, *options).out
    assert [row["completion"] for row in tiny.read_jsonl(output)] == expected
    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"question": "the ferry"}])
    assert "no pictures" in command("predict", run, texts, "--output", tmp_path / "blind.jsonl", *options).out


def test_a_preference_pairs_loss_sees_its_picture(job):
    rows = [vision.chat([vision.picture(seed), "what"], "yes") for seed in (1, 2)]
    worse = [{"messages": [row["messages"][0], {"role": "assistant", "content": "no pier"}]} for row in rows]
    pairs = [{"prompt": row["messages"][:1], "chosen": "yes", "rejected": "no pier"} for row in rows]
    settings, made = job("qwen3_vl", pairs, objective="simpo"), vision.processor("qwen3_vl")
    model = families.published_class("qwen3_vl").from_pretrained(settings["base_model"])
    chosen, rejected = (
        torch.stack([vision.mean_loss(model, made, [row]) for row in side]) for side in (rows, worse)
    )
    with stepping.ready(settings, tokens=4096) as ours:
        expected = -torch.nn.functional.logsigmoid(2 * (rejected - chosen) - 0.5).mean()
        assert ours.step().loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"objective": "kto"},
        {
            "grader": {"type": "pattern", "pattern": "[aeiou]"},
            "max_completion_tokens": 4,
            "num_generations": 4,
        },
        {"heads": [{"name": "good", "kind": "classification", "column": "label"}]},
        {"train_on": "all", "mixed_precision": "bf16", "ignore_columns": ["label"]},
        {"quantization": "4bit", "ignore_columns": ["label"]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_kinds_of_job_learn_from_the_pictures(job, tmp_path, changes):
    def adapter(name, first_seed):
        rows = [
            vision.chat([vision.picture(first_seed + n, (24, 24)), "what"], tiny.WORDS[n])
            | {"label": n % 2 == 0}
            for n in range(4)
        ]
        report = loraworks.train(
            job(rows=rows, eval_fraction=0, **SHORT) | changes | {"max_steps": 2}, tmp_path / name
        )
        assert report["fast_path"]["used"]
        return tiny.adapter(tmp_path / name)

    assert not tiny.same_tensors(adapter("one", 0), adapter("other", 10))


def test_a_head_is_fitted_to_pictures_that_no_step_takes(job, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAWORKS_HOME", str(tmp_path))
    rows = [vision.chat([vision.picture(n), "what"], "yes") | {"label": n % 2 == 0} for n in range(12)]
    heads = [{"name": "good", "kind": "classification", "column": "label"}]
    settings = job(rows=rows, heads=heads, eval_fraction=0, batch_size=2, max_steps=1)
    assert loraworks.train(settings, tmp_path / "run")["export_check"]["passed"]


def test_an_initial_adapter_on_the_tower_is_not_hidden_by_the_cache(job, tmp_path):
    settings = job(**SHORT)
    settings["eval_dataset_path"] = settings["dataset_path"]
    loraworks.train(settings | {"max_steps": 1}, tmp_path / "fills the cache")
    first = loraworks.train(settings | {"train_vision": True}, tmp_path / "first")
    further = loraworks.train(settings | {"initial_adapter": tmp_path / "first"}, tmp_path / "further")
    assert further["eval_loss_before"] == pytest.approx(first["eval_loss_after"], rel=1e-5)


def test_a_plan_counts_pictures_and_a_trained_tower(job):
    def activations(size, **changes):
        rows = [vision.chat([vision.picture(seed, size), "what"], "yes") for seed in range(4)]
        return loraworks.plan(job("qwen3_vl", rows, **changes), device_memory="8GiB")["memory_by_part"][
            "activations"
        ]

    assert activations((8, 8)) < activations((32, 32)) < activations((32, 32), train_vision=True)
    assert loraworks.plan(job())["fits"]


def test_a_template_for_text_alone_gives_way_to_the_processors(job, tmp_path, command):
    folder = Path(shutil.copytree(job()["base_model"], tmp_path / "base"))
    template = (file := folder / "chat_template.jinja").read_text()
    file.unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    loraworks.train(job(**SHORT) | {"base_model": folder}, tmp_path / "run")
    loraworks.train(job(**SHORT), tmp_path / "usual")
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "usual"))

    def answers(base):
        output = tmp_path / f"{Path(base).name}.jsonl"
        command("predict", base, job()["dataset_path"], "--output", output, "--set", "max_new_tokens=2")
        return [row["completion"] for row in tiny.read_jsonl(output)]

    assert answers(folder) == answers(job()["base_model"])


@pytest.mark.parametrize(("tokens", "train_vision"), [(3, False), (5, True)])
def test_a_processor_that_does_not_suit_its_model_is_refused(job, tmp_path, tokens, train_vision):
    folder = Path(shutil.copytree(job()["base_model"], tmp_path / "base"))
    settings = json.loads((file := folder / "processor_config.json").read_text())
    file.write_text(json.dumps(settings | {"image_seq_len": tokens}))
    with pytest.raises(loraworks.ModelError, match="but its vision tower gives it"):
        loraworks.train(job(train_vision=train_vision, **SHORT) | {"base_model": folder}, tmp_path / "run")


def test_a_size_that_the_model_cannot_take_is_refused_before_training_on_text(job, dataset, tmp_path):
    with pytest.raises(loraworks.SpecError, match="scales every picture"):
        loraworks.train(job("gemma3", max_image_pixels=100) | {"dataset_path": dataset}, tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_what_cannot_take_pictures_is_refused_by_name(job, llama, dataset, tmp_path):
    refused = {
        "takes no pictures here. The families that do": job() | {"base_model": llama},
        "train_vision is set, but no training example": job(train_vision=True) | {"dataset_path": dataset},
        "max_image_pixels is set, but": job(max_image_pixels=9) | {"base_model": llama},
        "scales every picture to 16 by 16": job("gemma3", max_image_pixels=100),
        "does not write <image> for a picture": job(chat_template=tiny.CHATML),
        "teacher_model cannot go with pictures": job(teacher_model=job()["base_model"]),
    }
    for message, settings in refused.items():
        with pytest.raises(loraworks.LoraworksError, match=message):
            loraworks.train(settings, tmp_path / "run")
