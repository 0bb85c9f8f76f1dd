import math
import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import loraworks
from loraworks import DataError
from loraworks.errors import InputError
from loraworks.ipc.progress import Stopped
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready
from tests.support.templates import CHATML
from tests.support.training import train_with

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


@pytest.mark.parametrize(("fast_path", "tokens"), [(True, 9999), (True, 1), (False, 200)])
def test_loss_gradients_and_margins_equal_trl(job, tmp_path, fast_path, tokens):
    tokenizer = AutoTokenizer.from_pretrained(job["base_model"])
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(job["base_model"]),
        LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"),
    )
    # TRL would also train the newline after an answer's terminator.
    tokenizer.chat_template = CHATML.replace("<|im_end|>\n", "<|im_end|>")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": role, "content": pair[name]}] for name, role in roles.items()} for pair in PAIRS]
    options = {
        "beta": 0.3,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
    }
    trl = DPOTrainer(
        model,
        args=DPOConfig(tmp_path, **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )

    changes = {"dpo_beta": 0.3, "fast_path": fast_path, "chat_template": tokenizer.chat_template}
    with ready(job | changes, tokens) as ours:
        ours.shake(0.01)
        parameters, step = copy_into(model, ours.task), ours.step()
        pairs = ours.task.batching.examples(range(len(PAIRS)))
        assert (ours.task.batching.cost(pairs[:1]) < len(pairs[0].ids) - 10) == ours.fast.used == fast_path
    loss = trl.compute_loss(model.train(), trl.data_collator(list(trl.train_dataset)))
    assert_agrees(step, loss, parameters, 1e-3)
    theirs = trl._metrics["train"]
    assert step.metrics["margin/preference"] == pytest.approx(theirs["rewards/margins"][0], abs=1e-4)
    assert step.metrics["accuracy/preference"] == pytest.approx(theirs["rewards/accuracies"][0])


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
