"""Moving sweeps on: recording the trials that have ended, pausing and pruning others, and adding the next.

Every API process does this, again and again. Each round decides from the rows alone, with the sweep's row
locked, and commits a trial together with its project. So a round may be repeated or cut short at any point,
and no trial is lost or made twice.
"""

import logging
import time
from collections.abc import Sequence
from importlib import import_module

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.context import Context
from app.keys import limits
from app.keys import logic as keys
from app.projects import logic as projects
from app.store.background import run_periodically
from app.store.database import now
from app.store.store import Store
from app.store.tables import SweepRow, TrialRow
from app.sweeps import trials
from app.sweeps.trials import StoredTrial
from loraworks.errors import InputError, NotFoundError, QuotaError, StorageError
from loraworks.formats.sweep import note_on_range
from loraworks.spec.sweep import SweepSpec

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5  # for a sweep that waits for its key's quota, or whose last round failed
_WAITING = "The next trial is waiting. "


class SweepAdvancer:
    def __init__(self, store: Store) -> None:
        self._store = store
        # For each sweep, what its trials were at its last round, and when it gets one even if they are still.
        self._seen: dict[str, tuple[object, float]] = {}

    def start(self) -> None:
        # As often as workers store their progress.
        run_periodically(self.advance_all, 0.25 if self._store.database.is_sqlite else 1)

    def advance_all(self) -> bool:
        """Give a round to each sweep whose trials have changed. The others cost a read, and take no lock.

        Returns whether a trial was started, since another may then be due at once.
        """
        started = False
        with self._store.database.read() as session:
            running = session.execute(select(SweepRow.id, SweepRow.owner).where(SweepRow.status == "running"))
            states = {(id, owner): _state(session, id) for id, owner in running.all()}
        self._seen = {id: self._seen.get(id, (None, 0)) for id, _ in states}
        for (sweep_id, owner), state in states.items():
            if state != self._seen[sweep_id][0] or time.monotonic() >= self._seen[sweep_id][1]:
                self._seen[sweep_id] = state, time.monotonic() + _RETRY_SECONDS
                try:
                    started |= advance(self._store, sweep_id, owner)
                except StorageError:
                    raise
                except Exception:  # one sweep's fault must not hold up the others
                    log.exception("The sweep %s could not be advanced, and will be tried again.", sweep_id)
        return started


def _state(session: Session, sweep_id: str) -> object:
    under_way = trials.of_sweep(session, sweep_id, unrecorded_only=True)
    return [(each.trial, each.row.is_held, each.job and each.job.state) for each in under_way]


def advance(store: Store, sweep_id: str, owner: str) -> bool:
    """Run one round of a sweep, and return whether it started a trial."""
    import_module("optuna")  # it is slow to import, which must not happen under a lock
    caller = keys.caller_of(store.database, owner)
    with store.database.write() as session:
        running = select(SweepRow).where(SweepRow.id == sweep_id, SweepRow.status == "running")
        if not (sweep := session.scalar(running.with_for_update())):
            return False
        if not caller:
            trials.cancel_sweep(session, sweep, "Its API key was revoked.")
            return False
        context = Context(**vars(store), caller=caller)
        asked = SweepSpec.parse(sweep.request)
        found = _bring_up_to_date(session, asked, trials.of_sweep(session, sweep.id))
        trials.note_best(sweep, found)
        not_started, has_resumed = _move_on(context, session, sweep, asked, found)
    if has_resumed:
        context.broker.wake_workers()
    return has_resumed or (bool(not_started) and all(_start(context, sweep_id, id) for id in not_started))


def _bring_up_to_date(session: Session, asked: SweepSpec, found: list[StoredTrial]) -> list[StoredTrial]:
    """Record the trials that have ended, and pause or stop those that must not go on."""
    from loraworks.sweeps.pruning import OTHER_DATA, has_other_data, should_prune

    for index, each in enumerate(found):
        if each.row.outcome:
            continue
        each.row.settings = each.trial.settings  # its run may have resolved them
        if has_other_data(each.trial, so_far := [other.trial for other in found]):
            stopped = trials.stop(session, each)
            found[index] = trials.record(stopped, status="failed", error_message=OTHER_DATA)
        elif each.trial.has_ended:
            found[index] = trials.record(each)
        elif each.trial.is_waiting:
            trials.hold(session, each)
        elif each.trial.status == "running" and should_prune(asked, each.trial, so_far):
            found[index] = trials.stop(session, each, status="pruned")
    return found


