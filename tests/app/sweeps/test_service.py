"""A sweep on a real service, through the client and the command line."""

import json
import re

import psutil
import pytest
import yaml

import loraworks
from tests.support import tiny
from tests.support.servers import free_ports
from tests.support.service import Service, eventually, gone, refusal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("sweeps"), free_ports(1)
    options = {"lease_seconds": 8, "spare_trainer": False}
    with Service(home, tmp_path_factory.getbasetemp(), "--port", str(port), **options) as service:
        yield service


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setenv("LORAWORKS_URL", service.url)
    with loraworks.Client() as client:
        yield client


def trainers_of(client, trial):
    return re.findall(r"as process (\d+)", "\n".join(client.logs(trial.project_id)))


def test_a_sweep_that_is_killed_half_way_ends_with_each_trial_once_and_as_if_run_alone(
    service, client, settings, command, tmp_path
):
    job = settings | {"max_steps": 100, "eval_steps": 20, "batch_size": 2, "save_steps": 10}
    rates = [1e-6, 1e-5, 1e-3, 3e-3, 1e-2]
    sweep = client.create_sweep(job, {"learning_rate": rates})

    def second_trial_has_stepped():
        trials = client.get_sweep(sweep).trials
        return len(trials) > 1 and client.get(trials[1].project_id).current_step > 0

    eventually(second_trial_has_stepped)
    processes = [api := psutil.Process(service.process.pid), *api.children(recursive=True)]
    for process in processes:
        process.kill()
    service.process.wait()
    eventually(lambda: all(map(gone, processes)))
    service.start()

    ended = client.wait_for_sweep(sweep, timeout=240)
    assert sorted(trial.settings["learning_rate"] for trial in ended.trials) == rates
    assert {project.id for project in client.projects()} == {trial.project_id for trial in ended.trials}
    weakest = next(trial for trial in ended.trials if trial.settings["learning_rate"] == 1e-6)
    assert weakest.status == "pruned"
    # One trainer served the first two trials, and after the kill another served the rest.
    trainers = [trainers_of(client, trial) for trial in ended.trials]
    assert trainers[1][0] == trainers[0][0] and len(set().union(*trainers)) == 2
    eventually(lambda: not service.child("loraworks.process.trainer"))

    for trial in (trial for trial in ended.trials if trial.status == "completed"):
        alone = loraworks.train(job | trial.settings, folder := tmp_path / str(trial.number))
        assert trial.eval_loss == alone["eval_loss_after"] >= ended.best.eval_loss
        assert tiny.same_tensors(tiny.adapter(folder), tiny.adapter(service.output(trial.project_id)))
        assert service.http.get(f"/projects/{trial.project_id}").json()["verdicts"] == alone["verdicts"] != []
    assert "Verdict: 4 held-out examples are too few" in command("status", ended.best.project_id).out
    assert f"The best is trial {ended.best.number}" in command("sweeps", "status", sweep.id).out
    assert command("sweeps", "delete", sweep.id, "--projects").status == 0
    assert list(client.sweeps()) == list(client.projects()) == []


def test_a_bad_space_makes_nothing_and_a_sweep_can_be_listed_and_cancelled(
    service, client, settings, command, tmp_path
):
    body = {"spec": settings, "space": {"rank": [4, -1]}}
    assert refusal(service.http.post("/sweeps", json=body), 422)["param"] == "space.rank"
    assert list(client.sweeps()) == []

    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump(settings | {"max_steps": 10**5}))
    options = "--vary", "learning_rate=1e-4..1e-2", "--max-parallel", 2, "--no-wait"
    sweep = command("sweeps", "submit", config, *options).out.strip()
    eventually(lambda: [trial.status for trial in client.get_sweep(sweep).trials] == ["running", "queued"])
    assert [each["id"] for each in json.loads(command("sweeps", "list", "--json").out)] == [sweep]
    cancelled = json.loads(command("sweeps", "cancel", sweep, "--json").out)
    projects = [trial["project_id"] for trial in cancelled["trials"]]
    eventually(lambda: [client.get(project).status for project in projects] == ["cancelled"] * 2)
    with pytest.raises(loraworks.LoraworksError, match="was cancelled"):
        client.wait_for_sweep(sweep)
