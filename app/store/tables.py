"""The tables. Times are seconds since 1970, on the database's clock."""

from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, float: Double, str: Text}


class Dataset(Base):
    __tablename__ = "datasets"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(String(40), unique=True)
    filename: Mapped[str]
    sha256: Mapped[str] = mapped_column(String(64), index=True)
    size_bytes: Mapped[int] = mapped_column(BigInteger)
    created_at: Mapped[float]


class Project(Base):
    __tablename__ = "projects"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(String(40), unique=True)
    spec: Mapped[dict[str, Any]]  # with its defaults filled in, so that a later default changes nothing
    created_at: Mapped[float]
    # Its latest training job, which gives it its status. No foreign key, as jobs refer back to here.
    job_id: Mapped[int | None] = mapped_column(index=True)

    job: Mapped["Job"] = relationship(
        primaryjoin="foreign(Project.job_id) == Job.id", lazy="joined", viewonly=True
    )


class ProjectDataset(Base):
    __tablename__ = "project_datasets"

    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id", ondelete="CASCADE"), primary_key=True)
    dataset_id: Mapped[str] = mapped_column(
        ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True, index=True
    )


class Job(Base):
    __tablename__ = "jobs"
    # A deleted job's id is never given out again, so a stale worker cannot write to a stranger.
    __table_args__ = (Index(None, "state", "queued_at", "id"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id", ondelete="CASCADE"), index=True)
    kind: Mapped[str] = mapped_column(String(16), default="train")
    state: Mapped[str] = mapped_column(String(16), default="created")
    spec: Mapped[dict[str, Any] | None]  # the project's, as it was when the job was queued
    stop_request: Mapped[str | None] = mapped_column(String(16))  # "pause" or "cancel", while running
    attempt: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    memory_kills: Mapped[int] = mapped_column(default=0)
    lease_expires_at: Mapped[float | None]
    folder: Mapped[str | None]  # of the newest attempt, within the project's
    progress: Mapped[dict[str, Any]] = mapped_column(default=dict)
    error_code: Mapped[str | None] = mapped_column(String(40))
    error_message: Mapped[str | None]
    queued_at: Mapped[float | None]
    started_at: Mapped[float | None]
    completed_at: Mapped[float | None]
