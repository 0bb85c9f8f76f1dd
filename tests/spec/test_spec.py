import pickle
import subprocess
import sys

import pytest
import torch
import transformers

import loraworks
from loraworks import Spec, SpecError
from loraworks.engine.optimizers import learning_rate
from loraworks.errors import DataError, error_from_code
from loraworks.spec.config_file import read_config, with_overrides
from loraworks.spec.paths import confine

BASE = {"base_model": "owner/model", "dataset_path": "data.jsonl"}


@pytest.mark.parametrize(
    ("changes", "param", "words"),
    [
        ({"learning_rte": 1}, "learning_rte", 'Did you mean "learning_rate"'),
        ({"columns": {"promt": "a"}}, "columns.promt", 'Did you mean "prompt"'),
        ({"rank": 0}, "rank", "greater than or equal to 1, but it is 0"),
        ({"rank": True}, "rank", "not true or false"),
        ({"dropout": 1}, "dropout", "less than 1"),
        ({"learning_rate": float("nan")}, "learning_rate", "finite"),
        ({"batch_size": "big"}, "batch_size", '"auto" or a whole number'),
        ({"memory_limit": "lots"}, "memory_limit", '"3GiB"'),
        ({"lr_scheduler": "cos"}, "lr_scheduler", "'cosine', 'linear' or 'constant'"),
        ({"dataset_id": "file-1"}, "dataset_path", "and dataset_id cannot go together"),
        ({"dataset_path": None}, "dataset_path", "is missing"),
        ({"eval_fraction": 0.1, "eval_dataset_path": "x"}, "eval_dataset_path", "eval_fraction"),
        ({"eval_fraction": 0, "load_best_model_at_end": True}, "load_best_model_at_end", "held-out"),
        ({"user_marker": "Q:"}, "user_marker", "Set both"),
        ({"warmup_ratio": 0.1, "warmup_steps": 5}, "warmup_ratio", "Keep one"),
        ({"warmup_ratio": 10}, "warmup_ratio", "a number from 0 to 1"),
        ({"encoding": "klingon"}, "encoding", "cp1251"),
        ({"base_model": "a\0b"}, "base_model", "NUL"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(changes, param, words):
    with pytest.raises(SpecError) as refused:
        Spec.parse(BASE | changes)
    assert refused.value.param == param
    assert words in refused.value.message


def refused_settings(settings):
    with pytest.raises(SpecError) as refused:
        Spec.parse(settings)
    return [line.split()[0] for line in refused.value.message.splitlines()]


def test_all_errors_come_at_once():
    unknown = {"rnk": 8, "epochs": 2, "columns": {"promt": "a", "anser": "b"}}
    invalid = {"alpha": -1, "device": "tpu"}
    conflicts = {"assistant_marker": "A:", "compile": True, "fast_path": False, "method": "full"}
    assert set(refused_settings(unknown | invalid | conflicts | {"rank": 4, "use_dora": True})) == {
        *("base_model", "dataset_path", "rnk", "epochs", "columns.promt", "columns.anser", "alpha"),
        *("device", "user_marker", "compile", "rank", "use_dora"),
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset_path": ["a"]},
        {"user_marker": "", "assistant_marker": "A:"},
        {"heads": "sentiment", "heads_learning_rate": 1},
        {"train_text_encoder": "maybe", "text_encoder_learning_rate": 1},
    ],
)
def test_an_invalid_setting_causes_no_errors_in_others(changes):
    assert refused_settings(BASE | changes) == [next(iter(changes))]


@pytest.mark.parametrize(("ratio", "total"), [(0.1, 25), (0.03, 10), (0.5, 8), (0, 5)])
def test_warmup_ratio_gives_the_learning_rates_of_transformers(tmp_path, ratio, total):
    # transformers takes a fraction in `warmup_steps` as a ratio.
    warmup = transformers.TrainingArguments(tmp_path, warmup_steps=ratio).get_warmup_steps(total)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    curve = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, total).lr_lambdas[0]
    spec = Spec.parse(BASE | {"warmup_ratio": ratio, "learning_rate": 0.01})
    assert [learning_rate(spec, done + 1, total) for done in range(total)] == pytest.approx(
        [0.01 * curve(done) for done in range(total)]
    )


def test_yaml_is_taken_as_meant(tmp_path):
    (tmp_path / "data.jsonl").touch()
    (config := tmp_path / "job.yaml").write_text(
        "base_model: gpt2\ndataset_path: data.jsonl\nname: 2026-01-02\nmixed_precision: no\n"
        "learning_rate: 2e-4\nmemory_limit: 1.5GiB\ncolumns: {prompt: q}\n"
    )
    overrides = [
        "columns.completion=2",
        "target_modules=[a, b]",
        "user_marker=### Human:",
        "assistant_marker=Bot:",
    ]
    spec = Spec.parse(with_overrides(read_config(config), overrides))
    assert (spec.mixed_precision, spec.learning_rate, spec.memory_limit) == ("no", 0.0002, 1_610_612_736)
    assert (spec.name, spec.dataset_path) == ("2026-01-02", str(tmp_path / "data.jsonl"))
    assert (spec.columns.prompt, spec.columns.completion, spec.target_modules) == ("q", 2, ["a", "b"])
    assert (spec.user_marker, spec.assistant_marker) == ("### Human:", "Bot:")
    assert Spec.parse(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("text", "words"),
    [("rank: 1\nrank: 2\n", "line 2: rank is set twice"), ("a: b\n\tc", "line 2"), ("- a", "name: value")],
)
def test_a_bad_config_file_names_its_line(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(SpecError, match=words):
        read_config(tmp_path / "job.yaml")


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(DataError("cause", "columns")))
    assert (type(error), error.message, error.param, error.status) == (DataError, "cause", "columns", 422)
    assert type(error_from_code(error.code, "cause")) is DataError


@pytest.mark.parametrize("name", ["base_model", "dataset_path", "eval_dataset_path"])
@pytest.mark.parametrize("path", ["../outside", "link", "folder", "/etc", "link/../outside/secret"])
def test_paths_cannot_leave_the_data_roots(tmp_path, name, path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "folder/deep").mkdir(parents=True)
    outside.mkdir()
    (outside / "secret").touch()
    (root / "link").symlink_to(outside)
    (root / "folder/deep/a.jsonl").symlink_to(outside / "secret")
    with pytest.raises(SpecError, match=f"{name} .* outside the data roots"):
        confine(Spec.parse(BASE | {name: path}), [root])


def test_a_file_in_the_working_folder_cannot_pass_as_a_hub_name(tmp_path, monkeypatch):
    (tmp_path / "secret.csv").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError, match="outside the data roots"):
        confine(Spec.parse({"base_model": "m", "dataset_name": "secret.csv"}), [tmp_path / "root"])


def test_a_relative_path_is_found_in_any_root(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/data.jsonl").touch()
    spec = confine(Spec.parse(BASE), [tmp_path / "a", tmp_path / "b"])
    assert (spec.dataset_path, spec.base_model) == (str(tmp_path / "b/data.jsonl"), "owner/model")


def test_the_public_surface_is_deliberate():
    assert loraworks.__all__ == [
        "Client",
        "DataError",
        "DoesNotFitError",
        "LoraworksError",
        "ModelError",
        "Project",
        "Spec",
        "SpecError",
        "load",
        "merge",
        "plan",
        "train",
        "train_module",
    ]


@pytest.mark.slow
def test_training_needs_none_of_the_service_or_the_file_libraries(settings, tmp_path):
    absent = ["sqlalchemy", "fastapi", "openpyxl", "pyarrow", "datasets", "bitsandbytes", "alembic"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import loraworks; "
        f"loraworks.train({settings}, {str(tmp_path)!r})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "lora_model.safetensors").exists()
