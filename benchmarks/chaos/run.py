"""A whole run: upgrade a pool from the release, inject the faults, and check every job.

Faults overlap, which is harsher than one at a time and takes less time: at any moment, up to two workers and
one server may be broken.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import loraworks
from benchmarks.chaos.faults import FAULTS, SERVER_FAULTS, Fault
from benchmarks.chaos.pool import ChaosPool
from benchmarks.chaos.workload import Target, Workload
from tests.support.service import eventually

WORKERS = 4
JOBS_AT_ONCE = 2  # each is the target of at most one worker fault, so other workers are free to take over


def tiny_job(model: str, data: str, steps: int) -> dict[str, object]:
    pinned = {"device": "cpu", "mixed_precision": "no", "micro_batch_tokens": 128}
    schedule = {"rank": 4, "dropout": 0.1, "batch_size": 4, "max_steps": steps, "save_steps": 10}
    schedule |= {"learning_rate": 2e-4}  # the release's workers get no job whose `auto` has since changed
    return {"base_model": model, "dataset_path": data} | pinned | schedule


def run(
    pool: ChaosPool,
    job: dict[str, object],
    count: int,
    seed: int,
    kinds: Iterable[str] = FAULTS,
    say: Callable[[str], None] = print,
) -> None:
    """Raise an AssertionError if a job is lost, ends twice, or differs from an uninterrupted run."""
    workload, chance, started = Workload(pool, job, seed), random.Random(seed), time.monotonic()
    faults = [FAULTS[kind] for kind in kinds]
    plan = [fault for _ in range(count) for fault in chance.sample(faults, len(faults))][:count]

    def log(message: str) -> None:
        say(f"{time.monotonic() - started:6.1f} s  {message}")

    with pool:
        for _ in range(JOBS_AT_ONCE):
            pool.add_worker(pool.release)
        pool.start_released_api()
        for number, folder in enumerate(workload.references):
            loraworks.train(job | {"seed": number}, folder)
        log("upgrading the pool from the release")
        _upgrade_pool(workload)
        _inject(workload, plan, chance, log)
        log("waiting for the last jobs")
        eventually(lambda: not workload.unfinished(), 600)
        workload.check_all()
        ((attempts, lost),) = pool.query(
            "SELECT sum(attempt), (SELECT value FROM counters WHERE name = 'lost_leases') FROM jobs"
        )
    eventually(lambda: not pool.processes(), 5)
    say(f"{count} faults in {time.monotonic() - started:.0f} s: {dict(Counter(f.__name__ for f in plan))}")
    jobs, cancelled = len(workload.seeds), len(workload.cancelled)
    say(f"{jobs} jobs, {attempts} attempts and {lost} lost leases. Each job ended exactly once.")
    say(f"{cancelled} were cancelled. The other {jobs - cancelled} equal an uninterrupted run bit for bit.")
    say("No process is left.")


def _upgrade_pool(workload: Workload) -> None:
    """While the release trains, migrate its database and replace its API, and then each worker in turn."""
    pool = workload.pool

    def has_a_checkpoint(target: Target) -> bool:
        return target.job.step > workload.job["save_steps"]

    _wait_for_target(workload, has_a_checkpoint)
    pool.add_api()
    pool.add_api()
    pool.apis.pop(0).__exit__()
    _wait_for_target(workload, has_a_checkpoint)  # the first jobs may have finished by now
    for worker in pool.workers:
        assert worker.stop() == 0
        worker.start()
    while len(pool.workers) < WORKERS:
        pool.add_worker()


def _inject(workload: Workload, plan: list[Fault], chance: random.Random, log: Callable[[str], None]) -> None:
    """Start each fault once a job is training. A worker fault then continues on a thread of its own."""
    in_progress: dict[Future[None], Target] = {}
    last_hit: dict[str, int] = {}  # each project's step at its last worker fault

    def can_break_worker(target: Target) -> bool:
        for done in [future for future in in_progress if future.done()]:
            del in_progress[done]
            done.result()
        broken = any(other.worker is target.worker for other in in_progress.values())
        # A job must get past its last fault, or it might never finish.
        advanced = target.job.step > last_hit.get(target.job.project, 0)
        return len(in_progress) < JOBS_AT_ONCE and advanced and not broken

    threads = ThreadPoolExecutor(JOBS_AT_ONCE)
    for number, fault in enumerate(plan, 1):
        # Jobs are checked as they end, so that a long run fails early.
        workload.check_ended(but_not=[each.job.project for each in in_progress.values()])
        target = _wait_for_target(workload, bool if fault in SERVER_FAULTS else can_break_worker)
        hit = f"{target.job.project} at step {target.job.step:3}"
        log(f"{number:3}  {fault.__name__:17}  {hit}  ({len(workload.checked)} jobs checked)")
        inject = partial(fault, workload, target, random.Random(chance.random()))
        if fault in SERVER_FAULTS:
            inject()
        else:
            last_hit[target.job.project] = target.job.step
            in_progress[threads.submit(inject)] = target
    for future in in_progress:
        future.result()


def _wait_for_target(workload: Workload, is_suitable: Callable[[Target], bool]) -> Target:
    def find() -> Target | None:
        jobs = workload.unfinished()
        for _ in range(JOBS_AT_ONCE - len(jobs)):
            workload.submit()
        # The job that is furthest along comes first, so that jobs are hit at every stage.
        targets = sorted(workload.targets(jobs), key=lambda target: -target.job.step)
        return next(filter(is_suitable, targets), None)

    return eventually(find, 300)
