"""Results in a terminal. Users' text is always shown as text."""

import json
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loraworks.formats.plan import PlanReport
from loraworks.formats.report import ExportedStep, RunReport, Verdict
from loraworks.system.sizes import format_size
from loraworks.system.terminal import plain, say

out = Console(markup=False, highlight=False, emoji=False)

_SHOWN_CLASSES = 5
# The held-out metrics that a summary shows beside the loss. These kinds are a head's or an objective's own.
_SHOWN_METRICS = ("accuracy/", "f1/", "mae/", "cosine/", "margin/", "chosen_loss/", "good_loss/", "reward/")


def show_facts(facts: Mapping[str, object]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        if value is not None:
            table.add_row(plain(name), plain(value))
    out.print(table)


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(("Note: " if warning else "") + record.getMessage(), "yellow" if warning else "")


def show_log() -> None:
    logger = logging.getLogger("loraworks")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToTerminal(logging.INFO))
    logger.propagate = False


def _plan_facts(plan: PlanReport) -> dict[str, object]:
    trainable, total = plan.trainable_parameters, plan.total_parameters
    several = f" x {plan.num_devices}, {plan.parallelism.upper()}" if plan.num_devices > 1 else ""
    steps = f"{plan.total_steps:,}, each" if plan.total_steps else "Each"
    facts: dict[str, object] = {
        "Device": f"{plan.device}{several}, {plan.mixed_precision.replace('no', 'fp32')}",
        "Parameters": f"{trainable:,} trainable of {total:,} ({trainable / total:.2%})",
        "Steps": f"{steps} of {plan.examples_per_step} {'prompts' if plan.kv_cache_bytes else 'examples'}",
        "Peak memory": f"{format_size(plan.peak_memory_bytes)} of {format_size(plan.memory_budget_bytes)}",
    }
    if plan.memory_by_part:
        parts = plan.memory_by_part.items()
        facts["Of that"] = ", ".join(f"{part} {format_size(size)}" for part, size in parts)
    if plan.fits:
        split = [
            f"up to {plan.micro_batch_tokens} tokens in a micro-batch",
            f"{plan.checkpointed_layers} layers checkpointed",
            *(["activations offloaded"] if plan.offload_activations else []),
            *(["MLPs in tiles"] if plan.tiled_mlp else []),
        ]
        facts["Split"] = ", ".join(split)
    facts["Key-value cache"] = plan.kv_cache_bytes and format_size(plan.kv_cache_bytes)
    facts["Why"] = plan.reason
    facts |= {each.setting: f"auto is {json.dumps(each.value)}. {each.reason}" for each in plan.auto_settings}
    if fast := plan.fast_path:
        compiled = ", compiled" if plan.compiled else ""
        facts["Fast path"] = f"{'on' if fast.used else 'off'}{compiled}. {fast.reason}"
        if fast.parts:  # a plan that an earlier release stored has none
            facts["Parts"] = ", ".join(part.replace("_", " ") for part in fast.parts)
        facts |= {f"No {part.replace('_', ' ')}": reason for part, reason in fast.unused_parts.items()}
        if used := ({"attention": fast.attention} if fast.attention else {}) | fast.kernels:
            facts["Kernels"] = ", ".join(f"{operation}: {name}" for operation, name in used.items())
        if fast.fallbacks:
            facts["Fallbacks"] = " ".join(fast.fallbacks)
    return facts


def show_plan(plan: PlanReport) -> None:
    answer = ("yes" if plan.fits else "no") + (", by an estimate" if plan.estimated else "")
    facts = {"Fits": answer} | _plan_facts(plan)
    if plan.fits and plan.expected_seconds:
        facts["Time"] = f"about {timedelta(seconds=math.ceil(plan.expected_seconds))} for the steps"
    if plan.estimated:  # a measured plan has already logged its notes
        facts["Notes"] = " ".join(plan.notes or [])
    show_facts(facts)
    if plan.suggestions:
        table = Table("To use less", "Saves", "Cost", box=None)
        for each in plan.suggestions:
            table.add_row(f"{each.setting}={each.value}".lower(), format_size(each.saves_bytes), each.cost)
        out.print("", table)


def _score(score: Mapping[str, Any] | None) -> str:
    if not score or score["value"] is None:
        return "none"
    known = None not in (score["low"], score["high"])
    return f"{score['value']:.4g}" + (f" ({score['low']:.4g} to {score['high']:.4g})" if known else "")


