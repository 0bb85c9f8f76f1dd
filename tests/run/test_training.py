import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_scheduler

import loraworks
from loraworks import ModelError, Spec, SpecError
from loraworks.engine.optimizers import build_optimizer
from loraworks.errors import TrainingError
from tests.support import tiny


@pytest.mark.parametrize(("schedule", "fast_path"), [("cosine", True), ("linear", False), ("constant", True)])
def test_a_run_equals_a_plain_script(settings, tmp_path, schedule, fast_path):
    job = {
        "shuffle": False,
        "eval_fraction": 0,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "betas": [0.8, 0.95],
        "epsilon": 1e-6,
    }
    job |= {"max_grad_norm": 0.5, "alpha": 6, "seed": 5, "lr_scheduler": schedule, "fast_path": fast_path}
    loraworks.train(settings | job, tmp_path)

    tokenizer, base = (
        AutoTokenizer.from_pretrained(settings["base_model"]),
        AutoModelForCausalLM.from_pretrained(settings["base_model"]),
    )
    torch.manual_seed(5)
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.8, 0.95), 1e-6, weight_decay=0.1)
    scheduler = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 2, 8)
    rows, expected = tiny.read_jsonl(Path(settings["dataset_path"])), []
    for start in (0, 8, 16, 24, 32, 40, 0, 8):  # the sixth step has the four that are left
        loss = model(**tiny.reference_batch(tokenizer, rows[start : start + 8])).loss
        loss.backward()
        expected += [
            loss.item(),
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(),
            scheduler.get_last_lr()[0],
        ]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    lines = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line[key] for line in lines for key in ("loss", "grad_norm", "learning_rate")] == pytest.approx(
        expected, rel=1e-4
    )
    assert [(line["step"], line["epoch"]) for line in lines] == list(
        zip(range(1, 9), [1] * 6 + [2] * 2, strict=True)
    )
    torch.testing.assert_close(tiny.adapter(tmp_path), get_peft_model_state_dict(model), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def curve(settings, tmp_path_factory):
    loraworks.train(settings | {"dropout": 0.2}, output := tmp_path_factory.mktemp("curve"))
    return tiny.losses(output)


@pytest.mark.parametrize(
    "split",
    [
        {"batch_size": 1, "gradient_accumulation_steps": 8},
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 100_000},
        {"micro_batch_tokens": "auto"},
        {"use_gradient_checkpointing": True},
        {"fast_path": False, "micro_batch_tokens": 200, "use_gradient_checkpointing": True},
    ],
    ids=str,
)
def test_the_split_does_not_change_the_curve(settings, tmp_path, curve, split):
    loraworks.train(settings | {"dropout": 0.2} | split, tmp_path)
    assert tiny.losses(tmp_path) == pytest.approx(curve, rel=1e-5)
    assert all(tensor.any() for tensor in tiny.adapter(tmp_path).values())


@pytest.mark.parametrize(
    "change", [{"dropout": 0}, {"seed": 1}, {"shuffle": False}, {"train_on": "all"}], ids=str
)
def test_these_do_change_the_curve(settings, tmp_path, curve, change):
    loraworks.train(settings | {"dropout": 0.2} | change, tmp_path)
    assert tiny.losses(tmp_path) != pytest.approx(curve, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [{"mixed_precision": "bf16"}, {"mixed_precision": "fp16"}, {"use_8bit_optimizer": True}],
    ids=str,
)
def test_lower_precision_follows_the_fp32_curve(settings, tmp_path, change):
    job = settings | {"rank": 128, "learning_rate": 0.002}  # large enough for bitsandbytes to use 8 bits
    loraworks.train(job, tmp_path / "exact")
    assert loraworks.train(job | change, tmp_path / "rough")["fast_path"]["used"]
    exact, rough = tiny.losses(tmp_path / "exact"), tiny.losses(tmp_path / "rough")
    assert rough == pytest.approx(exact, rel=0.02)
    assert rough != exact
    state = load_file(tmp_path / "rough/checkpoints/step-000008/optimizer.safetensors")
    assert any(t.dtype == torch.uint8 for t in state.values()) == ("use_8bit_optimizer" in change)


