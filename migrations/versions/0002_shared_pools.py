"""Fair shares between keys, usage records, sweeps, and workers of different versions in one pool.

Processes of the first release keep running while and after this is applied. So it only adds, and every
new column has a default.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# The first release's workers cannot tell a bad job from one that only newer code can run. So when one of
# them fails a job, these triggers hide the job from them and put it back, and correct the event that
# webhooks are sent from. app/store/compatibility.py explains the prefix. Each entry has the table, the
# operation, the condition and the action.
_TRIGGERS = {
    "retry_on_a_newer_worker": (
        "jobs",
        "UPDATE OF state",
        "OLD.state = 'running' AND NEW.state = 'failed' AND substr(OLD.device, 1, 4) <> 'new:'",
        """
        UPDATE jobs
        SET state = CASE WHEN OLD.stop_request = 'pause' THEN 'paused' ELSE 'queued' END,
            device = 'new:' || device, min_features = 1,
            error_code = NULL, error_message = NULL, completed_at = NULL
        WHERE id = NEW.id
        """,
    ),
    "report_the_retry": (
        "events",
        "INSERT",
        "NEW.status = 'failed'",
        """
        UPDATE events SET status = jobs.state, error_message = NULL
        FROM projects JOIN jobs ON jobs.id = projects.job_id
        WHERE events.number = NEW.number AND projects.id = NEW.project_id AND jobs.state <> 'failed'
        """,
    ),
}


def _zero(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default="0")


def _false(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _add_sweeps() -> None:
    op.create_table(
        "sweeps",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_sha256", sa.Text),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("base_model", sa.Text, nullable=False),
        sa.Column("measure", sa.Text, nullable=False),
        sa.Column("max_trials", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("note", sa.Text),
        sa.Column("best_number", sa.Integer),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("completed_at", sa.Double),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
    )
    op.create_index("ix_sweeps_status", "sweeps", ["status"])
    op.create_index("ix_sweeps_owner_number", "sweeps", ["owner", "number"])
    op.create_index("ix_sweeps_owner_idempotency_key", "sweeps", ["owner", "idempotency_key"], unique=True)
    op.create_table(
        "trials",
        sa.Column("sweep_id", sa.Text, sa.ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("project_id", sa.Text, sa.ForeignKey("projects.id", ondelete="SET NULL")),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("next_rung", sa.Integer, nullable=False),
        sa.Column("is_held", sa.Boolean, nullable=False),
        sa.Column("outcome", sa.JSON),
    )
    op.create_index("ix_trials_project_id", "trials", ["project_id"])


def upgrade() -> None:
    # `jobs` comes first because running workers lock it first. Any other order could deadlock with them.
    op.add_column("jobs", _zero("min_features", sa.Integer))
    op.add_column("jobs", _zero("api_features", sa.Integer))
    op.add_column("jobs", _zero("data_format", sa.Integer))
    op.add_column("jobs", _zero("counted_tokens", sa.BigInteger))
    op.add_column("jobs", _zero("not_before", sa.Double))
    op.add_column("jobs", _zero("hub_refusals", sa.Integer))
    op.add_column("jobs", _zero("earlier_seconds", sa.Double))
    op.add_column("jobs", sa.Column("workload", sa.Text))
    op.create_index("ix_jobs_workload", "jobs", ["workload"])
    op.create_index(
        "ix_jobs_state_owner_nice_queued_at_id", "jobs", ["state", "owner", "nice", "queued_at", "id"]
    )
    op.add_column("attempts", _false("counted"))
    op.create_index("ix_attempts_counted", "attempts", ["counted"])
    op.add_column("workers", _zero("features", sa.Integer))
    op.add_column("workers", sa.Column("pool", sa.Text))
    op.add_column("keys", _false("metrics_only"))
    op.add_column("keys", sa.Column("max_priority", sa.Integer))
    op.add_column("keys", sa.Column("max_running_jobs", sa.Integer))
    op.create_table(
        "shares",
        sa.Column("owner", sa.Text, primary_key=True),
        _zero("yields_until", sa.Double),
        _zero("last_estimate_at", sa.Double),
    )
    op.create_table(
        "usage",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("day", sa.Integer, primary_key=True),
        sa.Column("device_name", sa.Text, primary_key=True),
        sa.Column("device_seconds", sa.Double, nullable=False),
        sa.Column("tokens", sa.BigInteger, nullable=False),
    )
    _add_sweeps()
    for name, (table, operation, condition, action) in _TRIGGERS.items():
        trigger = f"CREATE TRIGGER {name} AFTER {operation} ON {table} FOR EACH ROW WHEN ({condition})"
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"{trigger} BEGIN {action}; END")
        else:
            body = f"BEGIN {action}; RETURN NULL; END"
            op.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
            op.execute(f"{trigger} EXECUTE FUNCTION {name}()")