def _answer(sample: Mapping[str, Any], side: str, style: str = "") -> Text:
    """Return a sample's answer, below its reasoning if it has any."""
    answer, reasoning = plain(sample[side], style), sample.get(f"{side}_reasoning")
    return Text("\n\n").join([plain(reasoning, "dim"), answer]) if reasoning else answer


def show_comparison(report: Mapping[str, Any]) -> None:
    """Show the base model's answers and scores beside the result's."""
    if report["samples"]:
        table = Table("Prompt", "Before", "After", show_lines=True)
        for sample in report["samples"]:
            table.add_row(
                plain(sample["prompt"], "bold"), _answer(sample, "before"), _answer(sample, "after", "green")
            )
        out.print(table)
    if report.get("evaluations"):
        table = Table("Evaluation", "Measure", "Examples", "Base", "Result")
        for each in report["evaluations"]:
            about = (plain(each[key]) for key in ("name", "measure", "examples"))
            table.add_row(*about, _score(each["base"]), _score(each["result"]))
        out.print(table)
        for each in report["evaluations"]:
            _show_weakest_classes(each)


def _show_weakest_classes(evaluation: Mapping[str, Any]) -> None:
    if weak := [each for each in evaluation.get("classes") or () if each["f1"] < 1][:_SHOWN_CLASSES]:
        confusions = map(
            "{expected} as {predicted} ({count})".format_map, evaluation["confusions"][:_SHOWN_CLASSES]
        )
        show_facts(
            {
                f"Macro F1 of {evaluation['name']}": f"{evaluation['macro_f1']:.4g}",
                "Lowest F1": ", ".join(map("{label} ({f1:.2f})".format_map, weak)),
                "Confusions": ", ".join(confusions) or None,
            }
        )


def show_merge(result: Mapping[str, Any], where: object) -> None:
    size, difference = format_size(result["size_bytes"]), result["check"]["relative_difference"]
    show_facts(
        {
            "Weights": f"{size} of {result['dtype']}, in {result['shards']} shard(s)",
            "Check": f"plain transformers gives the adapter's outputs, to {difference:.1e} of their size",
        }
    )
    out.print(plain(f"The merged model is in {where}"), soft_wrap=True)


def as_overrides(settings: Mapping[str, Any]) -> str:
    """Return the options that give these settings on a command line."""
    values = (json.dumps(value, separators=(",", ":")) for value in settings.values())
    return " ".join(f"--set {shlex.quote(f'{n}={v}')}" for n, v in zip(settings, values, strict=True))


def show_verdicts(verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        out.print(plain(f"Verdict: {verdict.message}", "yellow"))
        if verdict.settings:
            out.print(plain(f"  Try {as_overrides(verdict.settings)}"), soft_wrap=True)


def held_out_facts(report: ExportedStep) -> dict[str, object]:
    """Return a line for each main held-out metric, before and after training, with its interval."""
    before, after = report.held_out_before, report.held_out_after
    own = [name for name in after if name.startswith(_SHOWN_METRICS) and name != "accuracy/next_token"]
    facts: dict[str, object] = {}
    for name in (report.held_out_measure, "perplexity", *own):
        if before.get(name) is not None and after.get(name) is not None:
            interval = report.held_out_intervals_after.get(name, [None])
            spread = "" if None in interval else " ({:.4g} to {:.4g})".format(*interval)
            label = "Perplexity" if name == "perplexity" else f"Held-out {name}"
            facts[label] = f"{before[name]:.5g} before, {after[name]:.5g} after{spread}"
    return facts


def show_report(report: RunReport, where: object) -> None:
    show_comparison(report.model_dump(include={"samples", "evaluations"}))
    facts = _plan_facts(report.plan.model_copy(update={"peak_memory_bytes": report.peak_memory_bytes}))
    facts["Time"] = f"{report.run_seconds:.0f} s, at {report.tokens_per_second:,.0f} tokens a second"
    if report.exported_step < report.steps:
        facts["Exported"] = f"step {report.exported_step} of {report.steps}, which did best on held-out data"
    show_facts(facts | held_out_facts(report))
    show_verdicts(report.verdicts)
    what = "model" if report.spec["method"] == "full" else "adapter"
    out.print(plain(f"The {what} is in {where}"), soft_wrap=True)