def test_norms_and_biases_do_not_decay(settings):
    matrix, bias = torch.nn.Parameter(torch.ones(2, 2)), torch.nn.Parameter(torch.ones(2))
    matrix.grad, bias.grad = torch.zeros(2, 2), torch.zeros(2)
    build_optimizer(
        Spec.parse(settings | {"weight_decay": 10, "learning_rate": 0.01}), {"matrix": matrix, "bias": bias}
    ).step()
    assert (matrix[0, 0].item(), bias[0].item()) == (pytest.approx(0.9), 1)


def test_fp16_overflow_steps_are_skipped_and_counted(settings, tmp_path):
    rows = [
        tiny.chat(tiny.WORDS[i], "a") for i in range(12)
    ]  # two trained tokens, so the scaled gradient is large
    job = {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "batch_size": 1, "max_steps": 16}
    report = loraworks.train(settings | job | {"mixed_precision": "fp16"}, tmp_path / "run")
    skipped = [line for line in tiny.read_jsonl(tmp_path / "run/metrics.jsonl") if line.get("skipped")]
    assert 0 < report["skipped_steps"] == len(skipped) < 16
    assert all(tensor.isfinite().all() for tensor in tiny.adapter(tmp_path / "run").values())


def test_lasting_nan_fails_and_keeps_the_last_good_checkpoint(settings, tmp_path):
    job = {
        "mixed_precision": "fp16",
        "learning_rate": 1e6,
        "warmup_steps": 1,
        "max_steps": 60,
        "save_steps": 1,
    }
    with pytest.raises(
        TrainingError, match=r"NaN or infinite since step 3\. The checkpoint of step 2 is kept"
    ):
        loraworks.train(settings | job, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000001",
        "step-000002",
    ]
    assert not (tmp_path / "adapter").exists()
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_model_with_no_template_trains_named_modules(settings, tmp_path):
    gpt2 = tiny.save_model(tmp_path / "gpt2", "gpt2", template=None)
    report = loraworks.train(
        settings | {"base_model": gpt2, "target_modules": ["c_attn"], "max_steps": None, "num_epochs": 1.5},
        tmp_path / "run",
    )
    assert report["steps"] == 8  # 40 examples are 5 steps an epoch
    assert report["trainable_parameters"] == 2 * 4 * (32 + 96)
    assert all(".c_attn." in name for name in tiny.adapter(tmp_path / "run"))
    assert "no chat template" in report["notes"][0]


def test_a_target_that_matches_nothing_is_refused_beside_one_that_does(settings, tmp_path):
    with pytest.raises(SpecError, match=r'"v_prj" matches no linear layer.*Did you mean "v_proj"'):
        loraworks.train(settings | {"target_modules": ["q_proj", "v_prj"]}, tmp_path)


def test_models_that_cannot_be_trained_are_refused(settings, tmp_path):
    AutoConfig.for_model("vit").save_pretrained(vision := tmp_path / "vision")
    tiny.tokenizer().save_pretrained(vision)
    tiny.model().save_pretrained(tmp_path / "no-tokenizer")
    pickled = Path(tiny.save_model(tmp_path / "pickled"))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    custom = Path(tiny.save_model(tmp_path / "custom"))
    (custom / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}})
    )
    cases = {
        vision: "not a language model",
        tmp_path / "no-tokenizer": "tokenizer",
        pickled: "safetensors",
        custom: "its own code",
        tmp_path: "no config.json",
        "/no/such": "neither",
    }
    for folder, words in cases.items():
        with pytest.raises(ModelError, match=words):
            loraworks.train(settings | {"base_model": folder}, tmp_path / "run")
