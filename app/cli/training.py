"""`loraworks train` and `loraworks plan`, which run the library in this process."""

import signal
from pathlib import Path

import typer

from app.cli import display
from loraworks import outputs
from loraworks.engine.reporting import Progress, Stopped, Verdict
from loraworks.run import plan, run_training
from loraworks.spec import Spec


def train_here(spec: Spec, output: Path, resume: bool) -> None:
    display.show_log()
    received: list[int] = []

    def ask_to_stop(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one stops at once

    with display.progress_bar() as update:

        def reporter(progress: Progress) -> Verdict | None:
            update(vars(progress))
            # Before training there is nothing to save, and a signal may act at once.
            if progress.phase == "training" and not received:
                signal.signal(signal.SIGINT, ask_to_stop)
                signal.signal(signal.SIGTERM, ask_to_stop)
            return "pause" if received else None

        try:
            report = run_training(spec, output, reporter, resume=resume)
        except Stopped:
            display.say("Stopped at a checkpoint. To go on, run the same command with --resume.")
            raise typer.Exit(128 + received[0]) from None
    display.show_report(report, output / outputs.ADAPTER)


def plan_here(spec: Spec, as_json: bool) -> None:
    display.show_log()
    result = plan(spec)
    if as_json:
        print(outputs.to_json(result, indent=2))
    else:
        display.show_facts({"Fits": "yes" if result["fits"] else "no"} | display.plan_facts(result))
