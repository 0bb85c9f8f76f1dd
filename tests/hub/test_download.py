"""Models and datasets on a stand-in hub: commits, outages and weights that are pickles."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import loraworks
from loraworks.chat.model_cache import ModelCache
from loraworks.data.readers.arrow import open_hub
from loraworks.errors import HubUnavailableError, ModelError, SpecError
from loraworks.hub.vocabulary import load_config, load_vocabulary
from loraworks.models.base import load_base
from tests.hub.runs import chat_logits, evaluate, pause, with_other_weights
from tests.models.test_adapters import OWN_CODE
from tests.support import tiny, tiny_diffusion
from tests.support.exports import card_commands, load_as_the_card_says, logits

NAME = "team/model"


def dataset_folder(folder, seed):
    folder.mkdir()
    tiny.write_jsonl(folder / "train.jsonl", tiny.conversations(44, seed=seed))
    return folder


@pytest.mark.slow
def test_a_teacher_keeps_to_its_commit_too(hub, job, llama, tmp_path, monkeypatch):
    teacher = tiny.save_model(tmp_path / "teacher", initializer_range=0.3)
    loraworks.train(job | {"teacher_model": teacher}, local := tmp_path / "local")
    commit, on_hub = hub.push(NAME, teacher), job | {"teacher_model": NAME}
    pause(on_hub, run := tmp_path / "run")

    hub.push(NAME, with_other_weights(teacher, tmp_path / "other"))
    shutil.rmtree(constants.HF_HUB_CACHE)  # as on another worker, which has no logits either
    monkeypatch.setenv("LORAWORKS_DATA_CACHE", str(tmp_path / "another cache"))
    assert loraworks.train(on_hub, run, resume=True)["provenance"]["teacher_model"]["revision"] == commit
    assert tiny.same_tensors(tiny.adapter(run), tiny.adapter(local))
    with pytest.raises(ModelError, match='teacher_model "team/model" has no branch') as refused:
        loraworks.train(on_hub | {"teacher_model_revision": "gone"}, tmp_path / "refused")
    assert refused.value.param == "teacher_model_revision"


def test_a_moved_branch_changes_nothing(hub, job, llama, tmp_path, monkeypatch):
    loraworks.train(job, local := tmp_path / "local")
    commit, rows = hub.push(NAME, llama), hub.push("team/rows", dataset_folder(tmp_path / "rows", 0))
    on_hub = job | {"base_model": NAME, "dataset_path": None, "dataset_name": "team/rows"}
    pause(on_hub, run := tmp_path / "run")

    moved = hub.push(NAME, with_other_weights(llama, tmp_path / "other"))
    hub.push("team/rows", dataset_folder(tmp_path / "other rows", 1))
    shutil.rmtree(constants.HF_HUB_CACHE)  # as on another worker
    provenance = loraworks.train(on_hub, run, resume=True)["provenance"]
    assert tiny.same_tensors(tiny.adapter(run), tiny.adapter(local))
    assert provenance["base_model"] == {"name": NAME, "revision": commit, "weights": {}}
    assert provenance["hub_datasets"] == [{"name": "team/rows", "revision": rows}]
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)

    assert card_commands(run)[0][:5] == ["vllm", "serve", NAME, "--revision", commit]
    monkeypatch.chdir(run)
    torch.testing.assert_close(logits(load_as_the_card_says()), logits(loraworks.load(local).model))

    for folder in (run, local):
        loraworks.merge(folder, folder / "merged")
    merged = [load_file(next((folder / "merged").glob("*.safetensors"))) for folder in (run, local)]
    assert tiny.same_tensors(*merged)
    assert evaluate(job | {"base_model": NAME}, run) == evaluate(job, local)
    caches = [ModelCache(torch.device("cpu")) for _ in range(2)]
    assert chat_logits(caches[0], on_hub, run).equal(chat_logits(caches[1], job, local))

    report = loraworks.train(job | {"base_model": NAME}, tmp_path / "new")
    assert report["spec"]["base_model_revision"] == moved
    assert not tiny.same_tensors(tiny.adapter(tmp_path / "new"), tiny.adapter(local))

    loraworks.train(job | {"base_model": NAME, "initial_adapter": run, "max_steps": 1}, tmp_path / "further")
    assert json.loads((tmp_path / "further/adapter/adapter_config.json").read_text())["revision"] == moved


def test_only_the_trusted_commit_of_a_models_own_code_runs(hub, job, tmp_path, monkeypatch):
    folder = Path(tiny.save_model(tmp_path / "own"))
    mapping = {"AutoConfig": "own_code.Config", "AutoModelForCausalLM": "own_code.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": mapping}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own_code.py").write_text(OWN_CODE)
    commit = hub.push(NAME, folder)
    (folder / "own_code.py").write_text("raise RuntimeError('the main branch ran')")
    hub.push(NAME, folder)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("LORAWORKS_REMOTE_CODE_MODELS", f"{NAME}@{commit}")
    loraworks.train(
        job | {"base_model": NAME, "base_model_revision": commit, "max_steps": 1}, tmp_path / "run"
    )
    assert type(loraworks.load(tmp_path / "run").model.get_base_model()).__name__ == "Model"


def test_a_revision_is_used_or_refused(hub, job, llama, tmp_path, monkeypatch):
    hub.push(NAME, llama)
    job, commit = job | {"base_model": NAME}, hub.push(NAME, llama, branch="release/v1.0")
    report = loraworks.train(job | {"base_model_revision": "release/v1.0"}, tmp_path / "run")
    assert report["provenance"]["base_model"]["revision"] == commit
    with pytest.raises(ModelError, match='has no branch, tag or commit "v2"'):
        loraworks.plan(job | {"base_model_revision": "v2"})
    with pytest.raises(SpecError, match="base_model_revision should be the name of a branch"):
        loraworks.plan(job | {"base_model_revision": "../other"})
    with pytest.raises(SpecError, match="base_model_revision=v1"):
        loraworks.plan(job | {"base_model": f"{NAME}@v1"}, device_memory="24GiB")
    monkeypatch.setenv("LORAWORKS_REMOTE_CODE_MODELS", NAME)
    for options in ({}, {"device_memory": "24GiB"}):
        with pytest.raises(SpecError, match="trusted only on its main branch"):
            loraworks.plan(job | {"base_model_revision": "refs/pr/1"}, **options)
        teacher = {"base_model": llama, "teacher_model": NAME, "teacher_model_revision": "refs/pr/1"}
        with pytest.raises(SpecError, match="Leave teacher_model_revision out"):
            loraworks.plan(job | teacher, **options)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_tried_again_and_then_named(hub, job, llama, tmp_path, status):
    hub.push(NAME, llama)
    hub.refuses = lambda path: status
    for change in ({"base_model": NAME}, {"dataset_path": None, "dataset_name": "team/rows"}):
        with pytest.raises(HubUnavailableError, match=f"the hub is busy or down: .* {status}"):
            loraworks.train(job | change, tmp_path / "run")
    hub.requests.clear()
    hub.refuses = lambda path: status if len(hub.requests) <= 3 else None
    assert load_config(NAME).model_type == "llama"


@pytest.fixture
def busy_for_files(hub, monkeypatch):
    """Return a function after which the hub still lists repositories, but sends no file."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    return lambda: setattr(hub, "refuses", lambda path: 503 if "/resolve/" in path else None)


