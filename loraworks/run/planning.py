"""The third stage of a run, which decides how steps are split, and `loraworks plan`, which stops there."""

from dataclasses import replace
from functools import partial
from typing import Any

from loraworks.data.readers.sources import Uploads
from loraworks.devices.meters import MemoryMeter
from loraworks.devices.selection import device_name
from loraworks.distributed.group import join_ranks
from loraworks.formats.plan import MemorySavings, Plan, PlanReport
from loraworks.ipc.progress import ProgressReporter
from loraworks.memory.insufficient import InsufficientMemoryError
from loraworks.planning.advice import suggestions
from loraworks.planning.estimate import estimate, working_memory
from loraworks.planning.tuner import Tuner
from loraworks.run.load import LoadedRun, can_shard, load, open_device, with_sharding_fallback
from loraworks.run.prepare import PreparedRun, prepare
from loraworks.spec import Spec
from loraworks.tasks.registry import task_builder, task_workload


def measure_plan(run: LoadedRun, memory_kills: int = 0) -> Plan:
    tuner = Tuner(run.spec, run.task, run.meter, run.ranks, run.builder.order, run.builder.mean_length)
    return replace(tuner.plan(memory_kills), compiled=run.fast_path.compiled)


def plan_conditions(run: LoadedRun, memory_kills: int) -> list[Any]:
    """Return what a measured plan depends on. A resumed run reuses its plan if these are unchanged."""
    spec, ranks = run.spec, run.ranks
    settings = (
        spec.mixed_precision,
        spec.memory_limit,
        spec.micro_batch_tokens,
        spec.use_gradient_checkpointing,
        spec.compile,
    )
    return [
        *ranks.all_gather(device_name(run.device)),
        run.parallelism,
        run.fast_path.used,
        *(part for part in ("packing", "chunked_loss") if part in run.fast_path.unused_parts),
        all(ranks.all_gather(run.fast_path.compiled)),
        memory_kills,
        *ranks.broadcast(lambda: settings),
    ]


def describe_plan(run: LoadedRun, plan: Plan) -> PlanReport:
    return _report(
        run,
        run.meter,
        fits=True,
        gradient_checkpointing=plan.checkpointed_layers > 0,
        parameters_per_rank=run.parameters_per_rank,
        fast_path=run.fast_path,
        **vars(plan),
    )


def run_planning(spec: Spec, uploads: Uploads, device_memory: int | None) -> PlanReport:
    """Measure how the job fits on this machine, or estimate it for a device with `device_memory` bytes."""
    if device_memory:
        return estimate(spec, partial(task_workload, spec, uploads), device_memory)
    ranks = join_ranks(spec)
    with ranks.sharing_errors():
        run = prepare(spec, partial(task_builder, uploads=uploads), ranks, ProgressReporter())
        run.builder.only_plans = True
        return with_sharding_fallback(run, _load_and_measure)


def _load_and_measure(run: PreparedRun) -> PlanReport:
    with open_device(run) as meter:
        try:
            run = load(run, meter, ProgressReporter())
            plan = measure_plan(run)
        except InsufficientMemoryError as error:
            if can_shard(run):
                raise
            report = _report(run, meter, fits=False, peak_memory_bytes=error.needed, reason=error.message)
            return _with_advice(report, run, None)
        return _with_advice(describe_plan(run, plan), run, plan)


def _report(run: PreparedRun, meter: MemoryMeter, **fields: Any) -> PlanReport:
    return PlanReport(
        device=device_name(run.device),
        num_devices=run.ranks.size,
        parallelism=run.parallelism,
        mixed_precision=run.spec.mixed_precision,
        memory_budget_bytes=meter.budget,
        examples_per_step=run.builder.order.per_step,
        total_steps=run.builder.order.total_steps,
        trainable_parameters=run.parameter_counts.trained,
        total_parameters=run.parameter_counts.total,
        auto_settings=run.builder.auto_settings,
        **fields,
    )


def _with_advice(report: PlanReport, run: PreparedRun, plan: Plan | None) -> PlanReport:
    """Add what the peak is made of, and what would lower it. There is no plan if the job does not fit."""
    spec, savings = run.spec, plan.savings if plan else MemorySavings()
    longest, length = run.builder.longest_activations(spec, run.dtype, savings.tiled_mlp)
    longest = longest.with_savings(savings)
    if plan:
        layers = plan.checkpointed_layers
        tokens = max([length, *(p.tokens for p in plan.probes if p.tokens <= plan.micro_batch_tokens)])
    else:
        layers, tokens = 0 if spec.use_gradient_checkpointing is False else longest.layers, length
    parts = run.parameter_bytes()
    rest = max(0, report.peak_memory_bytes - sum(parts.values()))
    activations = min(rest, longest.peak(layers) * tokens // length)
    parts |= working_memory(activations, min(rest, plan.kv_cache_bytes or 0) if plan else 0)
    advice = {
        "estimated": False,
        "memory_by_part": parts | {"runtime": max(0, report.peak_memory_bytes - sum(parts.values()))},
        "suggestions": suggestions(
            spec, run.dtype, run.parameter_counts, length, longest, activations, layers
        ),
        "notes": run.all_notes() if isinstance(run, LoadedRun) else list(run.notes),
    }
    return report.model_copy(update=advice)
