"""The workers that are in the pool, and their devices."""

import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

from sqlalchemy import Connection, delete, select
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.tables import Worker
from loraworks.sizes import format_size

NO_DEVICE = "none"  # what an estimate asks for. Each worker makes one at a time, beside its other jobs.
_VERSION = version("loraworks")
_SHAPES = (
    select(Worker.device_kind, Worker.device_sizes)
    .where(Worker.expires_at >= now(), ~Worker.draining)
    .distinct()
)


@dataclass(frozen=True)
class Device:
    uuid: str
    kind: str  # cuda, mps or cpu
    name: str
    memory_bytes: int
    used_bytes: int
    utilization: float | None = None  # from 0 to 1
    mig: bool = False
    machine: str | None = None  # whose main memory it uses, if it has none of its own

    @property
    def memory_id(self) -> str:
        return self.machine or self.uuid


def register(
    session: Session, worker_id: str, devices: Sequence[Device], lease_seconds: float, draining: bool = False
) -> None:
    """The first device's kind is the worker's."""
    worker = session.get(Worker, worker_id) or Worker(id=worker_id, started_at=now())
    own = [device for device in devices if device.kind == devices[0].kind]
    worker.hostname, worker.version, worker.draining = socket.gethostname(), _VERSION, draining
    worker.devices = [asdict(device) for device in devices]
    sizes = sorted((device.memory_bytes for device in own if not device.mig), reverse=True)
    sizes[:1] = [max(device.memory_bytes for device in own)]  # a MIG instance serves only a job of one device
    worker.device_kind, worker.device_sizes = own[0].kind, " ".join(map(str, sizes))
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

    shapes: Sequence[tuple[str, list[int]]]  # a kind of device, and a worker's sizes of it

    @classmethod
    def of(cls, session: Session | Connection) -> "Capacity":
        return cls([(kind, list(map(int, sizes.split()))) for kind, sizes in session.execute(_SHAPES)])

    def largest(self, device: str, count: int) -> int | None:
        """The most memory that such a job could get on each device. None if no worker has its devices."""
        found = [0] if self.shapes and device in ("cpu", NO_DEVICE) else []  # every worker has those
        for kind, sizes in self.shapes:
            if device in ("auto", kind):
                found += sizes if kind == "cpu" else sizes[count - 1 : count]
        return max(found, default=None)

    def lack(self, device: str, count: int, needed_bytes: int) -> str | None:
        """Why no worker will take a job, if none will."""
        if not self.shapes:
            return "No worker is running. Start `loraworks worker`."
        largest = self.largest(device, count)
        if largest is not None and largest >= needed_bytes:
            return None
        kind = "" if device == "auto" else f" {device}"
        size = f" of {format_size(needed_bytes)}" if needed_bytes else ""
        return f"No worker has {count}{kind} device(s){size}. Add one, or stop the job and change it."
