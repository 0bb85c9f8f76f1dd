"""Models that are loaded for chat. The scheduler counts their memory, and training comes first."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from app.store.database import lock, now
from app.store.tables import Hold, Job, Resident, Worker
from app.store.workers import Device

_LIVE = Resident.expires_at >= now()


def taken(session: Session) -> dict[str, int]:
    """Bytes, by a device's `memory_id`."""
    sums = select(Resident.memory_id, func.sum(Resident.memory_bytes)).where(_LIVE)
    return {name: int(size) for name, size in session.execute(sums.group_by(Resident.memory_id))}


def room_of(session: Session, job: Job) -> list[int]:
    """What is left to a running job now, of each device that it shares with a model."""
    held = set(session.scalars(select(Hold.device_uuid).where(Hold.job_id == job.id)))
    listed, chat = session.scalar(select(Worker.devices).where(Worker.id == job.worker_id)), taken(session)
    devices = [Device(**each) for each in listed or () if each["uuid"] in held]
    return [max(0, d.memory_bytes - chat[d.memory_id]) for d in devices if d.memory_id in chat]


def move_in(
    session: Session, name: str, devices: Sequence[Device], size: int, lease_seconds: float
) -> Device | None:
    """Onto the first that no job is waiting for. A GPU that a job holds is that job's alone."""
    for uuid in sorted(device.uuid for device in devices if device.kind == "cuda"):
        lock(session, uuid)  # as a claim does
    barred = {*session.scalars(select(Hold.device_uuid))}
    barred.update(session.scalars(select(Resident.memory_id).where(_LIVE, Resident.wanted)))
    session.execute(delete(Resident).where(~_LIVE))
    if device := next((device for device in devices if device.memory_id not in barred), None):
        stay(session, name, device, size, lease_seconds)
    return device


def stay(session: Session, name: str, device: Device, size: int, lease_seconds: float) -> bool:
    """Renews its lease. False if a job needs the memory."""
    resident = session.get(Resident, name) or Resident(id=name, memory_id=device.memory_id, wanted=False)
    resident.memory_bytes, resident.expires_at = size, now() + lease_seconds
    session.add(resident)
    return not resident.wanted


def move_out(session: Session, name: str) -> None:
    """One that was asked to leave keeps others out until its lease ends, so that the job gets in first."""
    session.execute(delete(Resident).where(Resident.id == name, ~Resident.wanted))
    session.execute(update(Resident).where(Resident.id == name).values(memory_bytes=0))


def ask_to_leave(session: Session, devices: Iterable[Device]) -> None:
    memories = [device.memory_id for device in devices]
    session.execute(update(Resident).where(Resident.memory_id.in_(memories)).values(wanted=True))