def _move_on(
    context: Context, session: Session, sweep: SweepRow, asked: SweepSpec, found: list[StoredTrial]
) -> tuple[list[str], bool]:
    """Take the sweep's next step. Return the projects that are yet to start, and whether one was resumed.

    One step is taken in a round, to keep the lock short. The rows that it changes bring on the next round.
    """
    from loraworks.sweeps.pruning import decided, group_has_room
    from loraworks.sweeps.search import next_settings

    so_far, under_way = [each.trial for each in found], [each for each in found if not each.trial.has_ended]
    not_started = [str(each.row.project_id) for each in under_way if each.job and each.job.state == "created"]
    due = [each for each in under_way if not each.trial.is_waiting]
    if not_started or sum(not each.row.is_held for each in due) >= asked.max_parallel:
        return not_started, False
    if promoted := next((each for each in due if each.row.is_held), None):
        return [], _resume(context, session, sweep, promoted)
    if group_has_room(asked, so_far) and (settings := next_settings(asked, so_far)) is not None:
        try:
            with session.begin_nested():
                return [_add_trial(context, session, sweep, asked, len(found) + 1, settings)], False
        except InputError as error:  # such as an upload that has been deleted
            sweep.note = f"No more trials could be added. {error.message}"
    for trial in decided(so_far):
        if trial.status == "pruned":
            trials.stop(session, found[trial.number - 1], status="pruned")
        else:
            found[trial.number - 1].row.next_rung = trial.next_rung
    if not under_way:
        _end(sweep, found)
    return [], False


def _resume(context: Context, session: Session, sweep: SweepRow, promoted: StoredTrial) -> bool:
    """Queue a promoted trial, within its key's limits. Return False if the sweep has to wait for those."""
    try:
        with session.begin_nested():
            trials.release(session, promoted)
            limits.check_queue(session, context.caller)
            limits.check_bytes(session, context.caller)
    except QuotaError as error:
        sweep.note = _WAITING + error.message
        return False
    if sweep.note and sweep.note.startswith(_WAITING):
        sweep.note = None
    return True


def _add_trial(
    context: Context,
    session: Session,
    sweep: SweepRow,
    asked: SweepSpec,
    number: int,
    settings: dict[str, object],
) -> str:
    from loraworks.sweeps.pruning import first_rung

    name = f"{(asked.spec.name or sweep.id)[:1000]}, trial {number}"
    spec = asked.spec_with(settings | {"name": name})
    project = projects.add(context, session, spec, job_options=asked.job_options(sweep.id))
    row = TrialRow(sweep_id=sweep.id, number=number, settings=settings, project_id=project.id)
    row.next_rung = first_rung(asked)
    session.add(row)
    return project.id


def _end(sweep: SweepRow, found: Sequence[StoredTrial]) -> None:
    sweep.status, sweep.completed_at = "completed" if sweep.best_number else "failed", now()
    if not sweep.best_number:
        cause = next((each.trial.error_message for each in found if each.trial.error_message), sweep.note)
        sweep.note = f"No trial completed. {cause or ''}".strip()
    else:
        sweep.note = sweep.note or note_on_range([each.trial for each in found])


def _start(context: Context, sweep_id: str, project_id: str) -> bool:
    """Queue a trial's project, within its key's limits. Return False if the sweep has to wait for those."""
    note = None
    try:
        projects.start(context, project_id, only_if_created=True)
    except NotFoundError:
        pass  # it has been deleted, which the next round records
    except QuotaError as error:
        note = _WAITING + error.message
    except InputError as error:
        _fail(context, sweep_id, project_id, error.message)
    with context.database.write() as session:
        which = SweepRow.id == sweep_id, SweepRow.status == "running"
        session.execute(update(SweepRow).where(*which).values(note=note))
    return note is None


def _fail(context: Context, sweep_id: str, project_id: str, message: str) -> None:
    with context.database.write() as session:
        session.execute(select(SweepRow.id).where(SweepRow.id == sweep_id).with_for_update())
        for each in trials.of_sweep(session, sweep_id, unrecorded_only=True):
            if each.row.project_id == project_id and each.job and each.job.state == "created":
                trials.stop(session, each, status="failed", error_message=message)
