"""A job's events and checkpoints, the newest first, made from its row and its files.

Steps and checkpoints do not record the time of day, so it is taken to be the job's start plus the steps'
time.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from app.context import Context
from app.inference.models import tuned_name
from app.openai.result_files import REWARDS, TOKEN_ACCURACY
from app.openai.schemas import JobCheckpoint, JobEvent
from app.openai_base import Listing
from app.projects.lines import blocks
from app.projects.logic import output_location
from app.store.tables import ProjectRow
from loraworks.errors import InputError
from loraworks.formats import outputs
from loraworks.formats.checkpoint import CheckpointState

_SECONDS = re.compile(rb'"seconds": ([\d.e+-]+)')
# Events are ordered by number. A step's event has the step's number, and these are the others.
_CREATED, _STARTED, _ENDED = -1, 0, 10**10
_EVENT_METRICS = {
    "step": "step",
    "train_loss": "loss",
    "train_mean_token_accuracy": TOKEN_ACCURACY,
    "full_valid_loss": "eval_loss",
    "full_valid_mean_token_accuracy": f"eval_{TOKEN_ACCURACY}",
    **REWARDS,
}
_ENDINGS = {
    "completed": "The job has successfully completed",
    "cancelled": "The job was cancelled",
    "paused": "The job is paused",
}


def _id(kind: str, project: ProjectRow, number: int) -> str:
    return f"{kind}-{project.id.removeprefix('proj-')}-{number + 1}"


def _before(kind: str, project: ProjectRow, after: str | None) -> int:
    """Parse the number in `after`. Paging goes on from it even if a crash has since undone that step."""
    if after is None:
        return _ENDED + 1
    if not (found := re.fullmatch(rf"{kind}-{project.id.removeprefix('proj-')}-([0-9]+)", after)):
        raise InputError("after should be the id of the last item of the page before.", "after")
    return int(found[1]) - 1


def _time(project: ProjectRow, seconds: float) -> int:
    job = project.job
    return int(min((job.started_at or project.created_at) + seconds, job.completed_at or 2**62))


def events(context: Context, project: ProjectRow, after: str | None, limit: int) -> Listing[JobEvent]:
    job, before, location = project.job, _before("ftevent", project, after), output_location(project)
    chunks = context.storage.read_chunks(f"{location}/{outputs.METRICS}") if location else iter(())
    seconds, lines = _last_lines(chunks, max(0, before - 1), limit + 1)

    found: dict[int, dict[str, Any]] = {
        _CREATED: {"created_at": int(project.created_at), "message": f"Created fine-tuning job: {project.id}"}
    }
    if job.started_at:
        found[_STARTED] = {"created_at": _time(project, 0), "message": "Fine-tuning job started"}
    for line in map(json.loads, lines):
        seconds += line["seconds"]
        found[line["step"]] = _step(line, job.progress.get("total_steps")) | {
            "created_at": _time(project, seconds)
        }
    if message := job.error_message if job.state == "failed" else _ENDINGS.get(job.state):
        level = "error" if job.state == "failed" else "info"
        ended = int(job.completed_at or _time(project, seconds))
        found[_ENDED] = {"created_at": ended, "message": message, "level": level}

    numbers = [number for number in reversed(found) if number < before]
    data = [JobEvent(id=_id("ftevent", project, number), **found[number]) for number in numbers[:limit]]
    return Listing(data=data, has_more=len(numbers) > limit)


def _last_lines(chunks: Iterator[bytes], steps: int, count: int) -> tuple[float, deque[bytes]]:
    """Split the first `steps` lines of metrics: return the earlier ones' time, and the last `count`."""
    seconds, lines = 0.0, deque[bytes]()
    for line in islice((line for block in blocks(chunks) for line in block.splitlines()), steps):
        lines.append(line)
        if len(lines) > count and (found := _SECONDS.search(lines.popleft())):
            seconds += float(found[1])
    return seconds, lines


def _step(line: dict[str, Any], total: int | None) -> dict[str, Any]:
    losses = {"training loss": line["loss"], "full validation loss": line.get("eval_loss")}
    if "reward" in line:
        losses = {"train_reward": line["reward"], "valid_reward": line.get("eval_reward")}
    told = ", ".join(f"{name}={loss:.2f}" for name, loss in losses.items() if loss is not None)
    data = {theirs: line[ours] for theirs, ours in _EVENT_METRICS.items() if ours in line}
    return {
        "type": "metrics",
        "level": "warn" if line.get("skipped") else "info",
        "message": f"Step {line['step']}/{total or '?'}: {told or 'the loss is not finite'}",
        "data": data | {"total_steps": total},
    }


def _token_accuracies(context: Context, location: str | None, steps: list[int]) -> dict[int, float | None]:
    """Return the token accuracy of these steps, which a checkpoint's own state does not have."""
    chunks, wanted = context.storage.read_chunks(f"{location}/{outputs.METRICS}"), set(steps)
    lines = islice((line for block in blocks(chunks) for line in block.splitlines()), max(steps, default=0))
    return {
        step: json.loads(line).get(TOKEN_ACCURACY) for step, line in enumerate(lines, 1) if step in wanted
    }


def checkpoints(
    context: Context, project: ProjectRow, after: str | None, limit: int
) -> Listing[JobCheckpoint]:
    before, location = _before("ftckpt", project, after), output_location(project)
    names = context.storage.sizes(f"{location}/{outputs.CHECKPOINTS}") if location else {}
    whole = (re.fullmatch(r"step-([0-9]+)/state\.json", name) for name in names)
    steps = sorted((int(found[1]) for found in whole if found and int(found[1]) < before), reverse=True)
    data, accuracies = [], _token_accuracies(context, location, steps[:limit])
    for step in steps[:limit]:
        folder = f"{location}/{outputs.checkpoint_folder(step)}"
        state = b"".join(context.storage.read_chunks(f"{folder}/{outputs.CHECKPOINT_STATE}"))
        if not state:  # it was pruned meanwhile
            continue
        totals = CheckpointState.model_validate_json(state).totals
        held_out = totals.latest if totals.latest and totals.evaluated_step == step else {}
        data.append(
            JobCheckpoint(
                id=_id("ftckpt", project, step),
                created_at=_time(project, totals.step_seconds),
                fine_tuning_job_id=project.id,
                fine_tuned_model_checkpoint=tuned_name(project, step),
                step_number=step,
                metrics={
                    "step": step,
                    "train_loss": totals.loss,
                    "train_mean_token_accuracy": accuracies.get(step),
                    "full_valid_loss": held_out.get("loss"),
                    "full_valid_mean_token_accuracy": held_out.get(TOKEN_ACCURACY),
                },
            )
        )
    return Listing(data=data, has_more=len(steps) > limit)
