import json
from pathlib import Path

import pytest
import yaml

import loraworks
from loraworks.errors import ConflictError, DataError, SpecError
from loraworks.ipc.progress import Stopped
from loraworks.jobs.local_sweep import run_sweep
from loraworks.run import training
from loraworks.spec.sweep import SweepSpec
from loraworks.tasks.text import builder
from tests.support import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def job(settings):
    return settings | {"max_steps": 4, "eval_steps": 1}


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def test_the_command_names_the_best_trial_and_each_equals_its_run_alone(job, command, tmp_path, monkeypatch):
    loads, plans = counted(monkeypatch, builder, "load_base"), counted(monkeypatch, training, "measure_plan")
    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"micro_batch_tokens": "auto"}))
    arguments = "sweep", config, "--vary", "learning_rate=1e-5,3e-3,1e-2", "--output", tmp_path / "sweep"
    result = command(*arguments)
    assert result.status == 0, result.err
    assert (len(loads), len(plans)) == (1, 1)

    stored = json.loads((tmp_path / "sweep/sweep.json").read_text())
    outcomes = [(trial["settings"]["learning_rate"], trial["status"]) for trial in stored["trials"]]
    assert outcomes == [(3e-3, "pruned"), (1e-2, "completed"), (1e-5, "pruned")]
    assert stored["best"] == stored["trials"][1]
    assert "pruned at 25%" in result.out and "The best is trial 2: --set learning_rate=0.01" in result.out
    assert "0.01, is the highest that was tried" in result.out
    assert len(tiny.losses(tmp_path / "sweep/trial-003")) == 1
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("sweep/*/data_report.json"))]
    assert all(each["held_out_rows"] == reports[0]["held_out_rows"] for each in reports)
    assert all(each["datasets"][0]["from_cache"] for each in reports[1:])

    alone = loraworks.train(
        yaml.safe_load(config.read_text()) | stored["best"]["settings"], tmp_path / "alone"
    )
    assert alone["eval_loss_after"] == stored["best"]["eval_loss"]
    assert tiny.same_tensors(tiny.adapter(tmp_path / "alone"), tiny.adapter(tmp_path / "sweep/trial-002"))
    again = command(*arguments)
    assert again.status == 2 and "already holds a sweep" in again.err
    assert "a number at each end" in command("sweep", config, "--vary", "rank=8..", "--output", tmp_path).err


def test_a_sweep_that_is_stopped_goes_on_and_a_failed_trial_does_not_end_it(job, tmp_path):
    space = {"target_modules": [["nothing"], ["q_proj"]]}
    sweep = SweepSpec.parse({"spec": job, "space": space})
    with pytest.raises(Stopped):
        run_sweep(sweep, tmp_path, on_progress=lambda now: "pause" if now.current_step == 3 else None)
    with pytest.raises(ConflictError, match="rank has changed"):
        run_sweep(SweepSpec.parse({"spec": job | {"rank": 2}, "space": space}), tmp_path, resume=True)
    failed, best = (report := run_sweep(sweep, tmp_path, resume=True)).trials
    assert failed.status == "failed" and "nothing" in failed.error_message
    assert report.best == best and [share for share, _ in best.curve] == [0.25, 0.5, 0.75, 1]
    assert "Going on from the checkpoint of step 3" in (tmp_path / "trial-002/train.log").read_text()


def test_a_sweep_that_is_resumed_without_pruning_finishes_the_trials_that_were_waiting(job, tmp_path):
    sweep = SweepSpec.parse({"spec": job, "space": {"learning_rate": [1e-5, 1e-2]}})
    with pytest.raises(Stopped):
        run_sweep(sweep, tmp_path, on_progress=lambda _: "pause" if any(tmp_path.glob("*-002")) else None)
    report = run_sweep(sweep.model_copy(update={"prune": False}), tmp_path, resume=True)
    assert [trial.status for trial in report.trials] == ["completed"] * 2


def test_a_grpo_trial_is_compared_by_minus_its_reward_and_equals_its_run_alone(job, tmp_path):
    rows = [{"prompt": f"tea {n}"} for n in range(12)]
    job |= {
        "dataset_path": tiny.write_jsonl(tmp_path / "prompts.jsonl", rows),
        "grader": {"type": "string_check", "operation": "like", "reference": "e"},
        "num_generations": 4,
        "max_completion_tokens": 3,
        "eval_fraction": 0.3,
        "eval_steps": 4,
        "batch_size": 3,
    }
    sweep = SweepSpec.parse({"spec": job, "space": {"learning_rate": [0.01, 0.02]}})
    best = run_sweep(sweep, tmp_path / "sweep").best
    alone = loraworks.train(job | best.settings, tmp_path / "alone")
    assert -best.eval_loss == alone["held_out_after"]["reward"] > 0
    assert tiny.same_tensors(tiny.adapter(tmp_path / "alone"), tiny.adapter(tmp_path / "sweep" / best.output))


