"""What is deleted from storage once nothing needs it."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from sqlalchemy import delete, select

from app.settings import Settings
from app.store import cleanup, jobs, layout
from app.store.storage import Storage
from app.store.tables import JobRow, ProjectRow
from loraworks.errors import TrainingError
from tests.support.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, None) as store:
        yield store


def test_a_changed_projects_old_checkpoints_go_once_the_new_run_has_stored_its_own(store, tmp_path):
    storage = Storage(Settings(home=tmp_path))

    def train_and_fail():
        attempt = store.claim()
        folder = layout.attempt_folder(attempt.job_id, attempt.number)
        (tmp_path / layout.project_path("a", folder)).mkdir(parents=True)
        store.do(jobs.heartbeat, attempt, 60, folder=folder, stored_bytes=100)
        store.do(jobs.fail, attempt, TrainingError("It diverged."))
        return folder

    def kept():
        cleanup.clean_project(store.database, storage, "a")
        sizes = store.do(lambda session: sum(session.scalars(select(JobRow.stored_bytes))))
        return storage.folders(layout.project_path("a")), sizes

    store.queue("a")
    first = train_and_fail()
    store.ask(lambda session, project: setattr(project, "spec", project.spec | {"rank": 2}))
    store.ask(jobs.start)
    assert kept() == ({first}, 100)
    second = train_and_fail()
    assert kept() == ({second}, 100)


@pytest.mark.parametrize("other", ["project", "project/attempt-1"])
def test_a_folder_is_gone_when_its_deletion_returns_even_if_another_was_under_way(tmp_path, other):
    """A request deletes a project's files at the same time as the cleanup task does."""
    storage, start = Storage(Settings(home=tmp_path)), Barrier(2)

    def is_left_after_deleting(location):
        start.wait()
        storage.remove(location)
        return (tmp_path / location).exists()

    for _ in range(10):
        for number in range(100):
            (folder := tmp_path / f"project/attempt-{number % 2}/{number % 10}").mkdir(
                parents=True, exist_ok=True
            )
            (folder / str(number)).touch()
        with ThreadPoolExecutor(2) as pool:
            assert not any(list(pool.map(is_left_after_deleting, ["project", other])))


@pytest.mark.serving
def test_the_parts_of_a_killed_upload_to_s3_are_aborted(store, s3, tmp_path, monkeypatch):
    for name, value in (s3.environment | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    storage = Storage(Settings(home=tmp_path, storage_url=s3.url))
    project, sha256 = secrets.token_hex(4), secrets.token_hex(4)

    def begin_upload(location):
        where = {"Bucket": "pool", "Key": f"a/prefix/{location}"}
        upload_id = s3.files.call_s3("create_multipart_upload", **where)["UploadId"]
        s3.files.call_s3("upload_part", **where, UploadId=upload_id, PartNumber=1, Body=b"weights")
        return upload_id

    def unfinished():
        listed = s3.files.call_s3("list_multipart_uploads", Bucket="pool")
        return {each["UploadId"] for each in listed.get("Uploads", ())}

    store.queue(project)
    killed = store.claim()
    store.do(jobs.crash, killed, "its worker was killed.", 5)
    running = store.claim()
    of_killed, of_running = (
        begin_upload(layout.project_path(project, layout.attempt_folder(each.job_id, each.number), "weights"))
        for each in (killed, running)
    )
    of_dataset = begin_upload(layout.dataset_path(sha256))
    assert unfinished() >= {of_killed, of_running, of_dataset}

    cleanup.clean_project(store.database, storage, project)
    assert unfinished() & {of_killed, of_running, of_dataset} == {of_running, of_dataset}

    store.do(lambda session: session.execute(delete(ProjectRow)))
    cleanup.clean_project(store.database, storage, project)
    monkeypatch.setattr(cleanup, "_LONGEST_UPLOAD_SECONDS", -1)  # its cleanup task is due a day later
    cleanup.clean_dataset(store.database, storage, sha256)
    assert not unfinished() & {of_running, of_dataset}
