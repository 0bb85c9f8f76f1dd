"""Today's library resumes, loads and merges the output folders that the released library wrote."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import loraworks
from tests.support import classifier, thinking, tiny

pytestmark = pytest.mark.serving

_ENCODER_ROUNDING = 1e-7  # the release had no fast path for encoders; a step moves a weight by about 1e-4
VARIANTS = {
    "dropout": {},
    "no_dropout": {"dropout": 0},
    "plain_path": {"fast_path": False},
    "bf16": {"mixed_precision": "bf16"},
    "checkpointing": {"use_gradient_checkpointing": True},
    "4bit": {"quantization": "4bit"},
    "8bit_optimizer": {"use_8bit_optimizer": True, "rank": 128},  # Smaller tensors keep 32-bit state.
}


@pytest.fixture(scope="module")
def jobs(job, tmp_path_factory):
    # With this template, the release made one sequence of each conversation, where a new run makes two.
    turns = [row["messages"] for row in tiny.conversations(88)]
    rows = [{"messages": one + other} for one, other in zip(turns[::2], turns[1::2], strict=True)]
    files = thinking.job(tmp_path_factory.mktemp("thinking"), "deepseek_r1_distill", rows)
    variants = VARIANTS | {"thinking": {name: files[name] for name in ("base_model", "dataset_path")}}
    # With single turns the number of sequences is the same, and only their tokens differ.
    variants["thinking_once"] = {"base_model": files["base_model"]}
    # The release ignored this column, which a new run learns from with KTO.
    flagged = [row | {"label": n % 3 > 0} for n, row in enumerate(tiny.conversations(44))]
    variants["flagged"] = {
        "dataset_path": tiny.write_jsonl(tmp_path_factory.mktemp("flags") / "a.jsonl", flagged)
    }
    # The release took this for 2e-4 and 3 epochs, with no warm-up. Its checkpoints do not say so.
    variants["auto"] = {"learning_rate": "auto", "max_steps": None, "batch_size": 20}
    # The release held out a tenth, whatever the labels, and began with a random head.
    variants["heads"] = {
        "base_model": tiny.save_model((folder := tmp_path_factory.mktemp("heads")) / "bert", "bert"),
        "dataset_path": tiny.write_jsonl(folder / "a.jsonl", classifier.rows(300, seed=0)),
        "heads": classifier.HEADS,
        **dict.fromkeys(("learning_rate", "batch_size"), "auto"),
    }
    return {name: job | {"save_steps": 2} | changes for name, changes in variants.items()}


@pytest.fixture(scope="module")
def runs(release, jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    release.run_program("train.py", json.dumps({str(folder / name): job for name, job in jobs.items()}))
    return folder


@pytest.mark.parametrize("name", [*VARIANTS, "thinking", "thinking_once", "flagged", "auto", "heads"])
def test_a_released_checkpoint_resumes_to_the_same_adapter(runs, jobs, tmp_path, name):
    halfway = min((runs / name / "checkpoints").iterdir())
    shutil.copytree(halfway, tmp_path / "checkpoints" / halfway.name)
    shutil.copy(runs / name / "metrics.jsonl", tmp_path)
    loraworks.train(jobs[name], tmp_path, resume=True)

    resumed, unbroken = (tiny.read_jsonl(run / "metrics.jsonl") for run in (tmp_path, runs / name))
    repeated = [one["seconds"] != other["seconds"] for one, other in zip(resumed, unbroken, strict=True)]
    assert repeated == [step > int(halfway.name[-6:]) for step in range(1, len(unbroken) + 1)]
    assert any(repeated)
    rounding = _ENCODER_ROUNDING if name == "heads" else 0
    torch.testing.assert_close(tiny.adapter(tmp_path), tiny.adapter(runs / name), rtol=0, atol=rounding)


def test_version_1_of_the_defaults_trains_heads_as_the_release_did(runs, jobs, tmp_path):
    loraworks.train(jobs["heads"] | {"defaults_version": 1}, tmp_path)
    heads = (load_file(run / "adapter/heads.safetensors") for run in (tmp_path, runs / "heads"))
    torch.testing.assert_close(*heads, rtol=0, atol=_ENCODER_ROUNDING)


def test_only_a_run_that_the_release_began_may_leave_a_flag_unused(jobs, tmp_path):
    assert loraworks.train(jobs["flagged"], tmp_path, resume=True)["spec"]["objective"] == "kto"


def test_a_released_run_loads_and_merges(runs, job, tmp_path):
    run, ids = runs / "dropout", torch.arange(3, 30)[None]
    base = AutoModelForCausalLM.from_pretrained(job["base_model"])
    expected = PeftModel.from_pretrained(base, run / "adapter")(ids).logits

    loaded = loraworks.load(run, device="cpu")
    torch.testing.assert_close(loaded.model(ids).logits, expected)
    assert (loaded.labels, loaded.tokenizer.eos_token) == ({}, "<|im_end|>")
    with pytest.raises(loraworks.ModelError):
        loaded.predict(inputs=["This run has no heads."])

    assert loraworks.merge(run, tmp_path / "merged", dtype="fp32")["check"]["passed"]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_report_keeps_every_field_that_it_had(runs, jobs, tmp_path):
    def paths(value, prefix=""):
        children = value.items() if isinstance(value, dict) else ()
        return {prefix}.union(*(paths(child, f"{prefix}.{key}") for key, child in children))

    loraworks.train(jobs["dropout"], tmp_path)
    for name in ("report.json", "plan.json", "data_report.json", "adapter/loraworks.json"):
        before, after = (paths(json.loads((run / name).read_text())) for run in (runs / "dropout", tmp_path))
        assert before - after == set(), name