def test_with_no_space_the_first_trial_is_the_job_itself_and_the_others_are_around_it(job, tmp_path):
    job |= {"learning_rate": "auto", "max_steps": 20, "eval_steps": 10, "batch_size": 2}
    sweep = SweepSpec.parse({"spec": job, "trials": 1})
    with pytest.raises(Stopped):
        run_sweep(sweep, tmp_path, on_progress=lambda now: "pause" if now.current_step == 1 else None)
    run_sweep(sweep, tmp_path, resume=True)
    first, second = run_sweep(sweep.model_copy(update={"trials": 2}), tmp_path, resume=True).trials
    for name, changes in (("auto", {}), ("explicit", first.settings)):
        alone = loraworks.train(job | changes, tmp_path / name)
        assert first.eval_loss == alone["eval_loss_after"]
        assert first.settings["learning_rate"] == alone["spec"]["learning_rate"]
    higher = pytest.approx(10**0.5 * first.settings["learning_rate"], rel=0.01)
    assert second.settings == first.settings | {"learning_rate": higher}
    # The early evaluations are the sweep's alone.
    assert [share for share, _ in first.curve] == [0.1, 0.35, 0.5, 1]
    lines = tiny.read_jsonl(tmp_path / "trial-001/metrics.jsonl")
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20]


def test_data_that_is_missing_or_has_changed_uses_up_no_trial(job, tmp_path):
    rows, file = Path(job["dataset_path"]).read_text().splitlines(keepends=True), tmp_path / "rows.jsonl"

    def sweep(trials, rows):
        file.write_text("".join(rows)) if rows else file.unlink()
        spec = job | {"dataset_path": str(file), "max_steps": 1}
        return run_sweep(SweepSpec.parse({"spec": spec, "trials": trials}), tmp_path / "sweep", resume=True)

    with pytest.raises(SpecError, match="too few examples"):
        sweep(1, rows[:2])
    sweep(1, rows)
    with pytest.raises(DataError):
        sweep(2, [])
    with pytest.raises(ConflictError, match="data has changed"):
        sweep(2, rows[1:])
    assert [trial.status for trial in sweep(2, rows).trials] == ["completed"] * 2


def test_a_trial_that_crashes_does_not_end_the_sweep(job, tmp_path):
    def crash_once(now):
        if now.current_step == 1 and not (tmp_path / "trial-002").exists():
            raise RuntimeError("The device is lost.")

    sweep = SweepSpec.parse({"spec": job | {"max_steps": 1}, "trials": 2})
    crashed, best = run_sweep(sweep, tmp_path, on_progress=crash_once).trials
    assert crashed.error_message == "It failed with RuntimeError: The device is lost."
    assert (crashed.status, best.status) == ("failed", "completed")


def test_trials_share_the_reference_of_dpo_and_equal_their_runs_alone(job, tmp_path):
    rows = [{"prompt": f"{n} tea", "chosen": "dog " * (1 + n % 3), "rejected": "tea"} for n in range(20)]
    job |= {"dataset_path": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), "max_steps": 2}
    second = run_sweep(SweepSpec.parse({"spec": job, "trials": 2, "prune": False}), tmp_path).trials[1]
    logs = [path.read_text() for path in sorted(tmp_path.glob("trial-*/train.log"))]
    assert ["Computing the reference" in log for log in logs] == [True, False]
    assert loraworks.train(job | second.settings, tmp_path / "alone")["eval_loss_after"] == second.eval_loss


def test_a_fault_that_every_trial_would_have_is_an_error_and_leaves_no_sweep(job, command, tmp_path):
    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"dataset_path": "missing.jsonl"}))
    for options, problem in (
        ([], "missing.jsonl"),
        (["--vary", "rank=4,0"], "space.rank"),
        (["--vary", "a"], "--vary"),
        (["--vary", "heads_learning_rate=0.1,0.2"], "no effect without heads"),
    ):
        result = command("sweep", config, "--output", tmp_path / "sweep", *options)
        assert result.status == 2 and problem in result.err
        assert not list(tmp_path.glob("sweep/*"))


@pytest.mark.parametrize(
    ("kind", "changes", "space"),
    [
        ("llama", {"mixed_precision": "bf16"}, {"rank": [2, 4]}),
        ("llama", {}, {"dropout": [0, 0.1]}),
        ("qwen2", {}, {"train_biases": ["all", "none"]}),
        ("bert", {"heads": [{"name": "a", "kind": "regression", "column": "a"}]}, {"alpha": [4, 8]}),
        ("t5", {}, {"learning_rate": [0.01, 0.02]}),
    ],
)
def test_every_trial_equals_its_run_alone_whatever_ran_before_it(job, tmp_path, kind, changes, space):
    job |= changes | {"base_model": tiny.save_model(tmp_path / "base", kind), "max_steps": 2, "eval_steps": 2}
    if kind == "bert":
        rows = [{"text": "tea " * (n % 5) + "dog " * (1 + n // 5), "a": n % 5} for n in range(30)]
        job["dataset_path"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    report = run_sweep(SweepSpec.parse({"spec": job, "space": space, "prune": False}), tmp_path / "sweep")
    for trial in report.trials[1:]:
        alone = loraworks.train(job | trial.settings, folder := tmp_path / str(trial.number))
        report = json.loads((tmp_path / "sweep" / trial.output / "report.json").read_text())
        assert (alone["eval_loss_after"], alone["held_out_before"]) == (
            trial.eval_loss,
            report["held_out_before"],
        )
        assert tiny.losses(folder) == tiny.losses(tmp_path / "sweep" / trial.output)
