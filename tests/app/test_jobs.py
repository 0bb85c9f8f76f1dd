"""The state machine and the schema, on a real database."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.projects.logic import find
from app.settings import Settings
from app.store import jobs
from app.store.database import Database
from app.store.tables import Base, Project
from loraworks.errors import ConflictError, TrainingError


class Store:
    def __init__(self, home):
        self.database = Database(Settings(home=home))
        self.database.migrate()

    def add(self, name):
        with self.database.write() as session:
            session.add(
                project := Project(id=name, spec={"base_model": "m", "dataset_path": "d"}, created_at=0)
            )
            session.flush()
            jobs.create(session, project)

    def ask(self, transition, name="a"):
        with self.database.write() as session:
            transition(session, find(session, name))
        return self.job(name)

    def do(self, function, *arguments, **options):
        with self.database.write() as session:
            return function(session, *arguments, **options)

    def claim(self, lease=60):
        job = self.do(jobs.claim, lease)
        return job and jobs.Attempt(job.id, job.attempt)

    def job(self, name="a"):
        return self.do(find, name).job


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.add("a")
    store.ask(jobs.start)
    return store


def test_migrations_match_the_tables_and_can_run_at_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        store, *_ = pool.map(Store, [tmp_path] * 3)
    with store.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_no_job_is_claimed_twice(store):
    for number in range(30):
        store.add(str(number))
        store.ask(jobs.start, str(number))
    with ThreadPoolExecutor(8) as pool:
        claimed = [attempt.job_id for attempt in pool.map(lambda _: store.claim(), range(40)) if attempt]
    assert sorted(claimed) == list(range(1, 32))


def test_a_stale_attempt_changes_nothing(store):
    stale = store.claim(lease=-1)
    store.do(jobs.sweep, 5)
    current = store.claim()
    store.do(jobs.sweep, 5)
    assert not store.do(jobs.beat, stale, 60, progress={"current_step": 9})
    store.do(jobs.complete, stale)
    store.do(jobs.crash, stale, "late", 1)
    job = store.job()
    assert (job.state, job.attempt, job.crashes, job.progress) == ("running", 2, 1, {"phase": "starting"})
    assert (store.do(jobs.instruction, stale), store.do(jobs.instruction, current)) == ("lost", None)
    assert job.lease_expires_at == pytest.approx(time.time() + 60, abs=30)


@pytest.mark.parametrize(
    ("ending", "arguments", "after_pause"),
    [
        (jobs.complete, (), "completed"),
        (jobs.fail, (TrainingError("x"),), "failed"),
        (jobs.hand_back, (), "paused"),
        (jobs.crash, ("x", 5), "paused"),
    ],
)
def test_a_cancel_wins_over_every_ending_and_a_pause_over_the_queue(store, ending, arguments, after_pause):
    for name, request, expected in (("a", jobs.cancel, "cancelled"), ("b", jobs.pause, after_pause)):
        attempt = store.claim()
        store.ask(request, name)
        store.do(ending, attempt, *arguments)
        assert store.job(name).state == expected
        if name == "a":
            store.add("b")
            store.ask(jobs.start, "b")


def test_crashes_are_capped_and_handing_back_is_none(store):
    for _ in range(3):
        store.do(jobs.hand_back, store.claim())
    store.do(jobs.crash, store.claim(), "it fell over.", 2, for_memory=True)
    assert (store.job().state, store.job().memory_kills) == ("queued", 1)
    store.do(jobs.crash, store.claim(), "it fell over.", 2)
    assert store.job().state == "failed"
    assert "it fell over" in store.job().error_message
    with pytest.raises(ConflictError):
        store.ask(jobs.cancel)


def test_starting_again_keeps_checkpoints_only_for_the_same_experiment(store):
    for change, folder in (({"memory_limit": 5}, "1-1"), ({"rank": 2}, None)):
        attempt = store.claim()
        store.do(jobs.beat, attempt, 60, folder="1-1")
        store.do(jobs.fail, attempt, TrainingError("x"))
        store.ask(lambda session, project, change=change: setattr(project, "spec", project.spec | change))
        job = store.ask(jobs.start)
        assert (job.id, job.state, job.folder, job.error_message) == (
            attempt.job_id + 1,
            "queued",
            folder,
            None,
        )
