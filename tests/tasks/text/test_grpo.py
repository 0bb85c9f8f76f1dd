"""GRPO on tiny models. Their answers are noise, so the graders reward what noise sometimes has."""

import json
import random
from collections import Counter

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import loraworks
from loraworks.errors import GraderError, InputError
from loraworks.generation.generator import Generator
from loraworks.grading.samples import Grade
from loraworks.ipc.progress import Stopped
from loraworks.tasks.text.objectives.grpo import advantages
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready
from tests.support.training import train_with

rng = random.Random(0)
ROWS = [{"prompt": tiny.sentence(rng, 4), "letter": "et~"[n % 3] * (1 + 9 * (n % 3 == 2))} for n in range(6)]
HAS_LETTER = {"type": "string_check", "operation": "like", "reference": "{{item.letter}}"}


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    """A third of the prompts ask for what no answer has. Answers end at any of 30 tokens, or at the limit."""
    folder = tmp_path_factory.mktemp("grpo")
    return settings | {
        "base_model": tiny.save_model(folder / "model", eos_token_id=[4, *range(200, 229)]),
        "dataset_path": tiny.write_jsonl(folder / "prompts.jsonl", ROWS),
        "grader": HAS_LETTER,
        "num_generations": 4,
        "max_completion_tokens": 10,
        "batch_size": 2,
        "max_steps": 4,
        "eval_fraction": 0,
    }


def sampled_groups(ours, numbers, step=1, cache_bytes=2**24):
    with ours.task.sampler.sampling(numbers, step, cache_bytes) as sampling:
        while sampling.is_busy:
            sampling.advance()
        return sampling.groups()


def sampled(ours, numbers, **options):
    """Return each prompt's answers, as lists of tokens."""
    return [[answer.tokens for answer in group.answers] for group in sampled_groups(ours, numbers, **options)]


