"""Keys, datasets, projects, jobs, workers and the tables that keep a pool in order."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(name: str, *kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *kind, nullable=False, **options)


def _owned(table: str) -> list[Any]:
    return [
        sa.Column("number", sa.Integer, primary_key=True),
        _required("id", sa.Text, unique=True),
        _required("owner", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        _required("created_at", sa.Double),
        sa.Index(f"ix_{table}_owner_number", "owner", "number"),
        sa.Index(f"ix_{table}_owner_idempotency_key", "owner", "idempotency_key", unique=True),
    ]


def _part_of(column: str) -> sa.ForeignKey:
    return sa.ForeignKey(column, ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "keys",
        sa.Column("number", sa.Integer, primary_key=True),
        _required("id", sa.Text, unique=True),
        _required("name", sa.Text),
        _required("sha256", sa.Text, unique=True),
        _required("admin", sa.Boolean),
        sa.Column("max_queued_jobs", sa.Integer),
        sa.Column("max_stored_bytes", sa.BigInteger),
        _required("created_at", sa.Double),
        sa.Column("revoked_at", sa.Double),
    )
    op.create_table(
        "datasets",
        *_owned("datasets"),
        _required("filename", sa.Text),
        _required("sha256", sa.Text, index=True),
        _required("size_bytes", sa.BigInteger),
    )
    op.create_table(
        "projects",
        *_owned("projects"),
        _required("labels", sa.JSON),
        sa.Column("request_sha256", sa.Text),
        _required("spec", sa.JSON),
        sa.Column("initial_project", sa.Text, index=True),
        sa.Column("job_id", sa.Integer, index=True),
    )
    op.create_table(
        "project_datasets",
        sa.Column("project_id", sa.Text, _part_of("projects.id"), primary_key=True),
        sa.Column("dataset_id", sa.Text, _part_of("datasets.id"), primary_key=True, index=True),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer, primary_key=True),
        _required("project_id", sa.Text, _part_of("projects.id"), index=True),
        _required("owner", sa.Text),
        _required("project_number", sa.Integer),
        _required("kind", sa.Text),
        sa.Column("name", sa.Text, unique=True),
        _required("state", sa.Text),
        sa.Column("spec", sa.JSON),
        _required("copies", sa.JSON),
        _required("copied_bytes", sa.BigInteger),
        sa.Column("options", sa.JSON),
        sa.Column("result", sa.JSON),
        sa.Column("stop_request", sa.Text),
        _required("nice", sa.Integer),
        _required("device", sa.Text),
        _required("num_devices", sa.Integer),
        _required("needed_bytes", sa.BigInteger),
        sa.Column("reserved_by", sa.Text),
        sa.Column("reserved_until", sa.Double),
        sa.Column("worker_id", sa.Text),
        _required("attempt", sa.Integer),
        _required("crashes", sa.Integer),
        _required("memory_kills", sa.Integer),
        sa.Column("lease_expires_at", sa.Double),
        sa.Column("folder", sa.Text),
        _required("stored_bytes", sa.BigInteger),
        _required("progress", sa.JSON),
        sa.Column("error_code", sa.Text),
        sa.Column("error_message", sa.Text),
        sa.Column("queued_at", sa.Double),
        sa.Column("started_at", sa.Double),
        sa.Column("completed_at", sa.Double),
        sa.Index("ix_jobs_state_nice_queued_at_id", "state", "nice", "queued_at", "id"),
        sa.Index("ix_jobs_state_project_number", "state", "project_number"),
        sa.Index("ix_jobs_owner_state_project_number", "owner", "state", "project_number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        _required("hostname", sa.Text),
        _required("version", sa.Text),
        _required("devices", sa.JSON),
        _required("device_kind", sa.Text),
        _required("device_sizes", sa.Text),
        _required("draining", sa.Boolean),
        _required("started_at", sa.Double),
        _required("expires_at", sa.Double),
    )
    op.create_table(
        "holds",
        sa.Column("device_uuid", sa.Text, primary_key=True),
        _required("job_id", sa.Integer, _part_of("jobs.id"), index=True),
    )
    op.create_table(
        "events",
        sa.Column("number", _SERIAL, primary_key=True),
        _required("id", sa.Text),
        _required("project_id", sa.Text),
        _required("status", sa.Text),
        _required("attempt", sa.Integer),
        sa.Column("error_message", sa.Text),
        _required("created_at", sa.Double, index=True),
        sa.Column("due_at", sa.Double, index=True),
        _required("tries", sa.Integer),
        _required("taken_by", sa.JSON),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "residents",
        sa.Column("id", sa.Text, primary_key=True),
        _required("memory_id", sa.Text),
        _required("memory_bytes", sa.BigInteger),
        _required("wanted", sa.Boolean),
        _required("expires_at", sa.Double),
    )
    op.create_table(
        "chores",
        sa.Column("number", _SERIAL, primary_key=True),
        _required("kind", sa.Text),
        _required("subject", sa.Text),
        _required("due_at", sa.Double, index=True),
    )
    counters = op.create_table(
        "counters", sa.Column("name", sa.Text, primary_key=True), _required("value", sa.BigInteger)
    )
    op.bulk_insert(
        counters, [{"name": "lost_leases", "value": 0}, {"name": "pool", "value": secrets.randbits(62)}]
    )
