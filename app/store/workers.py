"""The workers that are in the pool, and their devices."""

import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from sqlalchemy import Connection, delete, func, select
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.tables import Worker
from loraworks.sizes import format_size

NO_DEVICE = "none"  # what an estimate asks for. Each worker makes one at a time, beside its other jobs.
_VERSION = version("loraworks")


@dataclass(frozen=True)
class Device:
    uuid: str
    kind: str  # cuda, mps or cpu
    name: str
    memory_bytes: int
    used_bytes: int
    utilization: float | None = None  # from 0 to 1
    mig: bool = False


def register(
    session: Session, worker_id: str, devices: Sequence[Device], lease_seconds: float, draining: bool = False
) -> None:
    """The first device's kind is the worker's."""
    worker = session.get(Worker, worker_id) or Worker(id=worker_id, started_at=now())
    own = [device for device in devices if device.kind == devices[0].kind]
    worker.hostname, worker.version, worker.draining = socket.gethostname(), _VERSION, draining
    worker.devices = [asdict(device) for device in devices]
    worker.device_kind, worker.device_bytes = own[0].kind, max(device.memory_bytes for device in own)
    worker.device_count = max(1, sum(not device.mig for device in own))
    worker.expires_at = now() + lease_seconds
    session.add(worker)


def unregister(session: Session, worker_id: str) -> None:
    session.execute(delete(Worker).where(Worker.id == worker_id))


def forget_silent(session: Session) -> None:
    silent = select(Worker.id).where(Worker.expires_at < now()).with_for_update(skip_locked=True)
    session.execute(delete(Worker).where(Worker.id.in_(silent)))


def alive(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(Worker.expires_at >= now()).order_by(Worker.id)).all()


@dataclass(frozen=True)
class Capacity:
    """What the pool's workers could hold if they were idle."""

    shapes: Sequence[Any]  # kind of device, how many, and the largest's memory

    @classmethod
    def of(cls, session: Session | Connection) -> "Capacity":
        groups = Worker.device_kind, Worker.device_count
        query = select(*groups, func.max(Worker.device_bytes)).group_by(*groups)
        return cls(session.execute(query.where(Worker.expires_at >= now(), ~Worker.draining)).all())

    def largest(self, device: str, count: int) -> int | None:
        """The most memory that such a job could get on each device. None if no worker has its devices."""
        sizes = [
            size if device in ("auto", kind) else 0  # every worker has a CPU, of a size not told here
            for kind, most, size in self.shapes
            if device in ("cpu", NO_DEVICE) or (device in ("auto", kind) and (count <= most or kind == "cpu"))
        ]
        return max(sizes, default=None)

    def lack(self, device: str, count: int, needed_bytes: int) -> str | None:
        """Why no worker will take a job, if none will."""
        if not self.shapes:
            return "No worker is running. Start `loraworks worker`."
        largest = self.largest(device, count)
        if largest is not None and largest >= needed_bytes:
            return None
        kind = "" if device == "auto" else f" {device}"
        size = f" of {format_size(needed_bytes)}" if needed_bytes else ""
        return f"No worker has {count}{kind} device(s){size}. Add one, or cancel the project and change it."
