"""Each example, on a tiny model, through a real API, with its trainer killed on the way."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import loraworks
from examples import forms
from loraworks.spec.config_file import read_config
from tests.support import tiny, vision
from tests.support.service import Service, eventually

pytestmark = pytest.mark.examples

KINDS = {"t5": "t5", "classifier": "bert", "experts": "olmoe"}
RECIPES = sorted({path.stem for path in Path("examples").glob("*.yaml")} - {"ferry", "images", "qlora_32b"})
PINNED = {
    "device": "cpu",
    "mixed_precision": "no",
    "micro_batch_tokens": 256,
    "max_steps": 40,
    "save_steps": 3,
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("examples"), tmp_path_factory.getbasetemp(), spare_trainer=False
    ) as service:
        yield service


def zipped_forms(folder, name, count):
    return shutil.make_archive(folder / name, "zip", forms.write(folder / name, name, count).parent)


def results(output):
    tensors = {
        path.name: load_file(path)
        for folder in ("adapter", "model")
        for path in output.glob(f"{folder}/*.safetensors")
    }
    timeless = [
        line | {"seconds": 0, "memory_bytes": 0} for line in tiny.read_jsonl(output / "metrics.jsonl")
    ]
    return tensors, timeless


@pytest.mark.parametrize("name", RECIPES)
def test_a_killed_job_ends_as_an_unbroken_run(service, settings, tmp_path, name):
    job = read_config(Path(f"examples/{name}.yaml")) | PINNED
    if name == "vision":
        train, test = (zipped_forms(tmp_path, *each) for each in (("train", 12), ("test", 3)))
        job |= {"dataset_path": train, "evaluations": [job["evaluations"][0] | {"path": test}]}
        job["base_model"] = vision.save_checkpoint(tmp_path / "base", "idefics3")
    else:
        job["base_model"] = tiny.save_model(tmp_path / "base", KINDS.get(name, "llama"))
    if "teacher_model" in job:
        job["teacher_model"] = tiny.save_model(tmp_path / "teacher", "qwen3")
    if "initial_adapter" in job:
        job["initial_adapter"] = tmp_path / "first"
        loraworks.train(settings | {"base_model": job["base_model"]}, job["initial_adapter"])
    report = loraworks.train(job, tmp_path / "unbroken")

    client = loraworks.Client(service.url)
    project = client.start(client.create(job)).id
    trainer = service.trainer()
    eventually(lambda: list(service.home.glob("*/*/output/checkpoints/step-*")))
    trainer.kill()
    served = client.wait(project)

    assert service.progress(project)["attempt"] == 2
    assert "Going on from the checkpoint" in service.http.get(f"/projects/{project}/logs").text
    (tensors, lines), (expected, expected_lines) = (
        results(service.output(project)),
        results(tmp_path / "unbroken"),
    )
    assert lines == expected_lines
    assert tensors.keys() == expected.keys() != set()
    assert all(tiny.same_tensors(tensors[file], expected[file]) for file in expected)
    assert (served["evaluations"], served["samples"]) == (report["evaluations"], report["samples"])
