"""The commands that need no service. Under torchrun, only rank 0 speaks."""

import logging
import signal
from contextlib import nullcontext
from pathlib import Path

import typer

from app.cli import display
from loraworks import outputs
from loraworks.engine.reporting import Progress, Stopped, Verdict
from loraworks.export.merge_options import MergeDtype
from loraworks.ranks.place import place_under_torchrun
from loraworks.spec import Spec
from loraworks.terminal import progress_bar
from loraworks.work import import_everything, perform


def _speak_if_first() -> bool:
    if first := place_under_torchrun().rank == 0:
        display.show_log()
    else:
        logging.getLogger("loraworks").addHandler(logging.NullHandler())
    return first


def train_here(spec: Spec, output: Path, resume: bool) -> None:
    first = _speak_if_first()
    received: list[int] = []

    def ask_to_stop(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one stops at once

    with progress_bar() if first else nullcontext(lambda now: None) as update:

        def reporter(progress: Progress) -> Verdict | None:
            update(vars(progress))
            # Before training there is nothing to save, and a signal may act at once.
            if progress.phase == "training" and not received:
                signal.signal(signal.SIGINT, ask_to_stop)
                signal.signal(signal.SIGTERM, ask_to_stop)
            return "pause" if received else None

        try:
            report = perform(spec, {"kind": "train", "output": str(output), "resume": resume}, reporter)
        except Stopped:
            if first:
                display.say("Stopped at a checkpoint. To go on, run the same command with --resume.")
            # With none received, the signal went to another rank.
            raise typer.Exit(128 + (received[0] if received else signal.SIGTERM)) from None
    if first:
        result = outputs.MODEL if spec.method == "full" else outputs.ADAPTER
        display.show_report(
            report, output / (outputs.SINGLE_FILE if report.get("kind") == "images" else result)
        )


def plan_here(spec: Spec, device_memory: int | None, as_json: bool) -> None:
    first = _speak_if_first()
    result = perform(spec, {"kind": "plan", "device_memory": device_memory}, lambda progress: None)
    if not first:
        return
    if as_json:
        print(outputs.to_json(result, indent=2))
    else:
        display.show_plan(result)


def evaluate_here(spec: Spec, run: Path, as_json: bool) -> None:
    display.show_log()
    spec = spec.model_copy(update={"num_devices": 1, "parallelism": "auto"})
    result = perform(spec, {"kind": "evaluate", "trained": str(run)}, lambda progress: None)
    if as_json:
        print(outputs.to_json(result, indent=2))
    else:
        display.show_comparison(result)


def merge_here(run: Path, output: Path, dtype: MergeDtype, as_json: bool) -> None:
    display.show_log()
    import_everything()
    from loraworks.export.merge import merge

    result = merge(run, output, dtype=dtype)
    if as_json:
        print(outputs.to_json(result, indent=2))
    else:
        display.show_merge(result, output)
