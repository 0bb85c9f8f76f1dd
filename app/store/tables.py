"""The tables. Times are seconds since 1970, on the database's clock."""

from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
    false,
    func,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from loraworks.errors import encodable
from loraworks.ipc.job_kinds import JOB_KINDS, TRAIN, JobKind
from loraworks.spec.job import AS_FIRST_RELEASE

NO_KEY = ""  # the owner of what was made before any key existed
HIDDEN_DEVICE_PREFIX = "new:"  # see compatibility.py

# SQLite numbers rows by itself only if the key's type is exactly INTEGER.
_Serial = BigInteger().with_variant(Integer, "sqlite")


class _Text(TypeDecorator[str]):
    """Text with NULs and lone surrogates replaced, since the database or its driver would refuse them."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and encodable(value.replace("\0", "\ufffd"))


class _StoredSpec(TypeDecorator[dict[str, Any]]):
    """A spec as JSON. One that the first release wrote is read with that release's defaults."""

    impl = JSON
    cache_ok = True

    def process_result_value(self, value: dict[str, Any] | None, dialect: Dialect) -> dict[str, Any] | None:
        return value and AS_FIRST_RELEASE | value


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[Any]: JSON, float: Double, str: _Text}


class KeyRow(Base):
    __tablename__ = "keys"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    admin: Mapped[bool]
    metrics_only: Mapped[bool] = mapped_column(server_default=false())
    max_priority: Mapped[int | None]
    max_running_jobs: Mapped[int | None]
    max_queued_jobs: Mapped[int | None]
    max_stored_bytes: Mapped[int | None] = mapped_column(BigInteger)
    created_at: Mapped[float]
    revoked_at: Mapped[float | None]


class DatasetRow(Base):
    __tablename__ = "datasets"
    __table_args__ = (Index(None, "owner", "number"), Index(None, "owner", "idempotency_key", unique=True))

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = mapped_column(default=NO_KEY)  # a key's id
    idempotency_key: Mapped[str | None]
    filename: Mapped[str]
    sha256: Mapped[str] = mapped_column(index=True)
    size_bytes: Mapped[int] = mapped_column(BigInteger)
    created_at: Mapped[float]


class ProjectRow(Base):
    __tablename__ = "projects"
    __table_args__ = (Index(None, "owner", "number"), Index(None, "owner", "idempotency_key", unique=True))

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = mapped_column(default=NO_KEY)
    labels: Mapped[dict[str, Any]] = mapped_column(default=dict)  # OpenAI's suffix, metadata and method
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str | None]  # of the spec that came with the idempotency key
    # With its defaults filled in, so that a later default changes nothing.
    spec: Mapped[dict[str, Any]] = mapped_column(_StoredSpec)
    created_at: Mapped[float]
    initial_project: Mapped[str | None] = mapped_column(index=True)  # copied out of the spec
    search_text: Mapped[str | None]  # its id, name and model, case-folded
    # Its latest training job, which gives it its status. No foreign key, as jobs refer back to here.
    job_id: Mapped[int | None] = mapped_column(index=True)

    job: Mapped["JobRow"] = relationship(
        primaryjoin="foreign(ProjectRow.job_id) == JobRow.id", lazy="joined", viewonly=True
    )


class ProjectDatasetRow(Base):
    __tablename__ = "project_datasets"

    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id", ondelete="CASCADE"), primary_key=True)
    dataset_id: Mapped[str] = mapped_column(
        ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True, index=True
    )


class SweepRow(Base):
    __tablename__ = "sweeps"
    __table_args__ = (Index(None, "owner", "number"), Index(None, "owner", "idempotency_key", unique=True))

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str]
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str | None]
    request: Mapped[dict[str, Any]]  # the resolved `SweepSpec`
    # Copied out of the request, so that a list need not read it.
    name: Mapped[str | None]
    base_model: Mapped[str]
    measure: Mapped[str]
    max_trials: Mapped[int]
    status: Mapped[str] = mapped_column(default="running", index=True)
    note: Mapped[str | None]
    best_number: Mapped[int | None]
    created_at: Mapped[float]
    completed_at: Mapped[float | None]

    best: Mapped["TrialRow | None"] = relationship(
        primaryjoin="and_(foreign(SweepRow.id) == remote(TrialRow.sweep_id), "
        "foreign(SweepRow.best_number) == remote(TrialRow.number))",
        viewonly=True,
    )


