import math
import random

import numpy as np
import pytest
import torch
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import loraworks
from loraworks import DataError
from loraworks.data.tokens.examples import Example
from loraworks.errors import InputError
from loraworks.fast.forward import ForwardOutput
from loraworks.ipc.progress import Stopped
from loraworks.tasks.text.objectives.orpo import OddsRatio
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready
from tests.support.training import train_with
from tests.support.trl_trainers import TEMPLATE, trl_trainer, whole_batch

rng = random.Random(0)
PAIRS = [
    {
        "prompt": tiny.sentence(rng, 6),
        "chosen": "yes " + tiny.sentence(rng),
        "rejected": "no " + tiny.sentence(rng),
    }
    for _ in range(12)
]


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    return settings | {
        "dataset_path": tiny.write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)
    }


# Each objective's TRL trainer and options, and our settings for the same.
REFERENCES = {
    "dpo": (DPOTrainer, DPOConfig, {"beta": 0.3}, {"dpo_beta": 0.3}),
    "orpo": (ORPOTrainer, ORPOConfig, {"beta": 0.7}, {"objective": "orpo", "orpo_beta": 0.7}),
    "simpo": (
        CPOTrainer,
        CPOConfig,
        {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.5, "simpo_gamma": 1.4},
        {"objective": "simpo", "simpo_beta": 2.5, "simpo_gamma": 1.4},
    ),
}


@pytest.mark.parametrize(
    ("fast_path", "tokens"),
    [(True, 9999), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(True, 1), (False, 200)])],
)
@pytest.mark.parametrize("objective", REFERENCES)
def test_loss_gradients_and_margins_equal_trl(job, tmp_path, objective, fast_path, tokens):
    trainer, config, options, changes = REFERENCES[objective]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": role, "content": pair[name]}] for name, role in roles.items()} for pair in PAIRS]
    trl = trl_trainer(trainer, config, job["base_model"], rows, tmp_path, **options)

    with ready(job | changes | {"fast_path": fast_path, "chat_template": TEMPLATE}, tokens) as ours:
        ours.shake(0.01)
        parameters, step = copy_into(trl.model, ours.task), ours.step()
        pairs = ours.task.batching.examples(range(len(PAIRS)))
        assert (ours.task.batching.cost(pairs[:1]) < len(pairs[0].ids) - 10) == ours.fast.used == fast_path
    assert_agrees(step, trl.compute_loss(trl.model.train(), whole_batch(trl)), parameters, 1e-3)
    theirs = trl._metrics["train"] if objective == "dpo" else trl._stored_metrics["train"]
    margin = theirs["log_odds_chosen" if objective == "orpo" else "rewards/margins"][0]
    assert step.metrics["margin/preference"] == pytest.approx(margin, abs=1e-4)
    assert step.metrics["accuracy/preference"] == pytest.approx(theirs["rewards/accuracies"][0])
    if objective != "dpo":  # whose log-probabilities TRL sums, and does not average
        assert step.metrics["chosen_loss/preference"] == pytest.approx(-theirs["logps/chosen"][0], rel=1e-4)


def test_a_run_that_ruins_the_chosen_answers_gets_a_verdict(job, tmp_path):
    def codes(rate):
        changes = {"method": "full", "rank": 16, "learning_rate": rate, "eval_fraction": 0.25}
        return [each["code"] for each in loraworks.train(job | changes, tmp_path / str(rate))["verdicts"]]

    assert "chosen_answers_unlikely" in codes(0.2)
    assert "chosen_answers_unlikely" not in codes(1e-4)


@pytest.mark.slow
def test_orpo_can_leave_the_prompt_out_of_its_next_token_loss(job):
    with (
        ready(job | {"objective": "orpo", "orpo_prompt_loss": False}) as orpo,
        ready(job | {"columns": {"completion": "chosen"}}) as chosen,
    ):
        assert orpo.step().metrics["loss/next_token"] == pytest.approx(chosen.step().loss)


def test_an_answer_that_is_certain_or_missing_has_finite_odds():
    losses = torch.zeros(1, requires_grad=True)
    output = ForwardOutput(losses, None, None, [], losses.device)
    loss = OddsRatio(0.1).sums(output, [Example(0, np.arange(4), np.arange(4))])["loss"]
    assert loss.isfinite() and torch.autograd.grad(loss, losses)[0].isfinite()


def test_the_reference_is_worked_out_once_even_over_a_pause_and_a_longer_run(job, tmp_path):
    job = job | {"batch_size": 2, "lr_scheduler": "constant", "eval_fraction": 0.2, "max_steps": 12}
    report = loraworks.train(job, tmp_path / "unbroken")
    assert tiny.losses(tmp_path / "unbroken")[0] == pytest.approx(math.log(2), 1e-5)
    assert report["spec"]["objective"] == "dpo"
    assert report["held_out_after"]["margin/preference"] > 0

    loraworks.train(job | {"max_steps": 2}, tmp_path / "run")
    with pytest.raises(Stopped):
        train_with(
            job,
            tmp_path / "run",
            lambda now: "pause" if now.current_step == 7 else None,
            resume=True,
        )
    loraworks.train(job, tmp_path / "run", resume=True)
    log = (tmp_path / "run/train.log").read_text()
    assert (log.count("log-probabilities of 6 pairs"), log.count("the reference")) == (2, 2)
    torch.testing.assert_close(
        tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"), rtol=1e-2, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_a_paused_run_without_a_reference_ends_as_an_unbroken_one(job, tmp_path, objective):
    job = job | {"objective": objective, "batch_size": 4, "max_steps": 4, "eval_fraction": 0, "dropout": 0.1}
    loraworks.train(job, tmp_path / "unbroken")
    with pytest.raises(Stopped):
        train_with(job, tmp_path / "run", lambda now: "pause" if now.current_step == 2 else None)
    loraworks.train(job, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))


def test_the_chosen_answers_can_be_learnt_beside_dpo_or_alone(job, tmp_path):
    with (
        ready(job | {"next_token_weight": 0.5}) as both,
        ready(job | {"columns": {"completion": "chosen"}}) as alone,
    ):
        assert both.step().loss == pytest.approx(math.log(2) + 0.5 * alone.step().loss)


@pytest.mark.parametrize(
    ("pairs", "changes", "message"),
    [
        (True, {"objective": "sft"}, r"pairs\.jsonl has chosen and rejected .* columns\.completion=chosen"),
        (False, {"objective": "dpo"}, r"chat\.jsonl has answers or text .* Set objective to sft"),
        (True, {"objective": "sft", "dpo_beta": 1}, "dpo_beta applies to objective=dpo, not sft"),
        (True, {"simpo_gamma": 1}, "the objective is dpo. Set objective=simpo"),
        (True, {"objective": "ppo"}, "objective should be 'auto', 'sft'"),
    ],
)
def test_an_objective_that_does_not_suit_the_job_is_refused(job, settings, tmp_path, pairs, changes, message):
    with pytest.raises(InputError, match=message):
        loraworks.train((job if pairs else settings) | changes, tmp_path)


def test_pairs_do_not_mix_with_other_rows(job, dataset, tmp_path):
    mix = {"dataset_path": None, "datasets": [{"path": job["dataset_path"]}, {"path": dataset}]}
    with pytest.raises(
        DataError, match=r"pairs of pairs\.jsonl cannot be trained together with .*chat\.jsonl"
    ):
        loraworks.train(job | mix, tmp_path)
