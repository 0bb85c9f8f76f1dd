"""Choosing the fast path's parts and kernels, by comparing them with the plain path before the first step.

This is what makes the fast path safe on a model that it has never seen.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.data.tokens.pictures import NO_PICTURES, runs
from loraworks.errors import LoraworksError, first_line
from loraworks.fast.agreement import LossAndGradients, judge, leaks, loss_and_gradients, probe_loss
from loraworks.fast.attention.hook import Unsupported
from loraworks.fast.backend import Backend
from loraworks.fast.kernels import Kernels
from loraworks.fast.parts import NEEDS_PACKING, NO_PARTS, Part, Parts, ruled_out
from loraworks.fast.path import FastPath, ForwardPath, PlainPath
from loraworks.formats.plan import FastPathReport
from loraworks.models.base import unwrapped
from loraworks.system.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

_CHECKED_WINDOW, _CHECKED_PICTURE_TOKENS = 3, 24
_NOTHING_TO_FUSE = "The model has no layer that can be fused."

# Compares these parts, on these kernels, with the plain path. It returns the plain path if they disagree.
Trial = Callable[[Parts, Backend], tuple[ForwardPath, FastPathReport]]


def choose_path(
    plain: PlainPath,
    examples: Sequence[Example],
    backend: Backend,
    agreed: Callable[[FastPathReport], FastPathReport] = lambda own: own,
) -> tuple[ForwardPath, FastPathReport]:
    """Return the path to train on, activated, and the report of its check.

    A part or a kernel that fails is left out alone. The mix that is returned has been checked as a whole.
    `agreed` turns each rank's own verdict into the one that all ranks follow.
    """
    comparison = _Comparison(plain, _small_batch(sequences_of(examples)))

    def trial(parts: Parts, kernels: Backend) -> tuple[ForwardPath, FastPathReport]:
        path, own = comparison.run(parts, kernels)
        return (path if (report := agreed(own)).used else plain), report

    unused = ruled_out(unwrapped(plain.model), plain.dropout.drops)
    parts = Parts(Part) - unused.keys()
    path, report = trial(parts, backend)
    if not report.used:
        unused |= _failing_parts(trial, parts, _without_kernels(backend))
        if parts := parts - unused.keys():
            path, report = _with_working_kernels(trial, parts, backend)
    if isinstance(path, FastPath) and Part.FUSED_LAYERS in parts and not path.has_fused_layers:
        unused[Part.FUSED_LAYERS] = _NOTHING_TO_FUSE
        if parts == {Part.FUSED_LAYERS}:
            path, report = plain, FastPathReport(False, "No part of the fast path applies to this model.")
    path.activate()
    used = [part.value for part in Part if part in path.parts and part not in unused]
    reasons = {part.value: unused.get(part, report.reason) for part in Part if part not in used}
    return path, replace(report, parts=used, unused_parts=reasons)


def failed_parts(plain: PlainPath, report: FastPathReport) -> list[str]:
    """Return a warning for each part that this kind of model could have had, but that failed its check."""
    expected = {*ruled_out(unwrapped(plain.model), plain.dropout.drops).values()}
    return [
        f"The fast path runs without {part.replace('_', ' ')}. {reason}"
        for part, reason in report.unused_parts.items()
        if report.used and reason not in (*expected, NEEDS_PACKING, _NOTHING_TO_FUSE)
    ]


def _without_kernels(backend: Backend) -> Backend:
    return replace(backend, kernels=Kernels(), attention=())


def _failing_parts(trial: Trial, parts: Parts, backend: Backend) -> dict[Part, str]:
    """Add one part at a time to those that work, and return the others with their reasons."""
    if trial(parts, backend)[1].used:  # so the fault was a kernel's
        return {}
    working, failing = NO_PARTS, dict[Part, str]()
    for part in (part for part in Part if part in parts):
        if part is Part.PREFIX_SHARING and Part.PACKING not in working:
            failing[part] = NEEDS_PACKING
        elif (report := trial(working | {part}, backend)[1]).used:
            working |= {part}
        else:
            failing[part] = report.reason
    return failing


def _with_working_kernels(trial: Trial, parts: Parts, backend: Backend) -> tuple[ForwardPath, FastPathReport]:
    """Start from PyTorch's own operations, add the fused kernels, and then the best attention that works."""
    working = _without_kernels(backend)
    if (report := trial(parts, with_kernels := replace(working, kernels=backend.kernels))[1]).used:
        working = with_kernels
    else:
        fallback = f"The {backend.kernels.name} kernels failed their check and are not used. {report.reason}"
        working = replace(working, fallbacks=(*working.fallbacks, fallback))
    for kernel in backend.attention if Part.PACKING in parts else ():
        if not (report := trial(parts, replace(working, attention=(kernel,)))[1]).used:
            fallback = f"The {kernel.name} attention kernel failed its check and is not used. {report.reason}"
            working = replace(working, fallbacks=(*working.fallbacks, fallback))
            continue
        working = replace(working, attention=(*working.attention, kernel))
        if report.attention == kernel.name:  # it served every layer
            break
    return trial(parts, working)


