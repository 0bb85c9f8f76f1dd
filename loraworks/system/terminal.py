"""Messages and a progress bar on stderr. Users' text is always shown as text."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def plain(value: object, style: str = "") -> Text:
    """Return a value as text, with the control characters that a terminal would act on replaced."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(value)), style)


def say(message: str, style: str = "") -> None:
    err.print(plain(message, style), soft_wrap=True)


@contextmanager
def progress_bar(counts_rows: bool = False) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that shows the progress fields. With no terminal, it prints a line every 10%."""
    columns = (
        TextColumn("{task.description:<10}"),
        BarColumn(20),
        TextColumn("{task.fields[figures]}"),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=err, disable=not (err.is_terminal or err.is_jupyter), refresh_per_second=4
    ) as bar:
        task, printed = bar.add_task("starting", total=None, figures=""), None

        def update(now: Mapping[str, Any]) -> None:
            nonlocal printed
            phase, step, total = now["phase"] or now["status"], now["current_step"], now["total_steps"]
            figures = [f"{'row' if counts_rows else 'step'} {step}/{total}"] if total else []
            measure = "loss" if now.get("current_reward") is None else "reward"
            figures += [] if (value := now.get(f"current_{measure}")) is None else [f"{measure} {value:.3f}"]
            figures += [f"{now['eta_seconds']:.0f} s left"] if now["eta_seconds"] else []
            figures += [f"number {now['queue_position']} in the queue"] if now.get("queue_position") else []
            if start := now.get("expected_start_at"):
                figures += [f"expected to start {datetime.fromisoformat(start).astimezone():%b %d %H:%M}"]
            figures += [now["queue_note"]] if now.get("queue_note") else []
            bar.update(task, description=phase, completed=step, total=total, figures=", ".join(figures))
            if bar.disable and printed != (
                printed := (phase, int(now["progress"] * 10), now.get("queue_note"))
            ):
                say(f"{phase}: {', '.join(figures)}".removesuffix(": "))

        yield update