class TrialRow(Base):
    __tablename__ = "trials"

    sweep_id: Mapped[str] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[str | None] = mapped_column(ForeignKey("projects.id", ondelete="SET NULL"), index=True)
    settings: Mapped[dict[str, Any]]  # those that are varied
    next_rung: Mapped[int]
    is_held: Mapped[bool] = mapped_column(default=False)  # its project was paused by the sweep, not by a user
    # Its status and losses, once it has ended. Until then, they are its project's.
    outcome: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))


class JobRow(Base):
    __tablename__ = "jobs"
    # A deleted job's id is never given out again, so a stale worker cannot write to a stranger.
    __table_args__ = (
        Index(None, "state", "nice", "queued_at", "id"),
        Index(None, "state", "owner", "nice", "queued_at", "id"),
        Index(None, "state", "project_number"),
        Index(None, "owner", "state", "project_number"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id", ondelete="CASCADE"), index=True)
    # Copied from the project, so that one index serves a list by status.
    owner: Mapped[str]
    project_number: Mapped[int]
    kind: Mapped[str] = mapped_column(default=TRAIN.name)  # a key of `JOB_KINDS`
    name: Mapped[str | None] = mapped_column(unique=True)  # a follow-up job's id in the API
    state: Mapped[str] = mapped_column(default="created")
    spec: Mapped[dict[str, Any] | None] = mapped_column(_StoredSpec)  # the project's, when it was queued
    copies: Mapped[dict[str, Any]] = mapped_column(default=dict)  # a dataset's path, to its place in storage
    copied_bytes: Mapped[int] = mapped_column(BigInteger, default=0)
    options: Mapped[dict[str, Any] | None]  # what its kind takes besides the spec
    result: Mapped[dict[str, Any] | None]  # for training, a few figures of its report
    stop_request: Mapped[str | None]  # "pause" or "cancel", while running

    nice: Mapped[int] = mapped_column(default=0)  # minus its priority, so that one index orders the queue
    stored_device: Mapped[str] = mapped_column("device", default="auto")  # read it through `device`
    num_devices: Mapped[int] = mapped_column(default=1)
    needed_bytes: Mapped[int] = mapped_column(BigInteger, default=0)  # on each, once one proved too small
    reserved_by: Mapped[str | None]  # the devices that take no other job until this one fits on them
    reserved_until: Mapped[float | None]
    not_before: Mapped[float] = mapped_column(server_default="0")  # set when the hub was busy or down
    hub_refusals: Mapped[int] = mapped_column(server_default="0")  # attempts in a row that ended that way
    workload: Mapped[str | None] = mapped_column(index=True)  # equal for jobs that should take equally long

    # compatibility.py explains these three.
    min_features: Mapped[int] = mapped_column(server_default="0")  # of a worker that may run it
    api_features: Mapped[int] = mapped_column(server_default="0")  # of the API that queued it
    data_format: Mapped[int] = mapped_column(server_default="0")  # that API's version of the token cache

    worker_id: Mapped[str | None]  # of the newest attempt
    attempt: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    memory_kills: Mapped[int] = mapped_column(default=0)
    lease_expires_at: Mapped[float | None]
    folder: Mapped[str | None]  # of the newest attempt that has stored anything, within the project's
    stored_bytes: Mapped[int] = mapped_column(BigInteger, default=0)  # in that folder
    progress: Mapped[dict[str, Any]] = mapped_column(default=dict)
    counted_tokens: Mapped[int] = mapped_column(BigInteger, server_default="0")  # in its key's usage
    # For how long the jobs ran whose checkpoint this one goes on from.
    earlier_seconds: Mapped[float] = mapped_column(server_default="0")
    error_code: Mapped[str | None]
    error_message: Mapped[str | None]
    queued_at: Mapped[float | None]
    started_at: Mapped[float | None]
    completed_at: Mapped[float | None]

    @property
    def job_kind(self) -> JobKind:
        return JOB_KINDS[self.kind]

    @hybrid_property
    def device(self) -> str:
        """The kind of device that the job asks for."""
        return self.stored_device.removeprefix(HIDDEN_DEVICE_PREFIX)

    @device.inplace.expression
    @classmethod
    def _device_in_sql(cls) -> ColumnElement[str]:
        return func.replace(cls.stored_device, HIDDEN_DEVICE_PREFIX, "", type_=Text)


# What a job needs of a worker. Without its label, `device` has no name in the rows of a bare connection.
JOB_NEEDS = JobRow.device.label("device"), JobRow.num_devices, JobRow.needed_bytes, JobRow.min_features


class AttemptRow(Base):
    __tablename__ = "attempts"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    worker_id: Mapped[str]
    devices: Mapped[list[Any]]  # their names
    started_at: Mapped[float]
    ended_at: Mapped[float | None]
    outcome: Mapped[str | None]
    message: Mapped[str | None]
    last_step: Mapped[int | None]
    counted: Mapped[bool] = mapped_column(server_default=false(), index=True)  # in its key's usage


class ShareRow(Base):
    """How recently a key has used the pool. fair_share.py orders the keys by it."""

    __tablename__ = "shares"

    owner: Mapped[str] = mapped_column(primary_key=True)
    yields_until: Mapped[float] = mapped_column(server_default="0")
    last_estimate_at: Mapped[float] = mapped_column(server_default="0")


class UsageRow(Base):
    """What a key used of one model of device on one day."""

    __tablename__ = "usage"

    owner: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[int] = mapped_column(primary_key=True)  # days since 1970, in UTC
    device_name: Mapped[str] = mapped_column(primary_key=True)
    device_seconds: Mapped[float]
    tokens: Mapped[int] = mapped_column(BigInteger)


class WorkerRow(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    hostname: Mapped[str]
    version: Mapped[str]
    features: Mapped[int] = mapped_column(server_default="0")  # orders versions; see compatibility.py
    pool: Mapped[str | None]  # the group of workers that it is scaled with
    devices: Mapped[list[Any]]
    # Copied out of `devices`, so that a query can ask who could hold a job.
    device_kind: Mapped[str]  # where a job with `device: auto` goes
    device_sizes: Mapped[str]  # bytes, the largest first, of those that one job can have together
    draining: Mapped[bool]
    started_at: Mapped[float]
    expires_at: Mapped[float]


class DeviceAllocationRow(Base):
    """A device that is allocated to a running job.

    It keeps workers that see the same GPU from both using it.
    """

    __tablename__ = "holds"

    device_uuid: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)


class ChatReservationRow(Base):
    """The memory that is reserved for a model that is loaded for chat."""

    __tablename__ = "residents"

    id: Mapped[str] = mapped_column(primary_key=True)
    memory_id: Mapped[str]  # a device's `memory_id`
    memory_bytes: Mapped[int] = mapped_column(BigInteger)
    wanted: Mapped[bool]  # a job is waiting for that memory
    expires_at: Mapped[float]


class EventRow(Base):
    """A change of status.

    It is written in the same transaction as the change, and webhooks are sent from it.
    """

    __tablename__ = "events"
    __table_args__ = ({"sqlite_autoincrement": True},)  # webhooks give the number as the order

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    id: Mapped[str]
    project_id: Mapped[str]
    status: Mapped[str]
    attempt: Mapped[int]
    error_message: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(index=True)
    due_at: Mapped[float | None] = mapped_column(index=True)  # None once every address has taken it
    tries: Mapped[int] = mapped_column(default=0)
    taken_by: Mapped[list[Any]] = mapped_column(default=list)  # hashes of addresses


class CleanupRow(Base):
    """A cleanup task: a location in storage that may hold files that nothing refers to any more."""

    __tablename__ = "chores"

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    kind: Mapped[str]  # "project", "job" or "dataset"
    subject: Mapped[str]  # the project's id, the job's name, or the dataset's hash
    due_at: Mapped[float] = mapped_column(index=True)


class CounterRow(Base):
    """A named number: `lost_leases`, or `pool`, which is a random id of this database."""

    __tablename__ = "counters"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[int] = mapped_column(BigInteger)
