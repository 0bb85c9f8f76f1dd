"""What follows training, through a real API, worker and trainer."""

import pytest
import torch
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from app.cli.submitting import Api
from app.store import jobs
from loraworks.spec import Spec
from tests import tiny
from tests.app.store import Store
from tests.service import Service, eventually, refusal


def ended(service, project, route, **body):
    response = service.http.post(f"/projects/{project}/{route}", json=body)
    assert response.status_code == 201, response.text
    at = f"/projects/{project}/jobs/{response.json()['id']}"
    job = eventually(lambda: (now := service.http.get(at).json())["completed_at"] and now)
    assert job["status"] == "completed", job
    return job


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With a storage of its own, as in a pool, so that paths are copied."""
    home, roots = tmp_path_factory.mktemp("follow-ups"), tmp_path_factory.getbasetemp()
    with Service(home, roots, storage_url=home / "storage", spare_trainer=False) as service:
        yield service


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("exam") / "exam.jsonl", tiny.conversations(4, seed=1))


@pytest.fixture(scope="module")
def trained(service, settings, exam, tmp_path_factory):
    """A submitted project, its report and its download. Its uploads have since been deleted."""
    more = {
        "max_steps": 3,
        "report_to": ["tensorboard"],
        "evaluations": [{"kind": "perplexity", "path": exam}],
    }
    api, folder = Api(service.url), tmp_path_factory.mktemp("download")
    report = api.wait(project := api.start(Spec.parse(settings | more)))
    api.download(project, folder)
    uploads = service.http.get("/datasets").json()["data"]
    assert [service.http.delete(f"/datasets/{upload['id']}").status_code for upload in uploads] == [204, 204]
    return project, report, folder


def test_a_trackers_files_are_among_the_artifacts(trained):
    *_, folder = trained
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(tiny.losses(folder))


def test_an_evaluation_repeats_the_reports_with_no_training_data(service, trained, exam):
    project, report, _ = trained
    assert "not an upload" in refusal(service.http.post(f"/projects/{project}/evaluations"), 422)["message"]
    job = ended(service, project, "evaluations", evaluations=[{"kind": "perplexity", "path": exam}])
    (again,), (first,) = job["result"]["evaluations"], report["evaluations"]
    assert first["base"]["value"] != pytest.approx(first["result"]["value"], rel=1e-3)
    for side in ("base", "result"):
        assert again[side] == pytest.approx(first[side], rel=1e-4)
    eventually(lambda: not (service.home / "storage/projects" / job["id"]).exists(), 30)


def test_a_merged_model_is_an_artifact_that_counts_until_it_is_deleted(service, trained, tmp_path):
    project, _, folder = trained
    at, before = f"/projects/{project}", service.http.get(f"/projects/{project}").json()
    job = ended(service, project, "merges", dtype="fp32")
    assert service.http.get(at).json() == before
    for artifact in service.http.get(f"{at}/artifacts").json()["data"]:
        if (name := artifact["path"].removeprefix(f"{job['id']}/merged/")) != artifact["path"]:
            (tmp_path / name).write_bytes(service.http.get(f"{at}/artifacts/{artifact['path']}").content)
    ids = torch.arange(20, 40)[None]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits,
        PeftModel.from_pretrained(tiny.model(), folder / "adapter").eval()(input_ids=ids).logits,
        atol=1e-4,
        rtol=0,
    )
    with Store(service.home, None) as store:
        (row,) = store.do(jobs.follow_ups, project, job["id"])
    assert row.stored_bytes > job["result"]["size_bytes"]
    assert service.http.delete(f"{at}/jobs/{job['id']}").status_code == 204
    assert not list(service.home.rglob("model.safetensors"))


def test_a_project_starts_from_anothers_adapter(service, trained, settings):
    project, report, _ = trained
    service.wait(heir := service.run(settings | {"initial_project": project, "max_steps": 1}), "completed")
    continued = service.http.get(f"/projects/{heir}/artifacts/report.json").json()
    assert continued["eval_loss_before"] == pytest.approx(report["eval_loss_after"], rel=1e-5)