def test_a_dataset_that_a_busy_hub_did_not_send_is_neither_missing_nor_taken_from_another_commit(
    hub, busy_for_files, tmp_path
):
    cached = hub.push("team/rows", dataset_folder(tmp_path / "rows", 0))
    rows = open_hub("team/rows", None, None, cached).to_list()
    moved = hub.push("team/rows", dataset_folder(tmp_path / "other rows", 1))
    never_read = hub.push("team/more", tmp_path / "rows")
    busy_for_files()
    with pytest.raises(HubUnavailableError, match="status 503"):
        open_hub("team/more", None, None, never_read)
    with pytest.raises(HubUnavailableError, match="of another commit"):
        open_hub("team/rows", None, None, moved)
    assert open_hub("team/rows", None, None, cached).to_list() == rows


@pytest.mark.serving
def test_a_busy_hub_is_named_when_the_harness_loads_its_data(hub, busy_for_files, job, tmp_path, monkeypatch):
    hub.push("team/rows", dataset_folder(tmp_path / "rows", 0))
    task = {"task": "own", "dataset_path": "team/rows", "test_split": "train", "doc_to_text": "a"}
    (tmp_path / "own.yaml").write_text(json.dumps(task | {"doc_to_target": "b"}))
    monkeypatch.setenv("LORAWORKS_HARNESS_TASKS", str(tmp_path))
    busy_for_files()
    with pytest.raises(HubUnavailableError, match="status 503"):
        loraworks.train(job | {"evaluations": [{"kind": "harness", "tasks": ["own"]}]}, tmp_path / "run")


def test_a_file_that_a_busy_hub_did_not_send_is_not_taken_for_missing(hub, llama):
    hub.push(NAME, llama)
    hub.refuses = lambda path: 503 if "chat_template" in path and hub.requests.count(path) <= 2 else None
    assert load_vocabulary(NAME).tokenizer.chat_template == load_vocabulary(llama).tokenizer.chat_template


def test_a_cached_model_loads_while_the_hub_is_busy_or_offline(hub, llama, monkeypatch):
    hub.push(NAME, llama)

    def load():
        return load_base(NAME, load_vocabulary(NAME).config, torch.device("cpu"), torch.float32).state_dict()

    first = load()
    hub.refuses = lambda path: 503
    assert tiny.same_tensors(load(), first)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tiny.same_tensors(load(), first)
    with pytest.raises(ModelError, match="not in the cache"):
        load_config("team/other")


@pytest.mark.slow
def test_an_image_model_trains_from_the_hub_at_its_commit(hub, tmp_path):
    commit = hub.push(NAME, tiny_diffusion.save_pipeline(tmp_path / "pipeline", "v1"))
    images = tiny_diffusion.album(tmp_path / "images", [(32, 32)] * 2)
    plan = loraworks.plan({"base_model": NAME, "dataset_path": images, "max_steps": 1, "device": "cpu"})
    assert plan["fits"]
    assert f"/{NAME}/resolve/{commit}/unet/diffusion_pytorch_model.safetensors" in hub.requests


@pytest.fixture
def pickled(llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "it's pickled"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_pickled_weights_are_refused_before_any_download(hub, job, pickled, tmp_path):
    hub.push(NAME, pickled)
    for name in (NAME, pickled):
        with pytest.raises(ModelError, match=r"has only \.bin weights"):
            loraworks.train(job | {"base_model": name}, tmp_path / "run")
    assert hub.requests == [f"/api/models/{NAME}"]


@pytest.mark.serving
def test_the_advised_command_converts_pickled_weights(hub, job, llama, pickled, tmp_path):
    hub.push(NAME, pickled)
    with pytest.raises(ModelError) as refusal:
        loraworks.train(job | {"base_model": NAME}, tmp_path / "run")
    environment = os.environ | hub.environment(tmp_path / "home")
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command = refusal.value.message.splitlines()[-1]
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)
    for name, base in (("converted", tmp_path / "converted-model"), ("original", llama)):
        loraworks.train(job | {"base_model": base}, tmp_path / name)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "converted"), tiny.adapter(tmp_path / "original"))