def trl_trainer(job, answers, output, **options):
    """Return TRL's trainer, which is handed these answers in place of sampling its own."""
    tokenizer = AutoTokenizer.from_pretrained(job["base_model"])
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(job["base_model"]),
        LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"),
    )

    def rollout(prompts, trainer):
        ids = [
            tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in prompts
        ]
        return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None}

    def has_letter(completion_ids, letter, **others):
        stops = {*job_stops(job), *tokenizer.all_special_ids}
        texts = (tokenizer.decode([t for t in ids if t not in stops], True) for ids in completion_ids)
        return [float(wanted in text) for wanted, text in zip(letter, texts, strict=True)]

    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = GRPOConfig(output, num_generations=4, per_device_train_batch_size=24, **plain, **options)
    trainer = GRPOTrainer(
        model, has_letter, settings, Dataset.from_list(rows), processing_class=tokenizer, rollout_func=rollout
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer, [dict(row) for row in rows for _ in range(4)]


def job_stops(job):
    return AutoModelForCausalLM.from_pretrained(job["base_model"]).generation_config.eos_token_id


@pytest.mark.parametrize(
    ("changes", "tokens", "checkpointed"),
    [
        ({}, 9999, 0),
        ({"kl_weight": 0.5, "temperature": 0.7}, 60, 2),
        pytest.param(
            {"kl_weight": 0.5, "temperature": 1.3, "fast_path": False}, 200, 0, marks=pytest.mark.slow
        ),
    ],
    ids=["defaults", "kl", "plain"],
)
def test_loss_gradients_and_metrics_equal_trl(job, tmp_path, monkeypatch, changes, tokens, checkpointed):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    with ready(job | changes, tokens, checkpointed) as ours:
        ours.shake(0.01)
        answers = [answer for group in sampled(ours, range(6)) for answer in group]
        options = {"beta": changes.get("kl_weight", 0), "temperature": changes.get("temperature", 1)}
        trl, inputs = trl_trainer(job, answers, tmp_path, **options)
        parameters, step = copy_into(trl.model, ours.task), ours.step()
        assert ours.fast.used == changes.get("fast_path", True)
    loss = trl.compute_loss(trl.model.train(), trl._generate_and_score_completions(inputs))
    assert_agrees(step, loss, parameters, 1e-3)

    names = {"reward": "reward", "no_signal_share": "frac_reward_zero_std", "entropy": "entropy"}
    names |= {"completion_length": "completions/mean_length"} | ({"loss/kl": "kl"} if changes else {})
    theirs = {name: trl._metrics["train"][other][0] for name, other in names.items()}
    assert {name: step.metrics[name] for name in names} == pytest.approx(theirs, rel=1e-3)
    assert 0 < step.metrics["no_signal_share"] < 1
    stops = job_stops(job)
    assert 0 < step.metrics["truncated_share"] == sum(each[-1] not in stops for each in answers) / 24 < 1


def test_a_group_shares_its_prompt_and_one_with_equal_rewards_is_not_trained(job):
    with ready(job, 9999) as ours:
        prompts, groups = ours.task.batching.examples(range(6)), sampled(ours, range(6))
        read = Counter()
        ours.task.model.get_input_embeddings().register_forward_pre_hook(
            lambda module, inputs: read.update({torch.is_grad_enabled(): inputs[0].numel()})
        )
        step = ours.step()
    with_signal = round(6 * (1 - step.metrics["no_signal_share"]))
    longest, answers = max(len(prompt.ids) for prompt in prompts), sum(len(a) for g in groups for a in g)
    assert read[False] <= 6 * longest + 1.2 * answers < 4 * sum(len(prompt.ids) for prompt in prompts)
    assert 0 < read[True] <= with_signal * (longest + 4 * 10)


def test_answers_follow_from_the_step_the_prompt_and_the_place_in_the_group(job):
    with ready(job) as ours:
        together = sampled(ours, [0, 1, 2])
        assert sampled(ours, [2, 0], cache_bytes=1) == [together[2], together[0]]  # one answer at a time
        assert len({tuple(answer) for group in together for answer in group}) == 12
        assert sampled(ours, [0], step=2) != together[:1]
    with ready(job | {"num_generations": 2}) as fewer:
        assert sampled(fewer, [1]) == [together[1][:2]]


def test_no_split_changes_a_step(job):
    with ready(job | {"dropout": 0.2}, 9999) as whole, ready(job | {"dropout": 0.2}, 1, 2) as split:
        whole.shake(), split.shake()
        one, other = whole.step(), split.step()
    assert other.metrics == one.metrics
    assert other.loss == pytest.approx(one.loss, rel=1e-5)
    torch.testing.assert_close(other.gradients, one.gradients, rtol=1e-4, atol=1e-6)


def test_equal_rewards_have_no_advantage_even_where_their_mean_is_rounded():
    assert advantages([0.1] * 7) == [0] * 7
    assert advantages([1e300, -1e300]) == pytest.approx([0.5**0.5, -(0.5**0.5)])


def test_an_answer_that_cannot_be_graded_is_never_preferred(job):
    with ready(job) as ours:
        sampler, (group,) = ours.task.sampler, sampled_groups(ours, [0])
        for answer, reward in zip(group.answers, (-1, -3, -3, 0), strict=True):
            answer.grade = Grade(reward, error=None if reward else "It raised.")
        found = [example.extras["advantage"] for example in sampler.examples([group])]
    assert found == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-3)


def files(output):
    timeless = [
        line | {"seconds": 0, "memory_bytes": 0} for line in tiny.read_jsonl(output / "metrics.jsonl")
    ]
    return timeless, tiny.read_jsonl(output / "graded_answers.jsonl")


@pytest.mark.slow
def test_a_stop_is_obeyed_while_sampling_and_the_run_ends_as_an_unbroken_one(job, tmp_path, monkeypatch):
    job = job | {"kl_weight": 0.1, "eval_fraction": 0.3, "eval_steps": 2, "load_best_model_at_end": True}
    loraworks.train(job, tmp_path / "unbroken")
    passes, seen, step = [], [], Generator.step
    monkeypatch.setattr(Generator, "step", lambda self: (passes.append(seen[-1]), step(self))[1])

    def stop_after_three_tokens(request, moment):
        def answer(progress):
            seen.append((progress.phase, progress.current_step))
            return request if passes.count(moment) == 3 else None

        passes.clear()
        with pytest.raises(Stopped, match=request):
            train_with(job, tmp_path / "run", answer, resume=(tmp_path / "run").exists())
        assert (passes.count(moment), passes[-1]) == (3, moment)

    stop_after_three_tokens("pause", ("training", 1))
    stop_after_three_tokens("pause", ("evaluating", 1))  # that of step 2, which has been taken and is kept
    assert (tmp_path / "run/checkpoints/step-000002").exists()
    stop_after_three_tokens("cancel", ("training", 2))
    stop_after_three_tokens("pause", ("evaluating", 3))
    with (tmp_path / "run/graded_answers.jsonl").open("a") as file:  # as if it had gone on, and been killed
        file.write('{"format_version": 1, "step": 5}\n{"format_version": 1, "st')
    loraworks.train(job, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))
    assert files(tmp_path / "run") == files(tmp_path / "unbroken")


