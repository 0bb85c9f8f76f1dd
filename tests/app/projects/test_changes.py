"""Changes to a project that race with its deletion, or that would break its paused run."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select, update

from app.store import jobs
from app.store.database import now
from app.store.tables import CleanupRow, ProjectRow
from loraworks.spec import Spec
from tests.support import tiny
from tests.support.runs import Run, line
from tests.support.service import Service, eventually, refusal
from tests.support.store import Store, complete


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database):
    storage = tmp_path_factory.mktemp("storage")
    with Service(
        storage,
        tmp_path_factory.getbasetemp(),
        "--no-worker",
        database_url=new_database(),
        storage_url=storage,
    ) as service:
        yield service


def test_a_completed_project_takes_its_own_defaults_back(service, settings):
    project = complete(service, service.create(settings | {"max_steps": None, "learning_rate": "auto"}))
    changes = {"name": "renamed", "load_best_model_at_end": False, "warmup_steps": 0}
    before = service.http.get(f"/projects/{project}").json()
    after = service.http.patch(f"/projects/{project}", json=changes).json()
    assert {name for name in Spec.model_fields if before[name] != after[name]} == {"name"}


def test_a_paused_run_cannot_be_made_to_end_before_its_step(service, settings):
    project = service.run(settings | {"max_steps": None, "num_epochs": 4})
    with Store(service.home, service.environment["LORAWORKS_DATABASE_URL"]) as store:
        run = Run(service, store)
        run.write("data_report.json", json.dumps({"train_sequences": 40}))
        run.write("plan.json", json.dumps({"examples_per_step": 8}))
        run.steps([line(step) for step in range(1, 8)])
        service.act(project, "pause")
        run.do(jobs.requeue)

    def patch(**changes):
        return service.http.patch(f"/projects/{project}", json=changes)

    for name, value in (("max_steps", 6), ("num_epochs", 1.2), ("num_epochs", 1e-9), ("num_epochs", "auto")):
        error = refusal(patch(**{name: value}), 409)
        assert error["param"] == name
        assert "paused at step 7" in error["message"]
    assert [patch(num_epochs=1.3).status_code, patch(max_steps=7).status_code] == [200, 200]
    service.act(project, "cancel")
    assert patch(max_steps=1).status_code == 200


def test_a_project_that_was_stored_above_the_size_limit_can_still_be_changed_and_merged(service, settings):
    project = service.create(settings)
    at, prompts = f"/projects/{project}", ["a" * 200_000] * 2
    with Store(service.home, service.environment["LORAWORKS_DATABASE_URL"]) as store:
        large = settings | {"sample_prompts": prompts}
        large = update(ProjectRow).where(ProjectRow.id == project).values(spec=Spec.parse(large).to_stored())
        store.do(lambda session: session.execute(large))
    assert service.http.patch(at, json={"max_steps": 9}).json()["sample_prompts"] == prompts
    refusal(service.http.patch(at, json={"sample_prompts": ["b" * 200_000] * 2}), 413)
    merge = service.http.post(f"/projects/{complete(service, project)}/merges")
    assert merge.status_code == 201, merge.text
    assert service.http.delete(at).status_code == 204


def test_a_start_leaves_a_cleanup_for_tomorrow_in_case_its_copying_is_killed(service, settings):
    project = service.run(settings)
    with Store(service.home, service.environment["LORAWORKS_DATABASE_URL"]) as store:
        delay = select(CleanupRow.due_at - now()).where(CleanupRow.subject == project)
        assert store.do(lambda session: session.scalar(delay)) == pytest.approx(86_400, abs=600)
    service.act(project, "cancel")


@pytest.mark.serving
def test_starting_while_deleting_gives_no_server_error_and_leaves_no_files(service, settings, tmp_path):
    for number in range(30):  # so that copying them takes a while
        tiny.write_jsonl(tmp_path / f"{number}.jsonl", tiny.conversations(2))
    projects = [service.create(settings | {"dataset_path": str(tmp_path)}) for _ in range(12)]
    with ThreadPoolExecutor(4) as threads:
        for project in projects:
            at, files = f"/projects/{project}", service.home / "projects" / project
            others = [threads.submit(service.http.post, f"{at}/{action}") for action in ("start", "start")]
            eventually(files.exists)
            others.append(threads.submit(service.http.get, f"{at}/artifacts"))
            assert service.http.delete(at).status_code == 204
            assert {each.result().status_code for each in others} <= {200, 404, 409}
    eventually(lambda: not any((service.home / "projects" / project).exists() for project in projects), 20)


def test_a_project_says_how_long_it_ran_and_with_which_settings(service, settings):
    at = f"/projects/{(project := service.run(settings))}"

    def facts():
        found = service.http.get(at).json()
        return round(found["running_seconds"], -2), found["settings_before_edit"]

    with Store(service.home, service.environment["LORAWORKS_DATABASE_URL"]) as store:
        for seconds, stop, again in ((300, "cancel", "start"), (400, "pause", "resume"), (0, "cancel", "")):
            (run := Run(service, store)).steps([line(1)])
            store.backdate(project, seconds)
            service.act(project, stop)
            run.do(jobs.requeue)
            if again:
                service.act(project, again)
    assert facts() == (700, {})
    service.http.patch(at, json={"name": "another", "learning_rate": 0.5}).raise_for_status()
    assert facts() == (700, {"learning_rate": 0.01})
    service.act(project, "start")
    assert facts() == (0, {})
    service.act(project, "cancel")


def test_a_project_with_no_name_is_found_by_the_one_that_the_dashboard_shows(service, settings):
    unnamed, named = service.create(settings), service.create(settings | {"name": "a"})
    for project, expected in ((unnamed, [unnamed]), (named, [])):
        found = service.http.get("/projects", params={"search": f"Untitled {project[5:11]}"}).json()
        assert [each["id"] for each in found["data"]] == expected
