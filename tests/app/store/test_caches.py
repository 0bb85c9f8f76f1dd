"""The size limit of a machine's caches, and deletion reaching them."""

import os
import time
from pathlib import Path

import pytest
from sqlalchemy import delete

from app.settings import Settings
from app.store import caches
from app.store.store import Store
from app.store.tables import DatasetRow
from tests.support.service import Service, eventually, gone


@pytest.fixture
def store(tmp_path):
    store = Store.open(Settings(home=tmp_path, max_cache_bytes=2500))
    store.database.migrate()
    with store.database.write() as session:
        for name in "ab":
            session.add(DatasetRow(id=name, filename=name, sha256=name, size_bytes=1, created_at=0))
    yield store
    store.database.engine.dispose()


def entry(folder, kind, name, hours_ago, version=2):
    """An entry of 1,000 bytes. One of tokens is a folder, and one of images is a file."""
    path = folder / kind / f"v{version}-{name}"
    file = path / "ids.bin" if kind == "tokens" else path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(1000))
    os.utime(path, (time.time() - 3600 * hours_ago,) * 2)
    return path


def test_a_deleted_uploads_entries_go_as_soon_as_no_job_uses_them(store):
    with caches.cache_folder(store, ["a"]) as only_a, caches.cache_folder(store, []) as only_paths:
        pass
    with caches.cache_folder(store, ["b", "a"]) as both:
        with store.database.write() as session:
            session.execute(delete(DatasetRow).where(DatasetRow.id == "b"))
        caches.remove_deleted_uploads(store)
        assert both.exists()
    caches.remove_deleted_uploads(store)
    assert [folder.exists() for folder in (only_a, only_paths, both)] == [True, True, False]


@pytest.mark.parametrize("listed", ['{"format_version": 2, "uploads": ["a"]}', '["a"]', ""])
def test_a_folder_whose_list_of_uploads_cannot_be_read_is_deleted(store, listed):
    with caches.cache_folder(store, ["a"]) as folder:
        (folder / "uploads.json").write_text(listed)
    caches.remove_deleted_uploads(store)
    assert not folder.exists()


@pytest.mark.parametrize("kind", ["images", "teachers", "towers"])
def test_the_least_recently_used_go_first_but_not_what_a_running_job_reads(store, kind):
    with caches.cache_folder(store, ["a"]) as idle:
        entries = {"idle": entry(idle, kind, "x", 4), "new": entry(idle, "tokens", "x", 1)}
    with caches.cache_folder(store, ["b"]) as busy:
        entries |= {"busy": entry(busy, kind, "x", 5), "old": entry(busy, "tokens", "x", 3)}
        caches.trim(store)
    assert {name for name, path in entries.items() if path.exists()} == {"busy", "new"}


def test_entries_of_the_first_release_or_unused_for_a_month_go_whatever_their_size(store, tmp_path):
    shared = tmp_path / "cache"
    outdated, current = entry(shared, "tokens", "x", 1, version=1), entry(shared, "tokens", "x", 2)
    caches.trim(store)
    unused = entry(shared, "images", "x", 24 * 31)
    caches.trim(store)
    assert [path.exists() for path in (outdated, current, unused)] == [False, True, False]


def test_images_that_the_service_may_not_delete_do_not_displace_its_own_entries(store, tmp_path):
    entries = [entry(tmp_path / "cache", "images", name, 1) for name in "xyz"]
    with caches.cache_folder(store, ["a"]) as folder:
        entries.append(entry(folder, "tokens", "x", 2))
    caches.trim(store)
    assert all(path.exists() for path in entries)


@pytest.mark.serving
def test_deletion_reaches_a_workers_tokens_and_the_chat_process(settings, tmp_path, tmp_path_factory):
    with Service(tmp_path, tmp_path_factory.getbasetemp()) as service:
        file = ("chat.jsonl", Path(settings["dataset_path"]).read_bytes())
        upload = service.http.post("/datasets", files={"file": file}).json()["id"]
        project = service.run(settings | {"dataset_path": None, "dataset_id": upload})
        service.wait(project, "completed")
        chat = {"model": project, "messages": [{"role": "user", "content": "tea"}], "max_tokens": 1}
        assert service.http.post(f"{service.url}/v1/chat/completions", json=chat).status_code == 200
        process = service.child("loraworks.chat.process")
        assert list(tmp_path.rglob("ids.bin"))

        assert service.http.delete(f"/projects/{project}").status_code == 204
        assert service.http.delete(f"/datasets/{upload}").status_code == 204
        eventually(lambda: gone(process) and not list(tmp_path.glob("work/*")), 30)
        eventually(lambda: not list(tmp_path.glob("cache/jobs/*")), 30)
        assert not list(tmp_path.rglob("ids.bin"))
