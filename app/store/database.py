"""Connections, transactions and migration."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, create_engine, event, func
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from app.settings import Settings
from loraworks.errors import ConflictError, StorageError, writing_to

MIGRATIONS = Path(__file__).parents[2] / "migrations"


def now() -> ColumnElement[float]:
    """The database's clock, so that leases never depend on the workers' clocks agreeing."""
    return (func.julianday("now") - 2440587.5) * 86_400.0


class Database:
    def __init__(self, settings: Settings) -> None:
        self._home = settings.home
        with writing_to(self._home):
            self._home.mkdir(parents=True, exist_ok=True)
        url = settings.database_url or URL.create("sqlite", database=str(self._home / "loraworks.db"))
        self.engine = create_engine(url, connect_args={"timeout": 30}, pool_size=10, max_overflow=40)
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._writer = self.engine.execution_options(writing=True)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with _reported(), Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction, committed on leaving."""
        with _reported(), Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session

    def migrate(self) -> None:
        from alembic import command, config, util

        alembic = config.Config()
        alembic.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        # Switching a new file to WAL does not wait for another process that is doing the same.
        with writing_to(self._home), (self._home / "migrate.lock").open("w") as lock, _reported():
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self._writer.begin() as connection:
                alembic.attributes["connection"] = connection
                try:
                    command.upgrade(alembic, "head")
                except util.CommandError as error:
                    raise ConflictError(
                        f"The database is from a newer loraworks ({error}). Upgrade loraworks."
                    ) from None


def _configure(connection: Any, record: Any) -> None:
    connection.isolation_level = None  # the driver must not begin transactions itself
    for pragma in ("journal_mode=WAL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    # A transaction that reads and then writes fails, without waiting, if another wrote in between.
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN"
    )


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        if any(
            sign in str(error.orig)
            for sign in ("disk", "unable to open", "readonly", "not a database", "locked")
        ):
            raise StorageError(
                f"The database cannot be used: {error.orig}. Check its file and the free space beside it."
            ) from None
        raise
