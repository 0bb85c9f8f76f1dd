"""The client's calls for sweeps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from loraworks.client.connection import path_segment
from loraworks.errors import LoraworksError, TrainingError
from loraworks.formats.sweep import Trial
from loraworks.spec import Spec
from loraworks.spec.sweep import SweepSpec
from loraworks.system.terminal import say

_POLL_SECONDS = 1


class Sweep(BaseModel):
    """A sweep as it was when it was fetched. One that comes from a list has `best`, but no `trials`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    id: str
    name: str | None
    base_model: str
    measure: str
    status: str
    note: str | None
    max_trials: int
    trials: list[Trial] = Field(default_factory=list)
    best: Trial | None
    created_at: datetime

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in ("id", "name", "status")]


def _at(sweep: Sweep | str) -> str:
    name = sweep if isinstance(sweep, str) else sweep.id
    return f"/sweeps/{path_segment(name)}"


class SweepCalls(ABC):
    """The part of `Client` that is about sweeps."""

    @abstractmethod
    def request(self, method: str, path: str, *, json: Any = None, params: Any = None) -> Any: ...

    @abstractmethod
    def _pages(self, path: str, params: dict[str, str]) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def _with_uploads(self, spec: Spec) -> dict[str, Any]: ...

    def create_sweep(
        self, spec: Spec | Mapping[str, Any], space: Mapping[str, Any] | None = None, **options: Any
    ) -> Sweep:
        """Start a sweep over `space`, or over the learning rate. Data files on this machine are uploaded.

        `options` are `trials`, `prune` and `max_parallel`.
        """
        asked = SweepSpec.parse({"spec": spec, "space": space or {}} | options)
        body = asked.model_dump(mode="json") | {"spec": self._with_uploads(asked.spec)}
        return Sweep(**self.request("POST", "/sweeps", json=body))

    def get_sweep(self, sweep: Sweep | str) -> Sweep:
        return Sweep(**self.request("GET", _at(sweep)))

    def sweeps(self) -> Iterator[Sweep]:
        """Yield the sweeps, the newest first."""
        return (Sweep(**each) for each in self._pages("/sweeps", {}))

    def cancel_sweep(self, sweep: Sweep | str) -> Sweep:
        return Sweep(**self.request("POST", f"{_at(sweep)}/cancel"))

    def delete_sweep(self, sweep: Sweep | str, *, projects: bool = False) -> None:
        """Delete a sweep that has ended. With `projects`, delete its trials' projects too."""
        self.request("DELETE", _at(sweep), params={"projects": projects})

    def wait_for_sweep(
        self, sweep: Sweep | str, *, timeout: float | None = None, progress: bool = True
    ) -> Sweep:
        """Wait until a sweep has completed, with a line on stderr for each trial that ends, and return it.

        Raises an error if it fails or is cancelled, and `TimeoutError` after `timeout` seconds.
        """
        started, said = time.monotonic(), set[str]()
        while True:
            now = self.get_sweep(sweep)
            lines = [f"Trial {t.number} of {now.max_trials}: {t.status}." for t in now.trials if t.has_ended]
            for line in filter(None, [*lines, now.note] if progress else ()):
                if line not in said:
                    said.add(line)
                    say(line)
            if now.status == "completed":
                return now
            if now.status == "failed":
                raise TrainingError(f"The sweep {now.id} failed. {now.note}")
            if now.status == "cancelled":
                raise LoraworksError(f"The sweep {now.id} was cancelled.")
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"The sweep {now.id} is still running after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