@pytest.mark.parametrize("precision", ["no", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_run_whose_groups_never_differ_stops_early_and_says_why(job, tmp_path, precision):
    never = HAS_LETTER | {"reference": "no answer has this"}
    changes = {"grader": never, "max_steps": 99, "batch_size": 4, "num_generations": 64}
    report = loraworks.train(
        job | changes | {"max_completion_tokens": 1, "mixed_precision": precision}, tmp_path
    )
    assert (report["steps"], report["stopped_early"], report["skipped_steps"]) == (2, True, 0)
    no_signal, truncated = report["verdicts"]
    assert (no_signal["code"], truncated["settings"]) == ("no_reward_signal", {"max_completion_tokens": 2})
    assert "same reward, 0 on average. It stopped at step 2 of 99" in no_signal["message"]


@pytest.mark.slow
def test_it_learns_and_reports_rewards_and_answers(job, tmp_path):
    rows = [{"prompt": tiny.sentence(rng, 4), "id": n} for n in range(80)]
    grader = {
        "type": "multi",
        "graders": {
            "word": {"type": "pattern", "pattern": "|".join(tiny.WORDS[:6])},
            "any": HAS_LETTER | {"reference": "e"},
        },
        "calculate_output": "word + any / 10",
    }
    changes = {"dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "grader": grader}
    changes |= {"max_steps": 30, "batch_size": 6, "num_generations": 8, "max_completion_tokens": 4}
    report = loraworks.train(job | changes | {"eval_fraction": 0.25}, tmp_path / "run")
    before, after = report["held_out_before"], report["held_out_after"]
    assert report["held_out_intervals_after"]["reward"][0] > 2 * before["reward"] > 0
    assert after["reward"] == pytest.approx(after["reward/word"] + after["reward/any"] / 10)
    assert (report["spec"]["objective"], report["eval_loss_after"]) == ("grpo", -after["reward"])
    assert "only a grader can read them: id" in " ".join(report["notes"])
    assert {each["code"] for each in report["verdicts"]} <= {"answers_truncated", "still_improving"}

    lines, groups = files(tmp_path / "run")
    assert len([line for line in lines if "eval_reward" in line]) >= 3
    assert [group["step"] for group in groups] == list(range(1, 31))
    for group in groups:
        assert rows[group["row"]]["prompt"] in group["prompt"]
        rewards = [answer["reward"] for answer in group["answers"]]
        assert (len(rewards), rewards) == (4, sorted(rewards, reverse=True))
        assert all(answer["parts"]["any"] == ("e" in answer["text"]) for answer in group["answers"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"temperature": 0.5, "kl_weight": 0.1}),
        ("mixtral", {}),
        ("llama", {"method": "full", "rank": 16, "kl_weight": 0.1, "mixed_precision": "bf16"}),
        ("llama", {"use_dora": True, "new_tokens": ["sorry"], "kl_weight": 0.1, "sample_prompts": ["tea"]}),
        ("llama", {"quantization": "4bit", "micro_batch_tokens": "auto"}),
    ],
    ids=str,
)
def test_it_goes_with_other_models_and_methods(job, tmp_path, kind, changes):
    model = tiny.save_model(tmp_path / "model", kind)
    report = loraworks.train(job | changes | {"base_model": model, "max_steps": 3}, tmp_path / "run")
    lines, _ = files(tmp_path / "run")
    assert report["export_check"]["passed"]
    assert any(line["grad_norm"] for line in lines)
    if "kl_weight" in changes:  # the reference is the model of step 1, and stays so
        assert lines[0]["loss/kl"] == pytest.approx(0, abs=1e-6)
        assert lines[-1]["loss/kl"] > 1e-5


@pytest.mark.slow
def test_sampling_that_runs_out_of_memory_starts_again_with_a_smaller_cache(job, tmp_path, monkeypatch):
    roomy = loraworks.train(job, tmp_path / "roomy")
    steps, step = [], Generator.step

    def fail_once(self):
        if steps.count(2) == 4:
            steps.append(2)
            raise torch.OutOfMemoryError
        return step(self)

    monkeypatch.setattr(Generator, "step", fail_once)
    tight = train_with(job, tmp_path / "tight", lambda progress: steps.append(progress.current_step))
    assert tight["out_of_memory_recoveries"] == 1
    assert tight["plan"]["kv_cache_bytes"] == roomy["plan"]["kv_cache_bytes"] // 2
    assert tiny.same_tensors(tiny.adapter(tmp_path / "tight"), tiny.adapter(tmp_path / "roomy"))


@pytest.mark.slow
def test_the_cache_is_in_the_plan_and_shrinks_to_fit(job):
    job = job | {"batch_size": 6, "num_generations": 32, "max_completion_tokens": 4000}
    # Keys and values, of 2 layers with 2 heads of 8, in fp32.
    held = 6 * 32 * 4000 * 2 * 2 * 2 * 8 * 4
    roomy = loraworks.plan(job, device_memory="80GiB")
    assert 2 * held < roomy["kv_cache_bytes"] == roomy["memory_by_part"]["kv_cache"] < 3 * held
    limit = roomy["peak_memory_bytes"] - held
    tight = loraworks.plan(job, device_memory=limit)
    assert tight["fits"]
    assert tight["kv_cache_bytes"] < roomy["kv_cache_bytes"] - held
    measured = loraworks.plan(job | {"micro_batch_tokens": 1})
    assert measured["kv_cache_bytes"] == roomy["kv_cache_bytes"]
    tight = loraworks.plan(job | {"memory_limit": measured["peak_memory_bytes"] - held // 2})
    assert (tight["fits"], "take turns" in tight["reason"]) == (True, True)


@pytest.mark.slow
def test_a_callers_function_gets_each_row_and_its_failures_are_counted(job, tmp_path):
    def every_third_fails(sample, item):
        seen.append(item)
        return 1 / (len(seen) % 3) * len(sample["output_text"])

    seen, job = [], {name: value for name, value in job.items() if name != "grader"}
    report = loraworks.train(job | {"max_steps": 3}, tmp_path / "some", grader=every_third_fails)
    assert Counter(map(json.dumps, seen)) == dict.fromkeys(map(json.dumps, ROWS), 4)
    assert sum(line["ungraded_share"] for line in files(tmp_path / "some")[0]) == pytest.approx(1)
    assert "8 of 24 answers could not be graded" in " ".join(report["notes"])
    with pytest.raises(GraderError, match="64 of the last 64 answers"):
        loraworks.train(job | {"max_steps": 20}, tmp_path / "all", grader=lambda sample, item: float("nan"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"grader": HAS_LETTER | {"reference": "{{item.leter}}"}},
            r'line 1: .* no column "leter"\. Did you mean',
        ),
        ({"grader": {"type": "number", "reference": "{{item.letter}}"}}, r"line \d: .* has no number"),
        ({"grader": None, "objective": "grpo"}, "grader is missing"),
        ({"objective": "sft"}, "grader applies to objective=grpo"),
        ({"next_token_weight": 1}, "next_token_weight cannot go with GRPO"),
        ({"columns": {"completion": "letter"}}, r"columns\.completion cannot go with GRPO"),
        ({"parallelism": "fsdp"}, "cannot be fsdp with GRPO"),
        ({"batch_size": "auto", "batch_tokens": 99}, "batch_tokens cannot go with GRPO"),
        ({"num_generations": 1}, "num_generations should be greater than or equal to 2"),
        ({"max_seq_length": 8}, "no room for an answer within max_seq_length: 6"),
    ],
    ids=str,
)
def test_a_job_that_cannot_work_is_refused_before_training(job, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        loraworks.train(job | changes, tmp_path)
