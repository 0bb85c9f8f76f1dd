"""Sweeps on a real database, with the test in the place of the workers."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select, update

from app.context import Context
from app.keys import logic as keys
from app.projects import logic as projects
from app.settings import Settings
from app.store import jobs
from app.store.store import Store as Backends
from app.store.tables import JobRow, KeyRow, ProjectRow
from app.sweeps import logic
from app.sweeps.advance import SweepAdvancer
from loraworks.errors import ConflictError, NotFoundError, SpecError, TrainingError
from loraworks.spec.sweep import SweepSpec
from tests.support.store import Store

RATES = {"learning_rate": [0.001, 0.002, 0.003, 0.004, 0.005]}


@pytest.fixture(scope="module")
def backends(tmp_path_factory, new_database):
    home, url, roots = tmp_path_factory.mktemp("home"), new_database(), tmp_path_factory.getbasetemp()
    with Store(home, url) as store:
        opened = Backends.open(Settings(home=home, database_url=url, data_roots=str(roots)))
        yield store, opened
        opened.database.engine.dispose()


class Sweep:
    def __init__(self, backends, settings, name, limits, options):
        self.store, self.backends = backends
        owner = self.store.key(name, **limits)
        self.context = Context(**vars(self.backends), caller=keys.caller_of(self.store.database, owner))
        self.asked = SweepSpec.parse({"spec": settings, "space": RATES} | options)
        self.id = logic.create(self.context, self.asked, "once")["id"]

    def advanced(self, rounds=6):
        """Each round is that of an API process that has just started."""
        for _ in range(rounds):
            SweepAdvancer(self.backends).advance_all()
        with self.store.database.read() as session:
            return logic.describe(self.context, session, logic.find(self.context, session, self.id))

    def statuses(self):
        return [trial.status for trial in self.advanced()["trials"]]

    def report(self, attempt, *losses, **more):
        curve = [((n + 1) / 5, loss) for n, loss in enumerate(losses)]
        self.store.do(
            jobs.heartbeat, attempt, 60, progress={"eval_loss": losses[-1], "held_out_curve": curve} | more
        )

    def complete_next(self, loss, **more):
        self.report(attempt := self.store.claim(), *[loss] * 5, **more)
        self.store.do(jobs.complete, attempt)

    def count_projects(self):
        owned = select(func.count()).where(ProjectRow.owner == self.context.caller.id)
        return self.store.do(lambda session: session.scalar(owned))


@pytest.fixture
def new_sweep(backends, settings):
    made = []

    def new_sweep(limits=None, **options):
        made.append(Sweep(backends, settings, secrets.token_hex(4), limits or {}, options))
        return made[-1]

    yield new_sweep
    backends[0].do(lambda session: session.execute(update(KeyRow).values(revoked_at=0)))
    SweepAdvancer(backends[1]).advance_all()
    backends[0].do(lambda session: session.execute(update(JobRow).values(state="cancelled")))


def test_trials_wait_at_each_rung_and_only_the_best_is_resumed_to_its_end(new_sweep):
    sweep = new_sweep({"max_queued_jobs": 1}, trials=4, max_parallel=2)

    def run_to_next_rung(*losses):
        sweep.advanced()
        sweep.report(attempt := sweep.store.claim(), *losses)
        sweep.advanced()
        assert sweep.store.do(jobs.pending_stop, attempt) == "pause"
        sweep.store.do(jobs.requeue, attempt)

    for loss in (2.4, 2.1, 2.2, 2.3):
        run_to_next_rung(loss)
    assert sweep.statuses() == ["queued", "paused", "paused", "paused"]
    assert "may have 1 job(s) queued" in sweep.advanced()["note"]
    run_to_next_rung(2.4, 1.9)
    run_to_next_rung(2.1, 1.8)
    sweep.advanced()
    sweep.report(last := sweep.store.claim(), 2.2, 1.7)
    assert sweep.statuses() == ["paused", "paused", "running", "paused"]
    assert sweep.store.do(jobs.pending_stop, last) is None  # it was promoted before it had stopped

    leader = sweep.advanced()["trials"][2].project_id
    projects.apply_transition(sweep.context, leader, jobs.pause)
    sweep.store.do(jobs.requeue, last)
    assert sweep.statuses() == ["paused"] * 4  # a user's pause is not the sweep's to undo
    projects.apply_transition(sweep.context, leader, jobs.resume)
    sweep.complete_next(1.0)
    assert sweep.statuses() == ["pruned", "pruned", "completed", "pruned"]
    assert sweep.advanced()["status"] == "completed"
    assert "0.002, is the lowest that was tried" in sweep.advanced()["note"]


def test_weak_trials_are_pruned_failed_ones_are_passed_over_and_the_best_is_named(new_sweep):
    sweep = new_sweep(trials=4, max_parallel=2)
    assert sweep.statuses() == ["queued", "queued"]
    sweep.complete_next(1.0)
    sweep.report(weak := sweep.store.claim(), 2.0)
    assert sweep.statuses() == ["completed", "running", "queued", "queued"]
    sweep.store.do(jobs.requeue, weak)
    sweep.store.do(jobs.fail, sweep.store.claim(), TrainingError("It is NaN."))
    sweep.complete_next(0.5)
    sweep.advanced()
    sweep.report(weak := sweep.store.claim(), 2.0, 1.5)
    sweep.advanced()
    assert sweep.store.do(jobs.pending_stop, weak) == "cancel"
    sweep.store.do(jobs.requeue, weak)

    ended = sweep.advanced()
    assert [trial.status for trial in ended["trials"]] == ["completed", "pruned", "failed", "completed"]
    assert (ended["status"], ended["best"], ended["best"].eval_loss) == ("completed", ended["trials"][3], 0.5)
    assert (
        sweep.store.job(ended["best"].project_id).spec["learning_rate"]
        == ended["best"].settings["learning_rate"]
    )
    with pytest.raises(ConflictError, match="already completed"):
        logic.cancel(sweep.context, sweep.id)
    projects.remove(sweep.context, ended["best"].project_id)
    assert sweep.advanced()["best"] == ended["best"].model_copy(update={"project_id": None})
    logic.remove(sweep.context, sweep.id, with_projects=True)
    assert sweep.count_projects() == 0


def test_several_processes_and_a_crash_before_a_start_give_each_trial_once(new_sweep, monkeypatch):
    sweep = new_sweep(max_parallel=5)
    assert logic.create(sweep.context, sweep.asked, "once")["id"] == sweep.id
    with pytest.raises(ConflictError, match="from another request"):
        logic.create(sweep.context, sweep.asked.model_copy(update={"trials": 2}), "once")

    def die(*arguments, **options):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(projects, "start", die)
        sweep.advanced()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sweep.advanced, [6] * 4))
    for loss in range(5):
        sweep.complete_next(loss + 1.0)
    ended = sweep.advanced()
    assert sorted(trial.settings["learning_rate"] for trial in ended["trials"]) == RATES["learning_rate"]
    assert (ended["status"], sweep.count_projects(), sweep.store.claim()) == ("completed", 5, None)


def test_cancelling_a_sweep_cancels_its_trials_and_keeps_the_best_so_far(new_sweep):
    sweep, other = new_sweep(max_parallel=3), new_sweep(trials=1)
    logic.cancel(other.context, other.id)
    for action in (logic.cancel, lambda *arguments: logic.remove(*arguments, with_projects=True)):
        with pytest.raises(NotFoundError):
            action(other.context, sweep.id)
    with pytest.raises(ConflictError, match="Cancel it"):
        logic.remove(sweep.context, sweep.id, with_projects=False)
    sweep.advanced()
    sweep.complete_next(1.0)
    running = sweep.store.claim()

    assert logic.cancel(sweep.context, sweep.id)["best"].number == 1
    assert sweep.statuses() == ["completed", "cancelled", "cancelled"]
    assert (sweep.store.do(jobs.pending_stop, running), sweep.store.claim()) == ("cancel", None)
    projects.start(sweep.context, sweep.advanced()["trials"][2].project_id, only_if_created=True)
    assert sweep.store.claim() is None
    logic.remove(sweep.context, sweep.id, with_projects=False)
    assert sweep.count_projects() == 3


def test_trials_keep_to_their_keys_limits_and_end_with_the_key(new_sweep):
    sweep = new_sweep({"max_queued_jobs": 1, "max_running_jobs": 1})
    assert "may have 1 job(s) queued" in sweep.advanced()["note"]
    assert sweep.store.claim() and sweep.advanced() and sweep.store.claim() is None
    sweep.store.do(lambda session: session.execute(update(KeyRow).values(revoked_at=0)))
    ended = sweep.advanced()
    assert (ended["status"], ended["note"]) == ("cancelled", "Its API key was revoked.")
    assert {trial.status for trial in ended["trials"]} == {"cancelled"}


def test_with_no_space_the_others_wait_until_the_first_trial_has_resolved_auto(new_sweep, settings):
    sweep = new_sweep(spec=settings | {"learning_rate": "auto"}, space={}, max_parallel=3)
    assert sweep.statuses() == ["queued"]
    sweep.report(first := sweep.store.claim(), 1.0, schedule={"learning_rate": 0.01, "warmup_ratio": 0.1})
    trials = sweep.advanced()["trials"]
    stored = [sweep.store.job(trial.project_id).spec for trial in trials[1:3]]
    assert [(spec["learning_rate"], spec["warmup_ratio"]) for spec in stored] == [
        (0.0316, 0.1),
        (0.00316, 0.1),
    ]
    sweep.store.do(jobs.complete, first)
    projects.remove(sweep.context, sweep.advanced()["best"].project_id)
    assert sweep.advanced()["best"].settings == {"learning_rate": 0.01, "warmup_ratio": 0.1}


def test_a_trial_on_data_that_has_changed_fails_however_low_its_loss(new_sweep):
    sweep = new_sweep(trials=3)
    sweep.advanced()
    sweep.complete_next(2.0, data_fingerprint="old")
    sweep.complete_next(1.0, data_fingerprint="new")
    sweep.report(running := sweep.store.claim(), 0.5, data_fingerprint="new")
    assert sweep.statuses() == ["completed", "failed", "failed"]
    assert (sweep.advanced()["best"].number, sweep.store.do(jobs.pending_stop, running)) == (1, "cancel")
    assert "data has changed" in sweep.advanced()["trials"][1].error_message


def test_a_space_that_does_not_suit_the_model_is_refused_before_any_trial(new_sweep):
    with pytest.raises(SpecError, match="heads_learning_rate has no effect without heads"):
        new_sweep(space={"heads_learning_rate": [0.1, 0.2]})


def test_a_sweep_fails_only_if_no_trial_completes(new_sweep):
    sweep = new_sweep(trials=2)
    projects.remove(sweep.context, sweep.advanced()["trials"][0].project_id)
    sweep.store.do(jobs.fail, sweep.store.claim(), TrainingError("It is NaN."))
    ended = sweep.advanced()
    assert (ended["status"], ended["note"], ended["best"]) == (
        "failed",
        "No trial completed. It is NaN.",
        None,
    )
