"""The routes of a real server with no worker."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from app.store import jobs
from tests.support.service import Service, refusal
from tests.support.store import Store, complete


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database):
    roots = f"{tmp_path_factory.getbasetemp()}:{Path(__file__).parents[1] / 'cases'}"
    with Service(
        tmp_path_factory.mktemp("api"),
        roots,
        "--no-worker",
        max_upload_bytes="1MiB",
        database_url=new_database(),
    ) as service:
        yield service


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rnk": 1}, 'Did you mean "rank"'),
        ({"rank": -1}, "rank should be greater"),
        ({"name": "\ud800"}, "name"),
        ({"dataset_path": "nowhere.jsonl"}, "does not exist"),
        ({"dataset_path": "bad-line.jsonl"}, "line 3: it is not valid JSON"),
        ({"dataset_path": "/etc/passwd"}, "outside the data roots"),
        ({"base_model": "/etc"}, "outside the data roots"),
        ({"base_model": "https://example.org/model"}, "neither a folder"),
        ({"dataset_path": None, "dataset_name": "json"}, "owner/name"),
        ({"dataset_path": None, "dataset_id": "file-0"}, "is not an upload"),
        ({"evaluations": [{"kind": "perplexity", "path": "bad-line.jsonl"}]}, "line 3: it is not valid JSON"),
        ({"evaluations": [{"kind": "perplexity", "path": "/etc/passwd"}]}, "outside the data roots"),
        ({"initial_project": "proj-0", "rank": 16}, "is not a project"),
    ],
    ids=ascii,
)
def test_bad_input_is_refused_at_creation(service, settings, changes, words):
    response = service.http.post(
        "/projects", content=json.dumps(settings | changes), headers={"content-type": "application/json"}
    )
    assert words in refusal(response, 422)["message"]


@pytest.mark.parametrize(
    ("config", "weights", "words"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "model.safetensors", "is quantised with gptq"),
        ({}, "pytorch_model.bin", "has only .bin weights"),
    ],
    ids=["gptq", "pickled"],
)
def test_a_local_base_that_cannot_be_trained_is_refused_at_creation(
    service, settings, tmp_path, config, weights, words
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    (tmp_path / weights).touch()
    error = refusal(service.http.post("/projects", json=settings | {"base_model": str(tmp_path)}), 422)
    assert words in error["message"]
    assert error["param"] == "base_model"


def test_malformed_requests_get_the_same_error_body(service):
    http, as_json = service.http, {"content-type": "application/json"}
    assert "not valid JSON" in refusal(http.post("/projects", content="{", headers=as_json), 422)["message"]
    assert "Content-Type" in refusal(http.post("/projects", data={"a": "b"}), 422)["message"]
    assert refusal(http.get("/projects?status=odd"), 422)["param"] == "status"
    assert "named file" in refusal(http.post("/datasets", files={"data": ("a.csv", b"x")}), 422)["message"]
    assert "empty" in refusal(http.post("/datasets", files={"file": ("a.csv", b"")}), 422)["message"]
    refusal(http.post("/projects", content="[" * 100_000, headers=as_json), 400)
    refusal(http.post("/projects", content=iter([b" " * 2**20] * 5), headers=as_json), 413)
    refusal(http.post("/datasets", files={"file": ("a.csv", b"x" * 2**21)}), 413)
    refusal(http.get("/projects/proj-0/progress"), 404)
    refusal(http.get("/projects/%00/progress"), 404)
    refusal(http.get("/nothing"), 404)
    refusal(http.put("/projects"), 405)


def test_a_web_page_cannot_drive_it(service):
    refusal(service.http.get("/projects", headers={"host": "rebound.example"}), 403)
    refusal(service.http.post("/projects", headers={"origin": "http://localhost:1"}), 403)
    assert service.http.get("/projects", headers={"origin": service.url}).status_code == 200


def test_repeating_an_action_is_harmless_and_an_impossible_one_conflicts(service, settings):
    first, second = service.create(settings), service.create(settings)
    refusal(service.http.post(f"/projects/{first}/pause"), 409)
    refusal(service.http.post(f"/projects/{first}/resume"), 409)
    service.act(second, "start")
    steps = [
        ("start", "queued", 2),
        ("pause", "paused", None),
        ("resume", "queued", 2),
        ("cancel", "cancelled", None),
    ]
    for action, status, position in steps:
        for _ in range(2):
            project = service.act(first, action)
            assert (project["status"], project["queue_position"]) == (status, position)
    refusal(service.http.post(f"/projects/{first}/resume"), 409)
    assert service.act(first, "start")["status"] == "queued"

    page = service.http.get("/projects", params={"status": "queued", "limit": 1}).json()
    assert ([p["id"] for p in page["data"]], page["has_more"]) == ([second], True)
    page = service.http.get("/projects", params={"status": "queued", "after": second}).json()
    assert ([p["id"] for p in page["data"]], page["has_more"]) == ([first], False)
    for project in (first, second):
        assert service.http.delete(f"/projects/{project}").status_code == 204
        refusal(service.http.get(f"/projects/{project}"), 404)


def test_what_can_change_depends_on_the_status(service, settings):
    project = service.create(settings)

    def patch(**changes):
        return service.http.patch(f"/projects/{project}", json=changes)

    assert patch(rank=None, alpha=3).json().items() >= {"rank": 16, "alpha": 3, "max_steps": 8}.items()
    refusal(patch(rnk=None), 422)
    refusal(patch(dataset_path="/etc/passwd"), 422)
    service.act(project, "start")
    assert patch(name="'; DROP TABLE jobs; --").json()["name"] == "'; DROP TABLE jobs; --"
    refusal(patch(memory_limit="2GiB"), 409)
    service.act(project, "pause")
    assert patch(memory_limit="2GiB").json()["memory_limit"] == 2**31
    assert refusal(patch(rank=2), 409)["param"] == "rank"
    by_path = [{"kind": "perplexity", "path": settings["dataset_path"]}]
    assert refusal(patch(evaluations=by_path), 409)["param"] == "evaluations"


def test_an_upload_is_previewed_or_refused_with_the_reason(service):
    def preview(name, content, **params):
        upload = service.http.post("/datasets", files={"file": (name, content)}).json()["id"]
        response = service.http.get(f"/datasets/{upload}/preview", params=params)
        service.http.delete(f"/datasets/{upload}").raise_for_status()
        return response

    found = preview("a.csv", "q;a\nthé?;prêt\nb;c\n".encode("cp850"), rows=1, encoding="cp850").json()
    assert (found["rows"], found["has_more"], found["shape"]) == ([["thé?", "prêt"]], True, "pair")
    assert "a.pdf is a PDF" in refusal(preview("a.pdf", b"%PDF-1.7"), 422)["message"]
    assert refusal(preview("a.csv", b"q,a", encoding="runes"), 422)["param"] == "encoding"


def test_uploads_are_stored_once_by_hash_and_kept_while_in_use(service, settings):
    content = b"question;answer\r\ntea?;yes\r\n"
    one, other = (
        service.http.post("/datasets", files={"file": (name, content)}).json()
        for name in ("../é.csv", "b.csv")
    )
    stored = service.home / "datasets" / hashlib.sha256(content).hexdigest()
    assert list(stored.parent.iterdir()) == [stored]
    assert (stored.read_bytes(), one["filename"], one["size_bytes"]) == (content, "é.csv", len(content))
    assert service.http.get("/datasets").json()["data"] == [other, one]
    assert service.http.get(f"/datasets/{one['id']}").json() == one

    job = settings | {"dataset_path": None, "dataset_id": one["id"]}
    report = service.http.post("/data-reports", json=job).json()
    assert [s["text"] for s in report["samples"][0]["segments"] if s["trained"]] == ["yes<|im_end|>"]
    assert (
        "é.csv"
        in refusal(service.http.post("/data-reports", json=job | {"max_seq_length": 4}), 422)["message"]
    )

    project = service.create(job)
    assert project in refusal(service.http.delete(f"/datasets/{one['id']}"), 409)["message"]
    service.http.delete(f"/projects/{project}")
    for upload, left in ((one, True), (other, False)):
        assert service.http.delete(f"/datasets/{upload['id']}").status_code == 204
        assert stored.exists() == left


def test_a_create_that_is_sent_again_makes_nothing_new(service, settings):
    def send(path, key, **body):
        return service.http.post(path, headers={"Idempotency-Key": key}, **body)

    with ThreadPoolExecutor(6) as threads:
        made = set(threads.map(lambda _: send("/projects", "one", json=settings).json()["id"], range(6)))
    assert len(made) == 1
    assert send("/projects", "two", json=settings).json()["id"] not in made
    assert made.pop() in refusal(send("/projects", "one", json=settings | {"rank": 2}), 409)["message"]

    first, second = (send("/datasets", "one", files={"file": ("a.txt", b"one")}).json() for _ in range(2))
    assert first == second
    refusal(send("/datasets", "one", files={"file": ("a.txt", b"other")}), 409)
    assert [path.name for path in (service.home / "datasets").iterdir()] == [first["sha256"]]


def test_only_a_completed_adapter_is_merged_or_started_from(service, settings):
    http, adapter = service.http, service.create(settings)
    full = complete(service, service.create(settings | {"method": "full", "rank": 16}))

    def heir(project):
        return http.post("/projects", json=settings | {"initial_project": project, "rank": 16})

    for route in ("merges", "evaluations"):
        assert "status is created" in refusal(http.post(f"/projects/{adapter}/{route}"), 409)["message"]
    assert "status is created" in refusal(heir(adapter), 422)["message"]
    for response in (heir(full), http.post(f"/projects/{full}/merges")):
        assert "method=full" in refusal(response, 422)["message"]
    assert refusal(http.post(f"/projects/{full}/evaluations"), 422)["param"] == "evaluations"

    waiting = heir(complete(service, adapter)).json()["id"]
    assert waiting in refusal(http.delete(f"/projects/{adapter}"), 409)["message"]
    complete(service, waiting)
    assert http.delete(f"/projects/{adapter}").status_code == 204


def test_a_job_keeps_its_project_and_its_files_until_it_has_ended(service, settings):
    http, project = service.http, complete(service, service.create(settings | {"priority": 9}))
    at, upload = (
        f"/projects/{project}",
        http.post("/datasets", files={"file": ("a.txt", b"Tea.")}).json()["id"],
    )

    def send(kind="evaluations", **body):
        return http.post(f"{at}/{kind}", json=body, headers={"Idempotency-Key": "one"})

    with ThreadPoolExecutor(3) as threads:
        made = threads.map(lambda _: send(evaluations=[{"kind": "perplexity", "id": upload}]), range(3))
    (job,) = {response.json()["id"] for response in made}
    assert job in refusal(send("merges"), 409)["message"]
    assert "Did you mean" in refusal(send("merges", dtyp="fp32"), 422)["message"]
    later = http.post(f"{at}/merges").json()["id"]
    listed = [(j["id"], j["kind"], j["queue_position"]) for j in http.get(f"{at}/jobs").json()["data"]]
    assert listed == [(later, "merge", 2), (job, "evaluate", 1)]
    assert http.post(f"{at}/jobs/{later}/cancel").json()["status"] == "cancelled"

    with Store(service.home, service.environment["LORAWORKS_DATABASE_URL"]) as store:
        attempt = store.claim()
        for path in (at, f"/datasets/{upload}"):
            assert job in refusal(http.delete(path), 409)["message"]
        refusal(http.delete(f"{at}/jobs/{job}"), 409)
        assert http.post(f"{at}/jobs/{job}/cancel").json()["phase"] == "cancelling"
        store.do(jobs.complete, attempt, {"evaluations": []})
    assert http.get(f"{at}/jobs/{job}").json().items() >= {"status": "cancelled", "result": None}.items()
    assert service.progress(project)["status"] == "completed"
    for path in (f"/datasets/{upload}", f"{at}/jobs/{job}", at):
        assert http.delete(path).status_code == 204


def test_a_queued_project_says_why_it_waits_and_can_be_moved_up(service, settings):
    _, last = service.run(settings), service.run(settings)
    assert "No worker is running" in service.progress(last)["queue_note"]
    assert service.http.patch(f"/projects/{last}", json={"priority": 1}).json()["queue_position"] == 1
    listed = service.http.get("/projects", params={"status": "queued"}).json()["data"]
    assert [p["queue_position"] for p in listed] == [
        service.progress(p["id"])["queue_position"] for p in listed
    ]


def test_the_reference_describes_every_route_and_setting(service):
    assert service.http.get(f"{service.url}/healthz").json() == {"status": "ok"}
    schema = service.http.get(f"{service.url}/openapi.json").json()
    assert all(operation["description"] for path in schema["paths"].values() for operation in path.values())
    fields = schema["components"]["schemas"]["Spec"]["properties"]
    assert all(field["description"] for field in fields.values())
    assert fields["rank"]["minimum"] == 1


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")
def test_the_api_process_has_no_torch(service, settings):
    service.create(settings)
    assert not any("torch" in mapping.path for mapping in psutil.Process(service.process.pid).memory_maps())
