import random

import pytest
import torch
from trl import KTOConfig, KTOTrainer

import loraworks
from loraworks.ipc.progress import Stopped
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready
from tests.support.training import train_with
from tests.support.trl_trainers import TEMPLATE, trl_trainer, whole_batch

rng = random.Random(0)
# Every fourth prompt has an earlier answer, which is only context.
ROWS = [
    {
        "prompt": [*tiny.chat("tea", "no")["messages"] * (n % 4 == 0), {"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": ("yes " if n % 3 else "no ") + tiny.sentence(rng)}],
        "label": bool(n % 3),
    }
    for n, question in enumerate(tiny.sentence(rng) for _ in range(12))
]
WEIGHTS = {"desirable_weight": 0.7, "undesirable_weight": 1.5}


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    return settings | {"dataset_path": tiny.write_jsonl(tmp_path_factory.mktemp("kto") / "a.jsonl", ROWS)}


@pytest.fixture(scope="module")
def trl(llama, tmp_path_factory):
    options = WEIGHTS | {"beta": 0.3, "per_device_train_batch_size": len(ROWS)}
    return trl_trainer(KTOTrainer, KTOConfig, llama, ROWS, tmp_path_factory.mktemp("trl"), **options)


@pytest.mark.parametrize(
    ("fast_path", "tokens", "shake", "has_kl"),
    [
        (True, 1, -0.005, True),
        pytest.param(True, 9999, 0.005, False, marks=pytest.mark.slow),
        pytest.param(False, 200, -0.005, True, marks=pytest.mark.slow),
    ],
)
def test_loss_gradients_and_kl_equal_trl_on_one_batch_whatever_the_split(
    job, trl, fast_path, tokens, shake, has_kl
):
    changes = {"kto_beta": 0.3, "fast_path": fast_path, "chat_template": TEMPLATE, "shuffle": False}
    with ready(job | WEIGHTS | changes, tokens) as ours:
        ours.shake(shake)
        parameters, step = copy_into(trl.model, ours.task), ours.step()
    trl.model.train().zero_grad()
    batch = whole_batch(trl)
    assert_agrees(step, trl.compute_loss(trl.model, batch), parameters, 1e-3)
    names = {"kl": "kl", "good_reward": "rewards/chosen", "margin": "rewards/margins"}
    for name, theirs in names.items():
        assert step.metrics[f"{name}/kto"] == pytest.approx(trl._metrics["train"][theirs][-1], abs=1e-4)
    assert (step.metrics["kl/kto"] > 0.05) == has_kl
    good = [ids[batch["label"]] for ids in (batch["input_ids"], batch["completion_mask"])]
    losses = [
        trl.model(input_ids=ids[None], labels=ids.masked_fill(trained == 0, -100)[None]).loss.item()
        for ids, trained in zip(*good, strict=True)
    ]
    assert step.metrics["good_loss/kto"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_a_run_that_ruins_the_good_answers_gets_a_verdict(job, tmp_path):
    # The two kinds of answer share most of their words, so pushing the bad ones down takes the good ones too.
    job = job | {"kto_beta": 0.01, "desirable_weight": 0.01}

    def advice(rate):
        changes = {"method": "full", "rank": 16, "learning_rate": rate, "eval_fraction": 0.25}
        verdicts = loraworks.train(job | changes, tmp_path / str(rate))["verdicts"]
        return [each["message"] for each in verdicts if each["code"] == "chosen_answers_unlikely"]

    (message,) = advice(0.1)
    assert "good answers" in message
    assert not advice(1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_it_learns_and_a_paused_run_ends_as_an_unbroken_one(job, tmp_path, kind):
    model = tiny.save_model(tmp_path / "base", kind)
    job = job | {"base_model": model, "batch_size": 4, "eval_fraction": 0.3, "dropout": 0.1}
    report = loraworks.train(job, tmp_path / "unbroken")
    assert (report["spec"]["objective"], report["eval_loss_before"]) == ("kto", pytest.approx(0.5, abs=1e-4))
    assert tiny.read_jsonl(tmp_path / "unbroken/metrics.jsonl")[-1]["loss"] < 0.45

    calls = iter(range(99))  # the pause comes inside the next step
    with pytest.raises(Stopped):
        train_with(
            job, tmp_path / "run", lambda now: "pause" if now.current_step == 3 and next(calls) == 2 else None
        )
    loraworks.train(job, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))


@pytest.mark.slow
def test_no_split_changes_the_kl_term_where_only_a_mismatched_answer_needs_long_rope(job, tmp_path):
    rows = [tiny.chat("tea " * n, "bun " * (41 - n)) | {"label": n > 1} for n in (1, 40)]
    job = job | {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    with ready(job) as plain:
        longest = max(len(each.ids) for each in plain.task.batching.examples([0, 1]))
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
    rope["original_max_position_embeddings"] = longest
    job["base_model"] = tiny.save_model(tmp_path / "model", rope_parameters=rope)
    with ready(job, 9999) as whole, ready(job, 1) as split:
        whole.shake(-0.005), split.shake(-0.005)
        kls = []
        for each in (whole, split):
            each.step()
            kls.append(each.task.loss.objectives[0]._mismatched_log_ratios)
    assert kls[0] == pytest.approx(kls[1], abs=1e-4)


@pytest.mark.slow
def test_only_the_good_answers_get_the_next_token_loss(job):
    with (
        ready(job | {"next_token_weight": 2}) as both,
        ready(job | {"columns": {"train_if": "label"}, "train_on": "last_assistant"}) as good,
    ):
        torch.testing.assert_close(both.step().loss, 0.5 + 2 * good.step().loss, rtol=1e-5, atol=0)
