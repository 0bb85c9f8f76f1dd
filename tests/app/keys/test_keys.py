"""Who may do what, on a real server with no worker."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.service import LORAWORKS, Service, environment, refusal
from tests.support.store import complete

OPEN = {"/healthz", "/readyz"}


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database):
    home, roots = tmp_path_factory.mktemp("keys"), tmp_path_factory.getbasetemp()
    with Service(home, roots, "--no-worker", database_url=new_database()) as service:
        assert service.http.get("/projects").status_code == 200
        service.key = keys(service, "create", "operator", "--admin").removesuffix("\n")
        service.http = service.client(service.key)
        yield service


def keys(service, *words):
    command = [LORAWORKS, "keys", *words]
    return subprocess.run(command, env=service.environment, check=True, capture_output=True, text=True).stdout


def user(service, name, **limits):
    return service.client(service.http.post("/keys", json={"name": name} | limits).json()["key"])


def upload(http, content=b"q,a\ntea?,yes\n"):
    return http.post("/datasets", files={"file": ("a.csv", content)})


@pytest.mark.slow
def test_a_missing_key_or_another_users_gets_nothing_from_any_route(service, settings):
    owner, other = user(service, "owner"), user(service, "other")
    dataset = upload(owner).json()["id"]
    spec = settings | {"dataset_path": None, "dataset_id": dataset, "name": "a secret plan"}
    project = owner.post("/projects", json=spec, headers={"Idempotency-Key": "k"}).json()
    ids = {
        "projects": project["id"],
        "datasets": dataset,
        "keys": service.http.get("/keys").json()["data"][1]["id"],
    }

    ids["plans"] = owner.post("/plans", json=spec).json()["id"]
    answers = {"base_model": settings["base_model"], "dataset_id": dataset}
    ids["predictions"] = owner.post("/predictions", json=answers).json()["id"]
    ids["sweeps"] = owner.post("/sweeps", json={"spec": spec}).json()["id"]
    owner.post(f"/sweeps/{ids['sweeps']}/cancel").raise_for_status()
    job = owner.post(f"/projects/{complete(service, project['id'])}/merges").json()
    project = owner.get(f"/projects/{project['id']}").json()

    paths = service.client(None).get(f"{service.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(routes) >= 32
    valid_bodies = {"predict": {"inputs": ["tea?"]}, "predictions": {"dataset_id": dataset}}
    for method, path in routes:
        kind = next((kind for kind in ids if kind in path), None)
        url = service.url + path.format(id=ids.get(kind), job_id=job["id"], path="train.log", name="a")
        takes_spec = "{id}" not in path and "config-imports" not in path
        sent = spec if takes_spec else valid_bodies.get(path.rpartition("/")[2], {})
        body = {
            "json": answers if path == "/api/v1/predictions" else sent,
            "headers": {"Idempotency-Key": "k"},
        }
        for key in (None, "lw-guess", service.key[:-1]):
            refusal(response := service.client(key).request(method, url, **body), 401)
            assert response.headers["www-authenticate"] == "Bearer"
        if path.startswith("/v1/"):  # test_openai.py tries another user's key on these, with real data
            continue
        response = other.request(method, url, **body)
        if path == "/api/v1/usage":
            assert [each["name"] for each in response.json()["data"]] == ["other"]
        elif path == "/api/v1/keys/current":
            assert (response.json()["key"]["name"], response.json()["stored_bytes"]) == ("other", 0)
        elif path == "/api/v1/device-sizes":  # every key may ask what it can train on
            assert response.json()["data"] == []
        elif method == "get" and path.removeprefix("/api/v1/") in ids.keys() - {"keys"}:
            assert (
                response.json()["data"] == other.get(url, params={"status": "completed"}).json()["data"] == []
            )
        else:
            admins = re.search("keys|workers|^/metrics", path)
            refusal(response, 403 if admins else 404 if "{id}" in path else 422)
            assert "a secret plan" not in response.text
    refusal(other.get("/projects", params={"after": project["id"]}), 422)
    for http, owner_name in ((owner, None), (service.http, "owner")):
        assert http.get(f"/projects/{project['id']}").json() == project | {"owner_name": owner_name}
        assert http.get("/datasets").json()["data"][0]["id"] == dataset
        assert http.get(f"/projects/{project['id']}/jobs").json()["data"] == [job]
    borrowing = settings | {"initial_project": project["id"], "rank": 16}
    assert "is not a project" in refusal(other.post("/projects", json=borrowing), 422)["message"]
    own = complete(service, other.post("/projects", json=settings).json()["id"])
    refusal(other.get(f"/projects/{own}/jobs/{job['id']}"), 404)
    borrowing = {"evaluations": [{"kind": "perplexity", "id": dataset}]}
    assert (
        refusal(other.post(f"/projects/{own}/evaluations", json=borrowing), 422)["param"]
        == "evaluations.0.id"
    )


def test_a_path_cannot_reach_what_the_service_keeps_for_others(service, settings):
    stored = service.home / "datasets" / upload(service.http, b"A private text.").json()["sha256"]
    curious = user(service, "curious")
    for path in (stored, service.home, service.home.parent):
        refused = refusal(curious.post("/data-reports", json=settings | {"dataset_path": str(path)}), 422)
        assert "outside the data roots" in refused["message"]


def test_a_key_is_stored_hashed_and_stops_at_once_when_revoked(service):
    http = service.client(secret := keys(service, "create", "brief", "--max-stored-bytes", "2GiB").strip())
    assert http.get("/projects", headers={"host": "pool.example"}).status_code == 200
    refusal(service.http.post("/keys", json={"name": "brief"}), 409)
    keys(service, "revoke", "brief")
    refusal(http.get("/projects"), 401)
    assert "\tbrief\trevoked\t2.00 GiB\n" in keys(service, "list")
    database = Path(service.environment["LORAWORKS_DATABASE_URL"].removeprefix("sqlite:///"))
    files = [service.home / "serve.log", *database.parent.glob("test.db*")]
    assert not any(secret.encode() in file.read_bytes() for file in files)
    assert secret not in service.http.get("/keys").text


def test_limits_hold_against_requests_at_once(service, settings):
    http = user(service, "limited", max_queued_jobs=2, max_stored_bytes=2500)
    projects = [http.post("/projects", json=settings).json()["id"] for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        starts = list(threads.map(lambda project: http.post(f"/projects/{project}/start"), projects))
        uploads = list(threads.map(lambda letter: upload(http, letter.encode() * 1000), "abcdef"))
    assert sorted(response.status_code for response in starts) == [200] * 2 + [429] * 4
    assert sorted(response.status_code for response in uploads) == [201] * 2 + [429] * 4
    done = complete(service, http.post("/projects", json=settings).json()["id"])
    assert "2 job(s) queued" in refusal(http.post(f"/projects/{done}/merges"), 429)["message"]
    assert sum(path.stat().st_size == 1000 for path in (service.home / "datasets").iterdir()) == 2
    assert http.delete(f"/datasets/{http.get('/datasets').json()['data'][0]['id']}").status_code == 204
    assert upload(http, b"g" * 1000).status_code == 201


def test_a_key_is_told_how_much_of_its_limits_it_uses(service, settings, command):
    http = user(service, "curious one", max_queued_jobs=2, max_stored_bytes=2048, max_priority=0)
    spec = settings | {"dataset_path": None, "dataset_id": upload(http).json()["id"]}
    http.post(f"/projects/{http.post('/projects', json=spec).json()['id']}/start").raise_for_status()
    said = command("whoami", "--url", service.url, "--key", http.headers["authorization"].split()[1]).out
    assert said.splitlines() == [
        "curious one",
        "running_jobs: 0",
        "queued_jobs: 1 of 2",
        "stored_bytes: 13 bytes of 2 KiB",
        "max_priority: 0",
    ]


def test_an_uploads_uses_start_with_what_blocks_its_deletion_and_hide_others_names(service, settings):
    dataset = upload(http := user(service, "lender")).json()["id"]
    spec, at = settings | {"dataset_path": None, "dataset_id": dataset}, f"/datasets/{dataset}"
    borrower = service.http.post("/projects", json=spec | {"name": "a secret plan"}).json()["id"]
    done = complete(service, http.post("/projects", json=spec | {"name": "mine"}).json()["id"])

    def uses(client, **params):
        found = client.get(f"{at}/uses", params=params).json()
        return [(u["project_name"], u["blocks_deletion"]) for u in found["data"]], found["has_more"]

    assert uses(http) == ([(None, True), ("mine", False)], False)
    assert uses(service.http, limit=1) == ([("a secret plan", True)], True)
    assert borrower in refusal(http.delete(at), 409)["message"]
    assert [client.get(at).json()["owner_name"] for client in (http, service.http)] == [None, "lender"]
    service.http.delete(f"/projects/{borrower}").raise_for_status()
    evaluating = {"evaluations": [{"kind": "perplexity", "id": dataset}]}
    job = http.post(f"/projects/{done}/evaluations", json=evaluating).json()["id"]
    assert uses(http) == ([("mine", True), ("mine", False)], False)
    assert f"{job} of {done}" in refusal(http.delete(at), 409)["message"]
    http.post(f"/projects/{done}/jobs/{job}/cancel").raise_for_status()
    assert http.delete(at).status_code == 204


def test_another_address_is_refused_until_a_key_exists(tmp_path):
    serve = [LORAWORKS, "serve", "--host", "0.0.0.0", "--port", "0"]
    done = subprocess.run(serve, env=environment(home=tmp_path), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "keys create" in done.stderr
