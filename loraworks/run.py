"""A whole run, top to bottom: set up, plan, train, export, report."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from loraworks import outputs
from loraworks.data.report import held_out_rows
from loraworks.data.sources import Uploads
from loraworks.engine.checkpoints import Checkpoint, Checkpoints, found_by_first
from loraworks.engine.loop import Loop, Totals, perplexity
from loraworks.engine.reporting import Reporter, Reporting, Verdict
from loraworks.engine.stepper import Stepper
from loraworks.errors import ConflictError, DoesNotFitError, LoraworksError, writing_to
from loraworks.export.adapter import export_adapter
from loraworks.export.samples import sample_answers
from loraworks.memory.estimate import estimate
from loraworks.memory.exhaustion import unless_out_of_memory
from loraworks.memory.kernel_thread import on_kernel_thread
from loraworks.memory.shortfall import Shortfall
from loraworks.memory.tuner import Plan
from loraworks.ranks.group import Ranks, join
from loraworks.ranks.place import ranks_to_start
from loraworks.ranks.supervisor import on_ranks
from loraworks.readiness import Loaded, Setup
from loraworks.sizes import format_size
from loraworks.spec import Spec, device_size

log = logging.getLogger(__name__)

REPORT_FORMAT = 1
_VERDICTS: tuple[Verdict | None, ...] = (None, "pause", "cancel")  # a later one overrules an earlier


def train(
    spec: Spec | Mapping[str, Any], output: str | os.PathLike[str], *, resume: bool = False
) -> dict[str, Any]:
    """Train, write the adapter under `output`, and return the run's report.

    One device is trained on in this process, and several in a process each. Under torchrun, every
    rank makes this call.

    With `resume`, go on from the newest checkpoint in `output`. Progress goes to the `loraworks`
    logger. Raises a `LoraworksError` that names the cause and the fix.
    """
    return run_training(Spec.parse(spec), Path(output), lambda progress: None, resume=resume)


def plan(spec: Spec | Mapping[str, Any], *, device_memory: int | str | None = None) -> dict[str, Any]:
    """Measure whether and how a job fits on this machine. `fits` and `peak_memory_bytes` are always there.

    With `device_memory`, in bytes or as `"24GiB"`, estimate it for a device of that size, with no weights.
    """
    return run_planning(Spec.parse(spec), {}, None if device_memory is None else device_size(device_memory))


def run_planning(spec: Spec, uploads: Uploads, device_memory: int | None) -> dict[str, Any]:
    if device_memory:
        return estimate(spec, uploads, device_memory)
    if ranks_to_start(spec):
        return on_ranks(spec, {"kind": "plan", "uploads": dict(uploads)}, lambda progress: None)

    def measure() -> dict[str, Any]:
        with setup.loaded() as loaded:
            found = loaded.measure_plan()
            return loaded.describe(found) | setup.advice(found.peak_memory_bytes, found)

    ranks = join(spec)
    with ranks.together():
        setup = Setup(spec, uploads, Reporting(lambda progress: None), ranks)
        try:
            return setup.with_fallback(measure) | {"notes": setup.notes}
        except Shortfall as error:
            refusal = {"fits": False, "peak_memory_bytes": error.needed, "reason": error.message}
            return refusal | setup.describe() | setup.advice(error.needed, None) | {"notes": setup.notes}


def run_training(
    spec: Spec,
    output: Path,
    reporter: Reporter,
    *,
    resume: bool,
    uploads: Uploads | None = None,
    memory_kills: int = 0,
    may_start_over: bool = False,
) -> dict[str, Any]:
    """Raises `Stopped` if the reporter asks for a pause or a cancel.

    With `may_start_over`, checkpoints of a run that has since changed are set aside, not refused.
    """
    if ranks_to_start(spec):
        request = {"kind": "train", "output": str(output), "resume": resume, "uploads": dict(uploads or {})}
        request |= {"memory_kills": memory_kills, "may_start_over": may_start_over}
        return on_ranks(spec, request, reporter)

    def run() -> dict[str, Any]:
        started = time.monotonic()
        setup = Setup(spec, uploads or {}, reporting, ranks)
        return setup.with_fallback(
            lambda: _run(setup, output, reporting, started, memory_kills, may_start_over)
        )

    ranks = join(spec)
    reporting = Reporting(_agreed(reporter, ranks))
    with ranks.together(), writing_to(output), _owning(output, resume) if ranks.first else nullcontext():
        if (report := unless_out_of_memory(run)) is None:
            raise DoesNotFitError(
                "Memory ran out outside a training pass. Free some, or raise memory_limit.", "memory_limit"
            )
        return report


def _agreed(reporter: Reporter, ranks: Ranks) -> Reporter:
    """An order that reaches any rank is obeyed by all, at the same point."""
    return lambda progress: _VERDICTS[int(ranks.most(_VERDICTS.index(reporter(progress))))]


def _run(
    setup: Setup, output: Path, reporting: Reporting, started: float, memory_kills: int, may_start_over: bool
) -> dict[str, Any]:
    ranks = setup.ranks
    start = found_by_first(ranks, lambda: _starting_point(setup, Checkpoints(output), may_start_over))
    if ranks.first:
        outputs.write_json(
            output / outputs.DATA_REPORT, setup.data_report | {"held_out_rows": held_out_rows(setup.data)}
        )

    with setup.loaded() as loaded:
        reporting.update(phase="planning")
        conditions = loaded.conditions(memory_kills)
        stored = Plan(**start.state["plan"]) if start and start.state["conditions"] == conditions else None
        plan = loaded.compiled(stored or loaded.measure_plan(memory_kills))
        log.info(
            "Passes of up to %d tokens; %s at the peak. %s",
            plan.micro_batch_tokens,
            format_size(plan.peak_memory_bytes),
            plan.reason,
        )

        stepper = Stepper(setup.spec, loaded.task, loaded.meter, ranks, plan)
        identity = {
            "spec": setup.asked.model_dump(mode="json"),
            "data": setup.data.fingerprint,
            "conditions": conditions,
        }
        held_out = setup.data.held_out.tolist()
        totals = Loop(
            setup.spec,
            loaded.task,
            stepper,
            setup.order,
            held_out,
            loaded.meter,
            ranks,
            reporting,
            output,
            identity,
        ).run(start)
        stepper.optimizer.state.clear()
        loaded.meter.release()

        reporting.update(phase="exporting", eta_seconds=None)
        result = on_kernel_thread(lambda: _export(loaded, totals, output))
        reporting.update((), eval_loss=result["eval_loss_after"])
        report = {
            "format_version": REPORT_FORMAT,
            "spec": setup.spec.model_dump(mode="json"),
            "plan": loaded.describe(stepper.plan),
            "fast_path": asdict(loaded.fast_path),
            "trainable_parameters": setup.trainable_parameters,
            "total_parameters": setup.total_parameters,
            "steps": totals.step,
            "skipped_steps": totals.skipped_steps,
            "out_of_memory_recoveries": stepper.recoveries,
            "peak_memory_bytes": max(totals.peak_memory_bytes, int(ranks.most(loaded.meter.highest()))),
            "run_seconds": time.monotonic()
            - started
            + (start.state["totals"]["step_seconds"] if start else 0),
            "step_seconds": totals.step_seconds,
            "tokens": totals.tokens,
            "tokens_per_second": totals.tokens / totals.step_seconds,
            "final_loss": totals.loss,
            **result,
            "notes": setup.notes,
        }
    if ranks.first:
        outputs.write_json(output / outputs.REPORT, report)
    log.info(
        "Finished: stock PEFT loads the adapter of step %d and gives the same logits.",
        result["exported_step"],
    )
    return report


def _export(loaded: Loaded, totals: Totals, output: Path) -> dict[str, Any]:
    setup = loaded.setup
    step, after = totals.step, totals.eval_loss
    if setup.spec.load_best_model_at_end and totals.best_step and totals.best_step != step:
        if best := found_by_first(setup.ranks, partial(Checkpoints(output).open, totals.best_step)):
            best.load_weights(loaded.task.parameters)
            step, after = totals.best_step, totals.best_eval_loss
        else:
            setup.notes.append("The best checkpoint is damaged, so the last step was exported.")
    result: dict[str, Any] = {"exported_step": step, "best_step": totals.best_step}
    for when, loss in (("before", totals.eval_loss_before), ("after", after)):
        result |= {
            f"eval_loss_{when}": loss,
            f"perplexity_{when}": None if loss is None else perplexity(loss),
        }

    model = loaded.task.plain_model()
    result["samples"] = sample_answers(model, setup.spec, setup.data)
    # The check's passes need every rank of a sharded base, so the others load back a copy of their own.
    with nullcontext(output) if setup.ranks.first else tempfile.TemporaryDirectory() as folder:
        return result | {"export_check": export_adapter(model, setup.spec, setup.data, result, Path(folder))}


def _starting_point(setup: Setup, checkpoints: Checkpoints, may_start_over: bool) -> Checkpoint | None:
    if not (start := checkpoints.latest()):
        return None
    step = start.state["totals"]["step"]
    if changed := setup.asked.conflicts_with(start.state["spec"]):
        before = start.state["spec"].get(changed[0])
        problem = f"{', '.join(changed)} changed since it was written ({changed[0]} was {before})"
    elif start.state["data"] != setup.data.fingerprint:
        problem = "the data has changed since it was written"
    elif step > setup.order.total_steps:
        problem = f"the run would now end at step {setup.order.total_steps}"
    else:
        return start
    if may_start_over:
        log.warning("The checkpoint of step %d is set aside, and the run starts over: %s.", step, problem)
        for earlier in checkpoints.steps():
            checkpoints.set_aside(earlier, "superseded")
        return None
    raise ConflictError(
        f"Cannot go on from the checkpoint of step {step}: {problem}. Put that back, or start a new run."
    )


@contextmanager
def _owning(output: Path, resume: bool) -> Iterator[None]:
    """Lock the folder, make sure that no earlier run in it is lost, and send the log there."""
    output.mkdir(parents=True, exist_ok=True)
    results = (outputs.ADAPTER, outputs.SINGLE_FILE, outputs.REPORT)
    if not resume and (Checkpoints(output).steps() or any((output / name).exists() for name in results)):
        raise ConflictError(f"{output} already holds a run. Resume it (--resume), or choose another folder.")
    logger = logging.getLogger("loraworks")
    with (output / outputs.LOG).open("a", encoding="utf-8", errors="replace") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"Another run is writing to {output}. Wait for it, or choose another folder."
            ) from None
        handler, level = logging.StreamHandler(stream), logger.level
        handler.setFormatter(logging.Formatter(outputs.LOG_FORMAT))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield
        except LoraworksError as error:
            handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error.message,), None))
            raise
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
