"""Routes for whoever runs the service."""

import logging
from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from sqlalchemy import select

from app.context import Admin, MetricsReader, Service
from app.operations import metrics
from app.responses import ERROR_RESPONSES, Page, answers_with
from app.store import chat_memory, compatibility, disk, workers
from app.store.store import Store
from app.store.tables import DeviceAllocationRow, JobRow
from loraworks.errors import StorageError, UnavailableError

log = logging.getLogger(__name__)

router = APIRouter(tags=["operations"], responses=ERROR_RESPONSES)


class Readiness(BaseModel):
    database: Literal["ok"] = "ok"
    storage: Literal["ok"] = "ok"
    broker: Literal["ok", "away"] | None


class Device(BaseModel):
    uuid: str
    kind: str
    name: str
    memory_bytes: int
    used_bytes: int
    utilization: float | None
    mig: bool
    chat_bytes: int  # what models that are loaded for chat take of it
    project_id: str | None
    status: workers.DeviceStatus
    problem: str | None  # the cause and the fix, if it is occupied or has failed


class Worker(BaseModel):
    id: str
    hostname: str
    version: str
    out_of_date: bool  # it is older than this API, so some jobs wait for other workers
    pool: str | None  # the worker pool that it is scaled with
    status: Literal["idle", "busy", "draining"]
    started_at: datetime
    devices: list[Device]


class DeviceSize(BaseModel):
    kind: str
    memory_bytes: int


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answers as long as the API process is up."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(request: Request) -> Readiness:
    """503 unless the database and the storage answer and the disk has space. The broker is optional."""
    store: Store = request.app.state.store

    def database() -> None:
        with store.database.connect() as connection:
            connection.scalar(select(JobRow.id).limit(1))

    checks: dict[str, Callable[[], None]] = {"database": database, "storage": store.mark_storage}
    checks["disk"] = lambda: disk.check_free_space(store)
    for name, check in checks.items():
        try:
            check()
        except StorageError as error:  # its message may name a folder, and this route needs no key
            log.warning("%s", error, exc_info=error)
            raise UnavailableError(f"The {name} cannot be used. The API's log has the cause.") from None
    return Readiness(
        broker=None if not store.settings.broker_url else "ok" if store.broker.is_reachable() else "away"
    )


@router.get("/metrics", **answers_with("text/plain"))
def get_prometheus_metrics(context: MetricsReader) -> Response:
    """The whole pool's figures, in Prometheus' format. Every API process gives the same."""
    with context.database.read() as session:
        text = metrics.exposition(session, context.settings.worker_pools)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/api/v1/device-sizes")
def list_device_sizes(context: Service) -> Page[DeviceSize]:
    """The kinds and sizes of device that the pool has or can scale up to, the largest first."""
    with context.database.read() as session:
        found = {(kind, size) for kind, sizes in workers.Capacity.of(session).usable for size in sizes}
    found |= {("cuda" if pool.gpus else "cpu", pool.device_memory) for pool in context.settings.worker_pools}
    ordered = sorted(found, key=lambda each: (-each[1], each[0]))
    return Page(data=[DeviceSize(kind=kind, memory_bytes=size) for kind, size in ordered], has_more=False)


@router.get("/api/v1/workers", response_model=Page[Worker])
def list_workers(context: Admin) -> Any:
    """The workers that have been heard from within a lease, and what runs on their devices."""
    with context.database.read() as session:
        held = session.execute(
            select(DeviceAllocationRow.device_uuid, JobRow.project_id, JobRow.worker_id).join(JobRow)
        ).all()
        alive, chat = workers.alive(session), chat_memory.reserved_bytes(session)
    projects, busy = {uuid: project for uuid, project, _ in held}, {worker for *_, worker in held}

    def described(device: workers.Device) -> dict[str, Any]:
        return vars(device) | {
            "project_id": projects.get(device.uuid),
            "chat_bytes": chat.get(device.memory_id, 0),
        }

    shown = [
        vars(worker)
        | {
            "status": "draining" if worker.draining else "busy" if worker.id in busy else "idle",
            "out_of_date": compatibility.is_out_of_date(worker),
            "devices": [described(workers.Device(**device)) for device in worker.devices],
        }
        for worker in alive
    ]
    return {"data": shown, "has_more": False}