class _Comparison:
    """Compares fast paths with the plain path on one small batch. The plain path runs only once."""

    def __init__(self, plain: PlainPath, batch: list[Example]) -> None:
        self._plain, self._batch = plain, batch
        self._expected: LossAndGradients | None = None

    def run(self, parts: Parts, backend: Backend) -> tuple[ForwardPath, FastPathReport]:
        plain = self._plain
        backend.kernels.ran.clear()
        try:
            fast = FastPath(plain.model, plain.dropout, plain.dtype, backend, parts)
            report = self._compare(fast)
        except Unsupported as error:
            return plain, FastPathReport(False, f"The fast path does not suit this model: {error}.")
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, LoraworksError):
                raise
            log.debug("The fast path failed its check.", exc_info=True)
            return plain, FastPathReport(False, f"The fast path fails on this model: {_cause(error)}.")
        if not report.used:
            return plain, report
        ran = dict(sorted(backend.kernels.ran.items()))
        return fast, replace(
            report, attention=fast.attention_that_ran(), kernels=ran, fallbacks=fast.fallbacks()
        )

    def _compare(self, fast: FastPath) -> FastPathReport:
        self._expected = self._expected or self._measure(self._plain)
        report = judge(self._expected, self._measure(fast), fast.dtype)
        if Part.PACKING in fast.parts and leaks(fast):
            return FastPathReport(False, "This model carries state from one packed example to the next.")
        if report.used and fast.attention.has_windows and fast.backend.attention:
            return report if (with_windows := self._compare_windows(fast)).used else with_windows
        return report

    def _compare_windows(self, fast: FastPath) -> FastPathReport:
        """Compare the attention kernels with plain matmuls, with a window that is shorter than the batch."""
        backend = replace(fast.backend, attention=())
        reference = FastPath(fast.model, fast.dropout, fast.dtype, backend, fast.parts)
        reference.attention.forced_window = fast.attention.forced_window = _CHECKED_WINDOW
        report = judge(self._measure(reference), self._measure(fast), fast.dtype)
        fast.attention.forced_window = None
        return report

    def _measure(self, path: ForwardPath) -> LossAndGradients:
        path.activate()
        return loss_and_gradients(path.model, lambda: probe_loss(path, self._batch))


def _cause(error: BaseException) -> str:
    """Describe the innermost error. Triton and torch's compiler wrap the one that says what is wrong."""
    while inner := error.__cause__ or getattr(error, "inner_exception", None):
        error = inner
    return f"{type(error).__name__}: {getattr(error, 'error_message', None) or first_line(error)}"


def _small_batch(examples: Sequence[Example]) -> list[Example]:
    """Make three short examples of unequal length from real ones. Two of them start alike.

    If any has a picture, two more show a part of it, and differ in what follows.
    """
    first, last = (each.ids[each.ids >= 0] for each in (examples[0], examples[-1]))
    one, other = first[-20:], last[-14:]
    sequences = [one, other, np.concatenate([one[:8], other[-8:]])]
    pictured = (each for each in examples if (each.ids < 0).any())
    if shown := min(pictured, key=lambda each: (each.ids < 0).sum(), default=None):
        start, end = next(runs(shown.ids))
        picture = np.concatenate([one[:3], shown.ids[start:end][:_CHECKED_PICTURE_TOKENS], one[-1:]])
        sequences += [np.concatenate([picture, rest]) for rest in (one[:6], other[-4:])]
    labels = (
        np.where((np.arange(len(ids)) >= len(ids) // 4) & (ids >= 0), ids, IGNORED) for ids in sequences
    )
    return [
        Example(n, ids, own, pictures=shown.pictures if shown and (ids < 0).any() else NO_PICTURES)
        for n, (ids, own) in enumerate(zip(sequences, labels, strict=True))
    ]
