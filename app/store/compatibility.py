"""Which workers may run which jobs, while a pool has workers of several versions.

Versions are ordered by their number of features, which only grows, since nothing that was released is
ever removed. A worker claims no job whose `min_features` exceeds its own number. It raises `min_features`
when it finds that it cannot run a job, and when it starts one, so that older code never reads checkpoints
that newer code wrote.

The first release counts as 0 features. Its workers know none of this, and claim any job whose `device`
column names a device of theirs. So that column has a prefix on every job that they must not take. If they
fail a job all the same, a trigger of migration 0002 puts it back for a newer worker.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import case, select
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.spec_features import features_of, unsupported_settings, without_unknown_defaults
from app.store.tables import HIDDEN_DEVICE_PREFIX, JobRow, WorkerRow
from loraworks.errors import SpecError
from loraworks.formats import checkpoint, token_cache
from loraworks.ipc.job_kinds import JOB_KINDS
from loraworks.spec import Spec
from loraworks.spec.job import AS_FIRST_RELEASE

FIRST_RELEASE = 0
AFTER_FIRST_RELEASE = 1  # as `min_features`, it admits every worker that can judge a job by itself
# tests/release checks this file against the released code.
FIRST_RELEASE_FEATURES = frozenset(json.loads(Path(__file__).with_name("first_release.json").read_text()))


@cache
def feature_count() -> int:
    """Return the number of this version's spec features, job kinds and stored formats."""
    spec_features = features_of(Spec.model_json_schema())
    return len(spec_features) + len(JOB_KINDS) + token_cache.FORMAT + checkpoint.FORMAT


def is_out_of_date(worker: WorkerRow) -> bool:
    return worker.features < feature_count()


def first_release_is_running(session: Session) -> bool:
    alive = select(WorkerRow.id).where(WorkerRow.features == FIRST_RELEASE, WorkerRow.expires_at >= now())
    return session.scalar(alive.limit(1)) is not None


def spec_for_workers(spec: Spec) -> dict[str, Any]:
    """Return a spec as it is stored in a job: older workers would refuse newer settings even at defaults."""
    changed = spec.model_dump(mode="json", exclude_defaults=True, exclude={"defaults_version"})
    return dict(without_unknown_defaults(FIRST_RELEASE_FEATURES, spec.to_stored(), changed))


def queued_columns(spec: Spec, device: str, min_features: int) -> dict[str, Any]:
    """Return the columns that tell workers whether they can run a job that is being queued."""
    stored = spec_for_workers(spec)
    if not min_features and (
        unsupported_settings(FIRST_RELEASE_FEATURES, stored) or _has_later_defaults(spec)
    ):
        min_features = AFTER_FIRST_RELEASE
    if min_features:  # without them, the job would be read as one that the first release had stored
        stored |= spec.model_dump(mode="json", include=set(AS_FIRST_RELEASE))
    return {
        "spec": stored,
        "stored_device": (HIDDEN_DEVICE_PREFIX if min_features else "") + device,
        "min_features": min_features,
        "api_features": feature_count(),
        "data_format": token_cache.FORMAT,
    }


def _has_later_defaults(spec: Spec) -> bool:
    """Say whether the first release would give one of the spec's `auto` settings another value."""
    has_auto = spec.learning_rate == "auto" or (spec.num_epochs == "auto" and not spec.max_steps)
    return has_auto and spec.defaults_version > 1


@cache  # every claim uses it
def requiring(min_features: int) -> Mapping[str, Any]:
    """Return the column values that keep a job from the workers that have fewer features than this."""
    return {
        "stored_device": HIDDEN_DEVICE_PREFIX + JobRow.device,
        "min_features": case((JobRow.min_features > min_features, JobRow.min_features), else_=min_features),
    }


def needs_newer_worker(job: JobRow) -> bool:
    """Say whether a newer API queued the job with something that this version lacks or reads differently."""
    if job.api_features <= feature_count():
        return False
    if job.kind not in JOB_KINDS or job.data_format > token_cache.FORMAT:
        return True
    try:
        Spec.parse(job.spec)
    except SpecError:
        return True
    return False
