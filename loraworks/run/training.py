"""A training run, top to bottom: prepare, load, plan, train and export."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from loraworks.devices.kernel_thread import on_kernel_thread
from loraworks.distributed.group import join_ranks
from loraworks.engine.checkpoints import Checkpoint
from loraworks.engine.loop import Baseline, LoopResult, TrainingLoop
from loraworks.engine.step import StepRunner
from loraworks.errors import DoesNotFitError, SpecError, writing_to
from loraworks.evaluation.reward_verdicts import reward_verdicts
from loraworks.evaluation.verdicts import Curves, verdicts
from loraworks.formats import outputs
from loraworks.formats.checkpoint import RunIdentity
from loraworks.formats.plan import FORMAT as PLAN_FORMAT
from loraworks.formats.plan import Plan
from loraworks.formats.provenance import Provenance
from loraworks.formats.report import FORMAT as REPORT_FORMAT
from loraworks.formats.report import RunReport, RunSummary
from loraworks.formats.sweep import rung_steps
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import ProgressCallback, ProgressReporter, ignore_progress
from loraworks.run.export import export
from loraworks.run.folder import locked_output
from loraworks.run.load import LoadedRun, load, open_device, with_sharding_fallback
from loraworks.run.planning import describe_plan, measure_plan, plan_conditions
from loraworks.run.prepare import PreparedRun, prepare
from loraworks.run.resume import find_checkpoint, stored_identity
from loraworks.run.reuse import plan_key, reusable_in
from loraworks.spec import Spec
from loraworks.system.out_of_memory import unless_out_of_memory
from loraworks.system.sizes import format_size
from loraworks.system.versions import installed_versions
from loraworks.tasks.builder import TaskBuilder
from loraworks.tasks.registry import task_builder
from loraworks.trackers.supervisor import tracking

log = logging.getLogger(__name__)

T = TypeVar("T")

# A job with an explicit learning rate gets other defaults for the rest, so a sweep has to pass these on.
_AUTO_TOGETHER = ("learning_rate", "heads_learning_rate", "warmup_ratio")


def run_training(
    request: JobRequest,
    on_progress: ProgressCallback = ignore_progress,
    make_builder: Callable[[Spec], TaskBuilder] | None = None,
) -> RunReport:
    """Train in this process, which may be one rank of several.

    Raises `Stopped` if `on_progress` asks for a pause or a cancel. The spec chooses the task, unless
    `make_builder` is given.
    """
    output = Path(request.output)
    ranks = join_ranks(request.spec)  # the job's processes, one for each device; usually just this one
    started = time.monotonic()
    progress = ProgressReporter(partial(ranks.agree_to_stop, on_progress))
    lock = locked_output(output, request.resume) if ranks.is_main else nullcontext()
    with ranks.sharing_errors(), writing_to(output), lock:
        resumed = ranks.broadcast(partial(stored_identity, request.spec, output))
        make_builder = make_builder or partial(task_builder, uploads=request.uploads, resumed=resumed)

        prepared = _or_does_not_fit(lambda: prepare(request.spec, make_builder, ranks, progress))
        if request.sweep:
            _begin_trial(prepared, request.sweep, progress)
        # These stages are repeated with FSDP if the model does not fit on each of several devices.
        later_stages = partial(
            _load_plan_train_and_export, request=request, progress=progress, started=started
        )
        report = _or_does_not_fit(lambda: with_sharding_fallback(prepared, later_stages))
        judge = reward_verdicts if prepared.spec.grader else verdicts
        found = ranks.broadcast(lambda: judge(report, Curves.read(output / outputs.METRICS)))
        report = report.model_copy(update={"verdicts": found})

        if ranks.is_main:
            outputs.write_json(output / outputs.REPORT, report.to_dict())
        log.info(
            "Finished: the result of step %d was loaded back, and is what was trained.", report.exported_step
        )
        return report


def _begin_trial(run: PreparedRun, sweep: str, progress: ProgressReporter) -> None:
    """Tell the sweep what this trial has prepared, and let it use the base that an earlier one loaded."""
    if not run.builder.held_out:
        raise SpecError(
            "Trials are compared by their held-out loss, but there are too few examples to hold any out. Set "
            "eval_fraction or eval_dataset_path.",
            "eval_fraction",
        )
    auto = {each.setting: each.value for each in run.builder.auto_settings if each.value}
    schedule = {name: auto[name] for name in _AUTO_TOGETHER if name in auto}
    progress.update(data_fingerprint=run.builder.fingerprint, schedule=schedule)
    run.builder.kept_base = reusable_in(sweep).base


def _load_plan_train_and_export(
    prepared: PreparedRun, request: JobRequest, progress: ProgressReporter, started: float
) -> RunReport:
    output = Path(request.output)
    checkpoint = find_checkpoint(prepared, output, request.may_start_over)
    _write_data_report(prepared, output)
    with open_device(prepared, partial(progress.update, phase="loading")) as meter:
        run = load(prepared, meter, progress)

        progress.update(phase="planning")
        identity = _identify(run, request, checkpoint)
        plan = _plan(run, identity, checkpoint, request)

        with ExitStack() as trackers:  # they stay open so that they also show a failed export
            trained = _train(run, plan, identity, checkpoint, request, progress, trackers)

            progress.update(phase="exporting", eta_seconds=None)
            exported, task_result = on_kernel_thread(partial(export, run, trained.state, output, progress))
            progress.update(
                stop_on=(),  # it is too late to stop
                eval_loss=exported.eval_loss_after,
                eval_step=None if exported.eval_loss_after is None else exported.exported_step,
            )

        earlier_seconds = checkpoint.state.totals.step_seconds if checkpoint else 0
        summary = _summarise(run, trained, time.monotonic() - started + earlier_seconds)
    return RunReport(**dict(summary), **dict(exported), **task_result.to_dict(), notes=run.all_notes())


def _or_does_not_fit(stage: Callable[[], T]) -> T:
    """Return `stage()`. Steps recover from running out of memory, and anywhere else it ends the run."""
    if (result := unless_out_of_memory(stage)) is None:
        raise DoesNotFitError(
            "Memory ran out outside a training step. Free some, or raise memory_limit.", "memory_limit"
        )
    return result


def _write_data_report(run: PreparedRun, output: Path) -> None:
    if run.ranks.is_main:
        outputs.write_json(output / outputs.DATA_REPORT, run.builder.data_report)
        for name, content in run.builder.data_files.items():
            with outputs.published(output / name) as path:
                path.write_bytes(content)


def _identify(run: LoadedRun, request: JobRequest, checkpoint: Checkpoint | None) -> RunIdentity:
    """Return what each checkpoint records of this run, for a resumed run to compare itself with."""
    return RunIdentity(
        spec=run.requested.model_dump(mode="json"),
        data=run.builder.fingerprint,
        origin=run.builder.origin,
        auto_settings=run.builder.auto_settings,
        run_id=checkpoint.state.run_id if checkpoint else request.run_id or secrets.token_hex(12),
        conditions=plan_conditions(run, request.memory_kills),
    )


def _plan(run: LoadedRun, identity: RunIdentity, checkpoint: Checkpoint | None, request: JobRequest) -> Plan:
    """Measure how large a micro-batch can be, unless a checkpoint or an earlier trial has the plan."""
    if checkpoint and checkpoint.state.conditions == identity.conditions:
        plan = checkpoint.state.plan
    elif request.sweep:
        plans, key = reusable_in(request.sweep).plans, plan_key(run.spec, identity.data, identity.conditions)
        plan = plans[key] = plans.get(key) or measure_plan(run, request.memory_kills)
    else:
        plan = measure_plan(run, request.memory_kills)
    peak = format_size(plan.peak_memory_bytes)
    log.info(
        "Micro-batches of up to %d tokens; %s at the peak. %s", plan.micro_batch_tokens, peak, plan.reason
    )
    if run.ranks.is_main:
        stored = {"format_version": PLAN_FORMAT, **describe_plan(run, plan).to_dict()}
        outputs.write_json(Path(request.output, outputs.PLAN), stored)
    return plan


def _train(
    run: LoadedRun,
    plan: Plan,
    identity: RunIdentity,
    checkpoint: Checkpoint | None,
    request: JobRequest,
    progress: ProgressReporter,
    trackers: ExitStack,
) -> LoopResult:
    output, baseline = Path(request.output), Baseline()
    if request.sweep:
        key = plan_key(run.spec, identity.data, identity.conditions)
        baseline = reusable_in(request.sweep).baselines.setdefault(key, baseline)
    runner = StepRunner(run.spec, run.task, run.meter, run.ranks, plan)
    loop = TrainingLoop(
        runner,
        order=run.builder.order,
        held_out=run.builder.held_out,
        output=output,
        identity=identity,
        progress=progress,
        extra_evaluations=rung_steps(run.builder.order.total_steps) if request.may_be_pruned else (),
    )
    loop.start(checkpoint, baseline)
    if run.ranks.is_main:
        send_to_trackers = trackers.enter_context(tracking(run.spec, output, identity.run_id, run.task.notes))
        result = loop.run(on_step=send_to_trackers)
    else:
        result = loop.run(on_step=lambda metrics: None)
    runner.optimizer.state.clear()  # to make room for the export
    run.meter.release()
    return result


def _summarise(run: LoadedRun, trained: LoopResult, seconds: float) -> RunSummary:
    state = trained.state
    return RunSummary(
        format_version=REPORT_FORMAT,
        spec=run.spec.model_dump(mode="json"),
        auto_settings=run.builder.auto_settings,
        provenance=Provenance(
            **dict(run.builder.origin),
            data_fingerprint=run.builder.fingerprint,
            versions=installed_versions(),
        ),
        plan=describe_plan(run, trained.plan),
        fast_path=run.fast_path,
        trainable_parameters=run.parameter_counts.trained,
        total_parameters=run.parameter_counts.total,
        training_examples=run.builder.training_examples,
        held_out_examples=len(run.builder.held_out),
        steps=state.step,
        stopped_early=state.step < run.builder.order.total_steps,
        skipped_steps=state.skipped_steps,
        out_of_memory_recoveries=trained.out_of_memory_recoveries,
        peak_memory_bytes=max(state.peak_memory_bytes, int(run.ranks.all_reduce_max(run.meter.job_peak()))),
        run_seconds=seconds,
        step_seconds=state.step_seconds,
        tokens=state.tokens,
        tokens_per_second=state.tokens / state.step_seconds,
        final_loss=state.loss,
    )
