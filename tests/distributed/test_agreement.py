"""Two ranks over gloo, against one process."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import loraworks
from loraworks.spec.config_file import read_config
from tests.support import tiny, vision

pytestmark = pytest.mark.slow

DDP, FSDP = {"parallelism": "ddp"}, {"parallelism": "fsdp"}
VARIANTS = ["plain", "gpt2", "experts", "hybrid", "stored_in_bf16", "tuned", "best", "heads", "pairs"]
VARIANTS += ["kto", "orpo", "simpo", "distill", "pictures"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="module")
def jobs(job, folder):
    def on(kind, **changes):
        return job | {
            "base_model": tiny.save_model(folder / f"{kind}-model", kind, **changes),
            "max_steps": 3,
        }

    pairs = job | {"dataset_path": "examples/ferry_pairs.jsonl", "max_steps": 3, "learning_rate": 0.001}
    # Seven prompts a step are uneven for two ranks, and one leaves a rank with none to sample.
    grpo = job | {"grader": {"type": "pattern", "pattern": "[aeiou]"}, "max_completion_tokens": 4}
    grpo |= {"num_generations": 4, "max_steps": 4, "dropout": 0, "learning_rate": 0.001}
    sizes = {"num_key_value_heads": 2, "intermediate_size": 16}
    halved = on("gemma2")
    tiny.model("gemma2").bfloat16().save_pretrained(halved["base_model"])
    pictures = job | {
        "base_model": vision.save_checkpoint(folder / "vision-model", "qwen3_vl"),
        "max_steps": 3,
    }
    pictures |= {
        "dataset_path": tiny.write_jsonl(folder / "pictures.jsonl", vision.conversations(10)),
        "batch_size": 2,
    }
    return {
        "pictures": pictures,
        "tower": pictures | {"train_vision": True},
        "usual": job | {"sample_prompts": ["tea"]},
        "plain": job | {"fast_path": False, "use_gradient_checkpointing": True},
        "gpt2": on("gpt2"),
        "experts": on("mixtral", num_local_experts=4, **sizes) | {"dropout": 0},
        "hybrid": on("lfm2", layer_types=["conv", "full_attention"], **sizes),
        "stored_in_bf16": halved,
        "tuned": job | {"micro_batch_tokens": "auto", "dropout": 0},
        "best": job | {"load_best_model_at_end": True},
        "bf16": job | {"mixed_precision": "bf16", "max_steps": 3},
        "heads": read_config(Path("examples/heads.yaml"))
        | {name: value for name, value in job.items() if name != "dataset_path"}
        | {"new_tokens": ["sorry"], "max_steps": 3},
        "pairs": pairs,
        "orpo": pairs | {"objective": "orpo"},
        "simpo": pairs | {"objective": "simpo"},
        "kto": pairs | {"dataset_path": "examples/ferry_votes.jsonl"},
        "distill": job | {"teacher_model": on("qwen3")["base_model"], "max_steps": 3},
        "grpo": grpo | {"batch_size": 7},
        "grpo_alone": grpo | {"batch_size": 1, "kl_weight": 0.1},
        "full": job | {"method": "full", "rank": 16, "dropout": 0, "max_steps": 3, "learning_rate": 0.001},
        "constant": job | {"lr_scheduler": "constant"},
    }


@pytest.fixture(scope="module")
def seen(job, jobs, folder, run_cases):
    loraworks.train(jobs["constant"] | {"max_steps": 4}, folder / "from_one")
    other_data = tiny.write_jsonl(folder / "other.jsonl", tiny.conversations(45, seed=1))
    cases = {
        "ddp": {"job": jobs["usual"]},
        "fsdp": {"job": jobs["usual"] | FSDP},
        **{name: {"job": jobs[name] | FSDP} for name in (*VARIANTS, "bf16")},
        "grpo": {"job": jobs["grpo"]},
        "grpo_alone": {"job": jobs["grpo_alone"]},
        "grpo_pause": {"job": jobs["grpo"], "order": "pause"},
        "full": {"job": jobs["full"]},
        "tower": {"job": jobs["tower"]},
        "from_one": {"job": jobs["constant"] | FSDP},
        "pause": {"job": job | FSDP, "order": "pause"},
        "cancel": {"job": job | DDP, "order": "cancel"},
        "clock": {"job": job | {"save_seconds": 1e-9, "save_total_limit": 9, "max_steps": 3}},
        "fault": {"job": job | FSDP, "fault": True},
        "other_data": {"job": job, "own": {"dataset_path": other_data}},
        "other_rate": {"job": job, "own": {"learning_rate": 1}},
        "three": {"job": job | {"num_devices": 3}},
    }
    return run_cases(folder, cases)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_two_ranks_learn_what_one_does(seen, jobs, folder, assert_as_on_one_device, name):
    first, second = seen[name]
    one = assert_as_on_one_device(jobs["usual"], folder / name)
    assert (first["plan"]["num_devices"], first["plan"]["parallelism"]) == (2, name)
    assert first["fast_path"]["used"]
    assert first["passes"] == second["passes"]

    def logits(output):
        base = AutoModelForCausalLM.from_pretrained(jobs["usual"]["base_model"])
        return PeftModel.from_pretrained(base, output / "adapter")(torch.arange(3, 30)[None]).logits

    torch.testing.assert_close(logits(folder / name), logits(one), rtol=1e-3, atol=1e-3)


def test_fsdp_really_shards_every_layers_matrices(seen):
    layers = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48)
    for copied, sharded in zip(seen["ddp"], seen["fsdp"], strict=True):
        total = sharded["total_parameters"]
        assert list(sharded["sharded"].values()) == [0.5] * 14
        assert sharded["plan"]["parameters_per_rank"] == [total - layers // 2] * 2
        assert (copied["sharded"], copied["plan"]["parameters_per_rank"]) == ({}, [total] * 2)
        assert sharded["samples"] == copied["samples"]


@pytest.mark.parametrize("name", VARIANTS)
def test_other_models_and_settings_shard_too(seen, jobs, folder, assert_as_on_one_device, name):
    report = seen[name][0]
    assert "error" not in report, report["error"]
    assert report["plan"]["parameters_per_rank"][0] < report["total_parameters"]
    assert report["fast_path"]["parts"][:3] == (
        [] if name == "plain" else ["fused_layers", "chunked_loss", "packing"]
    )
    assert (report["exported_step"] < report["steps"]) == (name == "best")
    assert_as_on_one_device(jobs[name], folder / name)


@pytest.mark.parametrize("name", ["grpo", "grpo_alone"])
def test_two_ranks_sample_and_learn_what_one_does(seen, jobs, folder, assert_as_on_one_device, name):
    assert "error" not in seen[name][0], seen[name][0]["error"]
    one = assert_as_on_one_device(jobs[name], folder / name, floor=1e-6)
    assert (folder / name / "graded_answers.jsonl").read_text() == (one / "graded_answers.jsonl").read_text()
    assert seen["grpo_pause"] == [{"stopped": "pause"}] * 2


@pytest.mark.parametrize("name", ["full", "tower"])
def test_two_ranks_train_a_whole_model_or_a_tower_as_one_does(
    seen, jobs, folder, assert_as_on_one_device, name
):
    for report in seen[name]:
        assert "error" not in report, report["error"]
        assert report["export_check"]["passed"]
    assert_as_on_one_device(jobs[name], folder / name)


def test_a_sharded_base_is_cast_to_bf16(seen, jobs, folder, assert_as_on_one_device):
    assert_as_on_one_device(jobs["bf16"], folder / "bf16", tolerance=0.05)


def test_a_run_checkpointed_on_one_device_resumes_on_two(seen, jobs, folder, assert_as_on_one_device):
    assert "Going on from the checkpoint of step 4" in (folder / "from_one/train.log").read_text()
    assert_as_on_one_device(jobs["constant"], folder / "from_one")


@pytest.mark.parametrize("order", ["pause", "cancel"])
def test_an_order_to_one_rank_stops_both_and_one_device_goes_on(
    seen, job, folder, tmp_path, assert_as_on_one_device, order
):
    assert seen[order] == [{"stopped": order}] * 2
    output = shutil.copytree(folder / order, tmp_path / "run")
    loraworks.train(job, output, resume=True)
    assert "Going on from the checkpoint of step 3" in (output / "train.log").read_text()
    assert_as_on_one_device(job, output)


def test_checkpoints_come_by_time(seen, folder):
    assert len(list((folder / "clock/checkpoints").iterdir())) == 3


def test_an_error_on_one_rank_is_raised_on_both(seen):
    first, second = seen["fault"]
    assert "TrainingError: Rank 1 failed with ValueError: a fault" in first["error"]
    assert second["error"] == "ValueError: a fault"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other_data", "The data differs between ranks 0 and 1"),
        ("other_rate", "learning_rate differs between ranks 0 and 1"),
        ("three", "num_devices is 3, but torchrun's ranks number 2"),
    ],
)
def test_ranks_that_were_given_different_jobs_refuse(seen, name, words):
    assert all(words in rank["error"] for rank in seen[name])
