"""A home that the released service wrote opens whole in today's service, on both databases."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load

from tests.release.released import REPOSITORY
from tests.support import tiny
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.serving

STEPS = 100  # enough that the pause arrives long before the end


def get(client, path):
    response = client.get(path)
    assert response.status_code == 200, (path, response.text)
    return response


def post(client, path, **request):
    response = client.post(path, **request)
    assert response.status_code == 201, (path, response.text)
    return response.json()


def everything_stored(service, admin_key):
    """Return what each route that reads stored data answers: JSON, or the bytes of a file."""
    with service.client(admin_key) as admin:
        found = {path: get(admin, path).json() for path in ("/projects", "/datasets", "/keys")}
        for upload in found["/datasets"]["data"]:
            found[upload["id"]] = get(admin, f"{service.url}/v1/files/{upload['id']}/content").content
        for project in found["/projects"]["data"]:
            root = f"/projects/{project['id']}"
            for part in ("progress", "metrics", "attempts", "jobs", "artifacts"):
                found[f"{root}/{part}"] = get(admin, f"{root}/{part}").json()
            files = [f"artifacts/{each['path']}" for each in found[f"{root}/artifacts"]["data"]]
            found |= {f"{root}/{name}": get(admin, f"{root}/{name}").content for name in ("logs", *files)}
    return found


def without_new_fields(today, released):
    if isinstance(today, dict) and isinstance(released, dict):
        return {key: without_new_fields(today[key], released[key]) for key in released if key in today}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_new_fields, today, released))
    return today


@pytest.fixture(scope="module")
def stored(release, new_database, job, tmp_path_factory):
    """The release's service makes keys, an upload, a completed project, its merge and a paused project."""
    place = tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()
    settings = {"database_url": new_database()}
    command = ["-m", "app.cli", "keys", "create", "admin", "--admin"]
    keys = {"admin": release.python(*command, home=place[0], **settings).strip()}
    with release.serve(*place, key=keys["admin"], **settings) as service:
        for name in ("owner", "other", "revoked"):
            key = post(
                service.http, "/keys", json={"name": name, "max_queued_jobs": 5, "max_stored_bytes": "1GiB"}
            )
            keys[name] = key["key"]
        service.http.delete(f"/keys/{key['id']}").raise_for_status()

        with service.client(keys["owner"]) as owner:
            upload = post(
                owner, "/datasets", files={"file": ("chat.jsonl", Path(job["dataset_path"]).read_bytes())}
            )
            spec = {name: value for name, value in job.items() if name != "dataset_path"}
            spec |= {"dataset_id": upload["id"], "max_steps": STEPS, "learning_rate": "auto"}
            completed, paused, unstarted = (post(owner, "/projects", json=spec)["id"] for _ in range(3))
        service.act(completed, "start")
        service.wait(completed, "completed")
        merge = post(service.http, f"/projects/{completed}/merges", json={"dtype": "fp32"})["id"]
        service.act(paused, "start")
        service.wait(paused, step=1)
        service.act(paused, "pause")
        assert 0 < service.wait(paused, "paused")["current_step"] < STEPS
        merge_route = f"/projects/{completed}/jobs/{merge}"
        eventually(lambda: get(service.http, merge_route).json()["status"] not in ("queued", "running"))
        assert get(service.http, merge_route).json()["result"]["check"]["passed"]
        answers = everything_stored(service, keys["admin"])

    with Service(*place, key=keys["owner"], **settings) as today:
        yield SimpleNamespace(
            service=today,
            keys=keys,
            completed=completed,
            paused=paused,
            unstarted=unstarted,
            merge=merge,
            released_answers=answers,
            first_answers=everything_stored(today, keys["admin"]),
        )


def test_every_record_and_file_reads_as_it_did(stored):
    before = stored.released_answers
    assert f"/projects/{stored.completed}/artifacts/{stored.merge}/merged/config.json" in before
    for path, answer in before.items():
        assert without_new_fields(stored.first_answers.get(path), answer) == answer, path


def test_each_key_has_the_access_that_it_had(stored):
    def project_as(name):
        with stored.service.client(stored.keys.get(name)) as client:
            return client.get(f"/projects/{stored.completed}")

    assert project_as("owner").status_code == project_as("admin").status_code == 200
    refusal(project_as("other"), 404)
    refusal(project_as("revoked"), 401)
    refusal(project_as("nobody"), 401)
    refusal(stored.service.http.get("/keys"), 403)


def test_the_releases_keys_keep_their_powers_and_their_past_usage_is_counted(stored):
    http = stored.service.http
    assert http.patch(f"/projects/{stored.completed}", json={"priority": 1000}).json()["priority"] == 1000
    for key in stored.first_answers["/keys"]["data"]:
        assert (key["max_priority"], key["max_running_jobs"], key["metrics_only"]) == (None, None, False)
    tokens = get(http, f"/projects/{stored.completed}/artifacts/report.json").json()["tokens"]
    eventually(lambda: get(http, "/usage").json()["data"][0]["tokens"] >= tokens, 30)
    assert get(http, "/usage").json()["data"][0]["device_seconds"] > 0


def test_a_paused_project_ends_with_the_adapter_of_the_unbroken_one(stored):
    service, paused, completed = stored.service, stored.paused, stored.completed
    service.act(paused, "resume")
    service.wait(paused, "completed")

    resumed, unbroken = (
        load(get(service.http, f"/projects/{project}/artifacts/lora_model.safetensors").content)
        for project in (paused, completed)
    )
    assert tiny.same_tensors(resumed, unbroken)
    # A run that had started again from step 0 would have the same adapter, but other timings.
    before = stored.released_answers[f"/projects/{paused}/metrics"]["data"]
    after = get(service.http, f"/projects/{paused}/metrics").json()["data"]
    assert before[0]["seconds"] == after[0]["seconds"]


def test_a_project_that_never_started_trains_with_the_releases_defaults(stored):
    service = stored.service
    service.http.patch(f"/projects/{stored.unstarted}", json={"name": "renamed"}).raise_for_status()
    service.act(stored.unstarted, "start")
    service.wait(stored.unstarted, "completed")

    today, released = (
        [line["learning_rate"] for line in get(service.http, f"/projects/{project}/metrics").json()["data"]]
        for project in (stored.unstarted, stored.completed)
    )
    assert today == released


def test_the_first_migration_is_never_edited(release):
    path = "migrations/versions/0001_first_tables.py"
    assert (REPOSITORY / path).read_bytes() == (release.folder / path).read_bytes()
