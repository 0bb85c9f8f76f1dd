"""When queued jobs are expected to start.

The jobs at the front of the queue are laid out in order, each on the machine that has room for it first.
A job whose length is not known is taken to keep its devices, so nothing is promised that depends on it.
"""

import hashlib
import heapq
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, func, select
from sqlalchemy.orm import Session

from app.store import fair_share
from app.store.database import now
from app.store.queue import Offer
from app.store.tables import JOB_NEEDS, DeviceAllocationRow, JobRow, WorkerRow
from app.store.workers import NO_DEVICE, Device
from loraworks.spec import Spec

MAX_JOBS = 500
# Jobs that differ only in these settings take equally long, as the jobs of a sweep do.
_NO_EFFECT_ON_LENGTH = {
    *("name", "priority", "seed", "learning_rate", "lr_scheduler", "warmup_steps", "warmup_ratio"),
    *("rank", "alpha", "dropout", "weight_decay", "max_grad_norm", "dpo_beta"),
    *("kto_beta", "desirable_weight", "undesirable_weight", "orpo_beta", "simpo_beta", "simpo_gamma"),
}
_ABOUT_A_JOB = JobRow.id, JobRow.owner, JobRow.workload, JobRow.progress, JobRow.attempt


def workload_of(owner: str, kind: str, spec: Spec) -> str:
    """Return a hash that is equal for the jobs of one key that should take equally long."""
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude=_NO_EFFECT_ON_LENGTH)
    return hashlib.sha256(json.dumps([owner, kind, settings], sort_keys=True).encode()).hexdigest()[:32]


@dataclass
class _Cached:
    starts: Mapping[int, float] = field(default_factory=dict)
    expires_at: float = 0
    refreshing: threading.Lock = field(default_factory=threading.Lock)


_CACHES: WeakKeyDictionary[object, _Cached] = WeakKeyDictionary()  # by connection pool


def recent_starts(session: Session | Connection) -> Mapping[int, float]:
    """Return `expected_starts` as of about a second ago, so that polls share the work."""
    engine = (session.get_bind() if isinstance(session, Session) else session).engine
    cached = _CACHES.setdefault(engine.pool, _Cached())
    if time.monotonic() >= cached.expires_at and cached.refreshing.acquire(blocking=False):
        try:
            began = time.monotonic()
            cached.starts = expected_starts(session)
            # A large pool is forecast less often, so that this takes at most a twentieth of a core.
            cached.expires_at = began + max(1, 20 * (time.monotonic() - began))
        finally:
            cached.refreshing.release()
    return cached.starts


def expected_starts(session: Session | Connection) -> dict[int, float]:
    """Return the expected start of each queued job that has one, by job id, in seconds since 1970."""
    clock = session.scalar(select(now())) or 0.0
    keys = fair_share.standings(session)
    queued = _front_of_queue(session, [key.owner for key in keys])
    on_devices = JobRow.state == "running", JobRow.device != NO_DEVICE
    running = session.execute(
        select(*_ABOUT_A_JOB, (now() - JobRow.started_at).label("age")).where(*on_devices)
    )
    running_jobs = running.all()
    lengths = _known_lengths(session, queued, running_jobs)
    ends = {job.id: clock + _time_left(job, lengths) for job in running_jobs}
    allocations = session.execute(select(DeviceAllocationRow.device_uuid, DeviceAllocationRow.job_id))
    machines = _Machines(session, clock, {uuid: ends.get(job_id, clock) for uuid, job_id in allocations})

    limits = {key.owner: key.max_running_jobs for key in keys}
    ends_by_key = defaultdict[str, list[float]](list)
    for job in running_jobs:
        ends_by_key[job.owner].append(ends[job.id])
    starts = {}
    for job in sorted(queued, key=lambda job: max(clock, job.not_before)):  # others pass a postponed job
        own_ends, limit = ends_by_key[job.owner], limits.get(job.owner)
        allowed_at = clock if limit is None or len(own_ends) < limit else sorted(own_ends)[-limit]
        length = job.progress.get("eta_seconds") or lengths.get(job.workload, math.inf)
        if (start := machines.place(job, max(allowed_at, job.not_before), length)) < math.inf:
            starts[job.id] = start
            own_ends.append(start + length)
    return starts


