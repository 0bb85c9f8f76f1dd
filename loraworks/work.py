"""The kinds of work that a request can name. Each imports torch only if this process does the work."""

import gc
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from loraworks.engine.reporting import Reporter, Reporting
from loraworks.models.kinds import draws, need_packages, refuse_image_settings
from loraworks.ranks.place import ranks_to_start
from loraworks.ranks.supervisor import on_ranks
from loraworks.spec import Spec

Request = dict[str, Any]


def perform(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    """Raises `Stopped` if the reporter asks for a pause or a cancel."""
    if request["kind"] in ("train", "plan") and not request.get("device_memory") and ranks_to_start(spec):
        return on_ranks(spec, request, reporter)
    return _KINDS[request["kind"]](spec, request, reporter)


@cache
def import_everything() -> None:
    """What a job would import before its first step.

    None of it is garbage. Left alone, the collector spends seconds on it, now and at each probe.
    """
    gc.disable()
    try:
        import loraworks.run.public  # noqa: F401
        from loraworks.models.devices import use_expandable_segments
        from loraworks.models.imports import import_bitsandbytes

        use_expandable_segments()
        import_bitsandbytes()
    finally:
        gc.freeze()
        gc.enable()


def _train(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    import_everything()
    from loraworks.run.training import run_training

    options = {n: request[n] for n in ("uploads", "memory_kills", "may_start_over", "run_id") if n in request}
    resume = request.get("resume", True)
    return run_training(spec, Path(request["output"]), reporter, resume=resume, **options)


def _plan(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    import_everything()
    from loraworks.run.planning import run_planning

    return run_planning(spec, request.get("uploads", {}), request.get("device_memory"))


def _evaluate(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    import_everything()
    from loraworks.evaluation.again import run_evaluation

    return run_evaluation(spec, Path(request["trained"]), request.get("uploads", {}), reporter)


def _merge(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    import_everything()
    from loraworks.export.merge import merge

    between = partial(Reporting(reporter).update, phase="merging")
    return merge(request["trained"], request["output"], dtype=request["dtype"], between=between)


def _data_report(spec: Spec, request: Request, reporter: Reporter) -> dict[str, Any]:
    if draws(spec.base_model):
        need_packages("PIL")
        from loraworks.tasks.diffusion.settling import read_job, report_on

        return report_on(*read_job(spec, request["uploads"], to_train=False))
    from loraworks.data.prepare import prepare
    from loraworks.data.report import data_report
    from loraworks.models.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(spec.base_model)
    refuse_image_settings(spec)
    return data_report(prepare(spec, vocabulary, request["uploads"]))


_KINDS: dict[str, Callable[[Spec, Request, Reporter], dict[str, Any]]] = {
    "train": _train,
    "plan": _plan,
    "evaluate": _evaluate,
    "merge": _merge,
    "data_report": _data_report,
}
