"""The release's own workers keep running against today's database, and fail no job."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import insert, select

from app.store import jobs
from app.store.compatibility import FIRST_RELEASE_FEATURES
from app.store.spec_features import features_of
from app.store.tables import EventRow, WorkerRow
from tests.support import tiny
from tests.support.pool import Worker
from tests.support.service import Service, environment, eventually
from tests.support.store import Store, complete

pytestmark = pytest.mark.serving


def test_the_stored_list_of_the_releases_features_is_true(release):
    schema = release.python(
        "-c", "import json, loraworks; print(json.dumps(loraworks.Spec.model_json_schema()))"
    )
    assert features_of(json.loads(schema)) == FIRST_RELEASE_FEATURES


def changed_model(job, folder, name, **changes):
    shutil.copytree(job["base_model"], folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return str(folder)


def test_the_releases_workers_get_only_plain_jobs_and_any_that_they_fail_are_queued_again(
    release, new_database, job, tmp_path, tmp_path_factory
):
    url, rows = new_database(), tiny.conversations(12)
    weighted = [{"messages": [row["messages"][0], row["messages"][1] | {"weight": 1}]} for row in rows]
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "tea", "completion": "yes"}] * 12)
    for_newer_workers = [
        {"warmup_ratio": 0.1},
        {"learning_rate": "auto"},
        {"max_steps": None},
        {"system_prompt": "Be brief."},
        {"dataset_path": tiny.write_jsonl(tmp_path / "weighted.jsonl", weighted)},
        {"dataset_path": tiny.write_jsonl(tmp_path / "large.jsonl", [{"text": "tea " * 1000}] * 600)},
        {"dataset_path": pairs, "columns": {"prompt": "completion", "completion": "prompt"}},
        {"base_model": changed_model(job, tmp_path / "family", "config.json", model_type="granite")},
        {
            "base_model": changed_model(
                job, tmp_path / "thinker", "tokenizer_config.json", unk_token="<think>"
            )
        },
    ]
    (home := tmp_path / "home").mkdir()
    roots, settings = (
        tmp_path_factory.getbasetemp(),
        {"database_url": url, "storage_url": tmp_path / "storage"},
    )
    with Service(home, roots, "--no-worker", **settings) as api, Store(home, url) as store:
        api.http = api.client(api.http.post("/keys", json={"name": "admin", "admin": True}).json()["key"])
        old = {"id": "old", "hostname": "h", "version": "0.1.0", "devices": [], "draining": False}
        old |= {"device_kind": "cpu", "device_sizes": "1", "started_at": 0, "expires_at": 1e12}
        store.do(lambda session: session.execute(insert(WorkerRow).values(old)))

        begun_by_new_code = api.run(job)
        store.do(jobs.requeue, store.claim())
        kept = [begun_by_new_code, *(api.run(job | changes) for changes in for_newer_workers)]
        api.act(begun_by_new_code, "pause"), api.act(begun_by_new_code, "resume")
        with api.client(api.http.post("/keys", json={"name": "limited"}).json()["key"]) as limited:
            for _ in range(2):  # one job is queued before the key gets its limit, and one after
                kept.append(limited.post("/projects", json=job).json()["id"])
                limited.post(f"/projects/{kept[-1]}/start").raise_for_status()
                api.http.patch("/keys/limited", json={"max_running_jobs": 1}).raise_for_status()
        api.http.post("/plans", json=job, params={"wait": 0, "device_memory": "1GiB"}).raise_for_status()
        api.http.post(f"/projects/{complete(api, api.create(job))}/merges").raise_for_status()
        upload = api.http.post("/datasets", files={"file": ("a.jsonl", Path(pairs).read_bytes())}).json()
        plain = [
            api.run(job | {"filter": {"min_chars": 1}}),
            api.run(job | {"dataset_path": None, "dataset_id": upload["id"]}),
        ]

        assert release.run_program("fail_every_job.py", home=home, **settings).split() == plain
        for project in (*kept, *plain):
            progress = api.progress(project)
            assert (progress["status"], progress["error_message"]) == ("queued", None)
            assert "out of date" in progress["queue_note"]
        events = select(EventRow.status, EventRow.error_message).where(EventRow.project_id == plain[0])
        told = store.do(lambda session: session.execute(events.order_by(EventRow.number)).all())
        assert told == [("queued", None), ("running", None), ("queued", None)]
        (attempt,) = api.http.get(f"/projects/{plain[0]}/attempts").json()["data"]
        assert (attempt["outcome"], attempt["message"]) == ("failed", "The rows cannot be read.")
        assert set(iter(store.take, None)) >= {*plain, begun_by_new_code}


@contextmanager
def released_worker(release, home, **settings):
    home.mkdir()
    variables = environment(PYTHONPATH=release.folder, home=home, **settings)
    with (home / "worker.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-P", "-m", "worker"], env=variables, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def test_a_worker_that_is_left_running_through_the_upgrade_goes_on_working_and_fails_no_job(
    release, postgres, job, tmp_path, tmp_path_factory
):
    roots = tmp_path_factory.getbasetemp()
    settings = {"database_url": postgres.new_database(), "storage_url": tmp_path / "storage"}
    with ExitStack() as stack:
        with release.serve(tmp_path, roots, "--no-worker", **settings) as api:
            stack.enter_context(released_worker(release, tmp_path / "old", data_roots=roots, **settings))
            api.wait(during := api.run(job), "running")
        api = stack.enter_context(Service(tmp_path, roots, "--no-worker", **settings))
        newer, plain = api.run(job | {"warmup_ratio": 0.5, "priority": 9}), api.run(job)
        assert [api.wait(project, "completed")["attempt"] for project in (during, plain)] == [1, 1]
        assert (api.progress(newer)["status"], api.progress(newer)["attempt"]) == ("queued", 0)

        upgraded = Worker(tmp_path / "new", environment(data_roots=roots, **settings))
        stack.callback(upgraded.stop)
        assert api.wait(newer, "completed")["attempt"] == 1
        shown = api.http.get("/workers").json()["data"]
        assert sorted((each["out_of_date"], each["id"] == upgraded.id) for each in shown) == [
            (False, True),
            (True, False),
        ]
        reports = [api.http.get(f"/projects/{each}/artifacts/report.json") for each in (during, plain, newer)]
        tokens = sum(report.json()["tokens"] for report in reports)
        eventually(lambda: api.http.get("/usage").json()["data"][0]["tokens"] == tokens, 30)
    assert "Traceback" not in (tmp_path / "old" / "worker.log").read_text()