def _front_of_queue(session: Session | Connection, owners: Sequence[str]) -> list[Any]:
    """Return the first queued jobs that need a device, with these keys taking turns in this order."""
    turn = func.row_number().over(partition_by=JobRow.owner, order_by=fair_share.ORDER_WITHIN_KEY)
    ranked = select(JobRow.id, turn.label("turn")).where(fair_share.QUEUED).subquery()
    front = select(ranked).order_by(ranked.c.turn).limit(MAX_JOBS + len(owners)).subquery()
    query = select(*_ABOUT_A_JOB, *JOB_NEEDS, JobRow.not_before, front.c.turn)
    query = query.join(front, front.c.id == JobRow.id)
    order = {owner: index for index, owner in enumerate(owners)}
    jobs = session.execute(query.where(JobRow.device != NO_DEVICE))
    return sorted(jobs, key=lambda job: (job.turn, order.get(job.owner, len(order))))[:MAX_JOBS]


def _known_lengths(
    session: Session | Connection, queued: Sequence[Any], running: Sequence[Any]
) -> dict[str, float]:
    """Return the seconds that each workload takes, from uninterrupted jobs that ran it or are running it."""
    lengths = {
        job.workload: job.age + eta
        for job in running
        if job.workload and job.attempt == 1 and (eta := job.progress.get("eta_seconds"))
    }
    workloads = {job.workload for job in (*queued, *running) if job.workload}
    completed = select(JobRow.workload, func.avg(JobRow.completed_at - JobRow.started_at)).where(
        JobRow.workload.in_(workloads), JobRow.state == "completed", JobRow.attempt == 1
    )
    return lengths | {str(row[0]): row[1] for row in session.execute(completed.group_by(JobRow.workload))}


def _time_left(job: Any, lengths: Mapping[str, float]) -> float:
    if (eta := job.progress.get("eta_seconds")) is not None:
        return float(eta)
    return max(0.0, lengths[job.workload] - job.age) if job.workload in lengths else math.inf


class _Machines:
    """The live workers, and the time at which each of their devices is next free."""

    def __init__(self, session: Session | Connection, clock: float, free_at: Mapping[str, float]) -> None:
        live = select(WorkerRow.id, WorkerRow.devices, WorkerRow.features).where(
            WorkerRow.expires_at >= now(), ~WorkerRow.draining
        )
        self._workers = [
            (Offer(worker.id, [Device(**device) for device in worker.devices]), worker.features)
            for worker in session.execute(live)
        ]
        self._free_at = defaultdict(lambda: clock, free_at)
        # For each kind of need, a heap of the workers that meet it. An entry's time may be too early.
        self._candidates: dict[tuple[Any, ...], list[tuple[float, int, list[str], int]]] = {}

    def place(self, job: Any, not_before: float, length: float) -> float:
        """Give the job the devices that are free first, and return its start. Infinity means unknown."""
        heap = self._candidates_for(job)
        while heap and not_before < math.inf:
            noted, index, uuids, count = heap[0]
            chosen = heapq.nsmallest(count, uuids, key=self._free_at.__getitem__)
            if (free_at := self._free_at[chosen[-1]]) > noted:
                heapq.heapreplace(heap, (free_at, index, uuids, count))
                continue
            if (start := max(free_at, not_before)) < math.inf:
                self._free_at.update(dict.fromkeys(chosen, start + length))
            return start
        return math.inf

    def _candidates_for(self, job: Any) -> list[tuple[float, int, list[str], int]]:
        needs = job.device, job.num_devices, job.needed_bytes, job.min_features
        if needs not in self._candidates:
            self._candidates[needs] = []
            for index, (offer, features) in enumerate(self._workers):
                able, count = offer.suitable(job, [d for d in offer.devices if not d.problem])
                if len(able) >= count and features >= job.min_features:
                    self._candidates[needs].append((0, index, [device.uuid for device in able], count))
        return self._candidates[needs]
