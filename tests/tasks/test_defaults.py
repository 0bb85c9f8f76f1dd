"""What `auto` becomes, and what overrides it."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

import loraworks
from benchmarks.defaults import Trainer
from loraworks import Spec
from loraworks.formats.checkpoint import RunIdentity
from loraworks.ipc.progress import Stopped
from loraworks.spec.objectives import OBJECTIVES
from loraworks.tasks import defaults
from loraworks.tasks.defaults import TextJob, text_defaults, with_defaults
from tests.support import tiny
from tests.support.training import train_with

BASE = {"base_model": "a/b", "dataset_path": "rows.jsonl", "objective": "sft"}


def resolved(width=576, examples=800, per_step=8, outputs=0, held_out=0, resumed=None, **settings):
    spec = Spec.parse(BASE | settings)
    job = TextJob(spec, width, examples, held_out, examples, per_step, outputs > 0, outputs)
    return with_defaults(spec, text_defaults(job), resumed)


def test_every_objective_has_a_rule():
    assert defaults.RULES.keys() == OBJECTIVES.keys()


@pytest.mark.parametrize(
    ("change", "cause", "is_lower"),
    [
        ({"method": "full"}, "full fine-tuning", True),
        ({"width": 4096}, "hidden size of 4,096", True),
        ({"max_steps": 50_000}, "50,000 steps", True),
        ({"max_steps": 20}, "20 steps", False),
        ({"per_step": 64}, "64 examples in a step", False),
        ({"objective": "dpo"}, "objective=dpo", True),
    ],
)
def test_the_learning_rate_follows_the_job_and_its_reason_names_the_cause(change, cause, is_lower):
    (usual, _), (spec, used) = resolved(max_steps=100), resolved(**{"max_steps": 100} | change)
    assert spec.learning_rate != usual.learning_rate
    assert (spec.learning_rate < usual.learning_rate) == is_lower
    assert cause in next(each.reason for each in used if each.setting == "learning_rate")


def test_a_large_dataset_gets_one_epoch():
    assert resolved(examples=10**6)[0].num_epochs == 1 < resolved(examples=40)[0].num_epochs


@pytest.mark.parametrize(
    ("given", "warmup_steps", "listed"),
    [
        ({}, 10, "batch_size learning_rate warmup_ratio"),
        ({"warmup_steps": 0}, 0, "batch_size learning_rate"),
        ({"warmup_steps": 3}, 3, "batch_size learning_rate"),
        ({"warmup_ratio": 0, "batch_size": 8}, 0, "learning_rate"),
        ({"learning_rate": 2e-4}, 0, "batch_size warmup_ratio"),
        ({"learning_rate": 2e-4, "warmup_ratio": 0.5}, 50, "batch_size"),
    ],
)
def test_an_explicit_setting_wins_also_once_it_is_stored(given, warmup_steps, listed):
    spec, used = resolved(**Spec.parse(BASE | given | {"max_steps": 100}).to_stored())
    assert {name: getattr(spec, name) for name in given} == given
    assert (spec.warmup_length(100), [each.setting for each in used]) == (warmup_steps, listed.split())


def test_a_change_to_a_stored_spec_turns_the_warmup_off_and_on_again():
    off = Spec.parse(Spec.overlay(Spec.parse(BASE).to_stored(), {"warmup_steps": 0}))
    on = Spec.parse(Spec.overlay(off.to_stored(), {"warmup_ratio": None}))
    assert (off.warmup_ratio, on.warmup_ratio) == (0, "auto")


@pytest.mark.parametrize(
    ("change", "epochs", "selects"),
    [
        ({}, 6, True),
        ({"learning_rate": 1e-4}, 6, True),
        ({"examples": 600}, 4, True),
        ({"examples": 2000}, 3, True),
        ({"examples": 10**6}, 1, False),
        ({"held_out": 9}, 3, False),
        ({"held_out": 5000}, 3, False),
        ({"num_epochs": 6}, 6, False),
        ({"max_steps": 100}, 3, False),
        ({"load_best_model_at_end": False}, 3, False),
        ({"load_best_model_at_end": "no"}, 3, False),
        ({"select_best_epoch": False}, 3, False),
        ({"eval_steps": 5}, 6, True),
        ({"eval_steps": 500}, 3, False),
        ({"objective": "dpo"}, 3, False),
        ({"defaults_version": 1}, 3, False),
    ],
)
def test_a_small_dataset_gets_more_epochs_only_if_the_best_one_is_exported(change, epochs, selects):
    spec, _ = resolved(**{"examples": 200, "held_out": 20} | change)
    assert (spec.num_epochs, spec.load_best_model_at_end) == (epochs, selects)


@pytest.mark.parametrize(
    ("began", "now", "epochs", "selects"),
    [
        ({}, {}, 6, True),
        ({}, {"num_epochs": 20}, 20, False),
        ({}, {"select_best_epoch": False}, 6, False),
        ({"num_epochs": 2}, {}, 6, True),
        ({"select_best_epoch": False}, {}, 3, False),
    ],
)
def test_a_resumed_run_exports_its_best_epoch_only_if_its_length_is_still_automatic(
    began, now, epochs, selects
):
    data = {"examples": 200, "held_out": 20}
    identity = RunIdentity.model_construct(auto_settings=resolved(**data | began)[1])
    spec, _ = resolved(resumed=identity, **data | now)
    assert (spec.num_epochs, spec.load_best_model_at_end) == (epochs, selects)


def test_a_stored_spec_remembers_whether_the_last_step_was_asked_for():
    stored = Spec.parse(Spec.parse(BASE).to_stored()).to_stored()
    off = Spec.parse(Spec.overlay(stored, {"load_best_model_at_end": False}))
    renamed = Spec.parse(Spec.overlay(off.to_stored(), {"name": "other"}))
    on = Spec.parse(Spec.overlay(off.to_stored(), {"select_best_epoch": None}))
    found = [stored["select_best_epoch"], *(each.select_best_epoch for each in (off, renamed, on))]
    assert found == [True, False, False, True]


def test_a_run_that_overfits_exports_its_best_epoch_and_says_so(job, tmp_path):
    job = job | {"method": "full", "learning_rate": 0.01}
    for name, answer in {"dataset_path": "yes", "eval_dataset_path": "no, never, not at all"}.items():
        rows = [{"prompt": f"Is it {number}?", "completion": answer} for number in range(12)]
        job[name] = tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    job = {name: value for name, value in job.items() if name not in ("rank", "batch_size", "eval_steps")}
    report = loraworks.train(job, tmp_path / "run")
    lines = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")
    held_out = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    assert list(held_out) == list({line["epoch"]: line["step"] for line in lines}.values())
    assert report["exported_step"] == min(held_out, key=held_out.get) < report["steps"]
    assert any(f"Step {report['exported_step']} of {report['steps']}" in note for note in report["notes"])

    with ExitStack() as stack:
        in_benchmark = Trainer("tiny", job, tmp_path / "results.jsonl", stack).held_out(
            {"seed": report["spec"]["seed"]}
        )
    assert in_benchmark["loss"] == pytest.approx(report["eval_loss_after"], rel=1e-4)


def test_heads_alone_get_gentler_steps_and_more_epochs_on_less_data():
    small, large = (resolved(examples=examples, outputs=77)[0] for examples in (300, 10_000))
    assert small.learning_rate < large.learning_rate and small.batch_size < large.batch_size
    assert small.num_epochs > large.num_epochs


def test_a_head_gets_a_low_rate_if_it_is_fitted_and_a_high_one_if_it_cannot_be():
    fitted, random = (resolved(outputs=outputs)[0] for outputs in (77, 5000))
    assert fitted.heads_learning_rate < fitted.learning_rate < random.heads_learning_rate
    assert resolved(outputs=77, learning_rate=0.01)[0].heads_learning_rate is None
    assert resolved(outputs=77, heads_learning_rate=0.5)[0].heads_learning_rate == 0.5
    assert resolved(outputs=77, defaults_version=1)[0].heads_learning_rate is None


def test_version_1_has_the_first_releases_values():
    spec, _ = resolved(defaults_version=1, method="full", width=4096)
    assert (spec.learning_rate, spec.num_epochs, spec.warmup_ratio) == (2e-4, 3, 0)


@pytest.fixture(scope="module")
def job(settings):
    return {name: value for name, value in settings.items() if name not in ("learning_rate", "max_steps")}


def test_a_run_reports_its_values_and_keeps_them_when_it_resumes_under_other_rules(
    job, tmp_path, monkeypatch
):
    report = loraworks.train(job, tmp_path / "unbroken")
    listed = {each["setting"]: each["value"] for each in report["auto_settings"]}
    assert listed == {name: report["spec"][name] for name in ("num_epochs", "learning_rate", "warmup_ratio")}
    rates = [line["learning_rate"] for line in tiny.read_jsonl(tmp_path / "unbroken/metrics.jsonl")]
    assert (rates[0], max(rates), len(rates)) == (0, listed["learning_rate"], 5 * listed["num_epochs"])
    measured = json.loads((tmp_path / "unbroken/plan.json").read_text())
    estimated = loraworks.plan(job, device_memory="8GiB")
    assert measured["auto_settings"] == estimated["auto_settings"] == report["auto_settings"]

    with pytest.raises(Stopped):
        train_with(job, tmp_path / "paused", lambda progress: "pause" if progress.current_step == 3 else None)
    other = replace(defaults.RULES["sft"], learning_rate=0.1, epochs=1, warmup_ratio=0.5)
    monkeypatch.setitem(defaults.RULES, "sft", other)
    resumed = loraworks.train(job, tmp_path / "paused", resume=True)
    assert resumed["auto_settings"] == report["auto_settings"]
    assert tiny.same_tensors(tiny.adapter(tmp_path / "paused"), tiny.adapter(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("kind", "long_column", "rate"),
    [("llama", "prompt", 3e-3), ("llama", "completion", 1.5e-3), ("t5", "completion", 3e-3)],
)
def test_a_short_run_gets_a_higher_rate_unless_a_decoder_learns_long_answers(
    kind, long_column, rate, tmp_path
):
    rows = [{"prompt": f"Is it {n}?", "completion": "yes"} | {long_column: f"{n} " * 60} for n in range(8)]
    job = {
        "base_model": tiny.save_model(tmp_path / "model", kind),
        "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
    }
    planned = loraworks.plan(job, device_memory="8GiB")["auto_settings"]
    assert next(each["value"] for each in planned if each["setting"] == "learning_rate") == rate


@pytest.mark.parametrize(("words", "rate"), [(30, 1e-4), (60, 5e-5)])
def test_a_pairs_two_answers_do_not_count_as_one_long_answer(job, words, rate, tmp_path):
    answers = {"chosen": " ".join(["tea"] * words), "rejected": " ".join(["bun"] * words)}
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Is it {n}?"} | answers for n in range(8)])
    settings = {"base_model": job["base_model"], "dataset_path": rows, "objective": "simpo"}
    planned = loraworks.plan(settings, device_memory="8GiB")["auto_settings"]
    assert next(each["value"] for each in planned if each["setting"] == "learning_rate") == rate


def test_the_command_says_what_auto_became(job, command, tmp_path):
    (config := tmp_path / "job.yaml").write_text(json.dumps(job | {"method": "full", "rank": 16}))
    shown = " ".join(command("plan", config, "--device-memory", "8GiB").out.split())
    assert "learning_rate auto is" in shown
    assert "times 0.1 for full fine-tuning" in shown


def test_the_benchmarks_second_run_on_a_loaded_model_equals_a_run_of_its_own(job, tmp_path):
    job = job | {"num_epochs": 1, "dropout": 0.1}
    schedule, results = {"learning_rate": 0.01, "warmup_ratio": 0.4}, tmp_path / "results.jsonl"
    report = loraworks.train(job | schedule, tmp_path / "run")
    with ExitStack() as stack:
        trainer = Trainer("tiny", job, results, stack)
        runs = [{"learning_rate": 0.1}, schedule, None, schedule]
        _, after, before, again = (trainer.held_out(each)["loss"] for each in runs)
    assert (before, after) == pytest.approx((report["eval_loss_before"], report["eval_loss_after"]), rel=1e-5)
    assert (again, len(tiny.read_jsonl(results))) == (after, 3)


def test_a_small_weighted_mix_is_evaluated_after_each_of_its_own_epochs(job, tmp_path):
    def rows(name, count):
        made = [{"prompt": f"Is {name} {number}?", "completion": "yes"} for number in range(count)]
        return tiny.write_jsonl(tmp_path / f"{name}.jsonl", made)

    # Equal weights give each dataset 32 of the 65 examples, so an epoch has 16 steps of 4 and not 17.
    mix = [{"path": rows("a", 40), "weight": 1}, {"path": rows("b", 25), "weight": 1}]
    settings = {"base_model": job["base_model"], "datasets": mix, "eval_dataset_path": rows("c", 10)}
    report = loraworks.train(settings, tmp_path / "run")
    lines = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")
    assert report["steps"] == 96
    assert [line["step"] for line in lines if "eval_loss" in line] == [16, 32, 48, 64, 80, 96]
