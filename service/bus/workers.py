"""The scoring workers, as the other roles see them by their heartbeats."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from oddflow.models.card import ModelCard
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.control import ControlReader, GivenModel, Quota, Rate


class LoaderStatus(BaseModel):
    given: GivenModel | None = None
    refused: list[str] = []  # why models were refused, since the last good one
    unfit: str | None = None  # the ID of a whole model that does not run on this worker


class WorkerStatus(BaseModel):
    """The heartbeat of a ready worker."""

    name: str
    started_at: float  # Unix time
    device: str
    card: ModelCard
    false_alarm_rate: Rate  # from its settings
    flows_per_second: float
    loader: LoaderStatus = LoaderStatus()

    @property
    def model(self) -> str:
        return self.card.id


def ready_workers(bus: Bus) -> list[WorkerStatus]:
    """Oldest first. One whose status cannot be read, as from another version, is left out."""
    workers = []
    for status in bus.members():
        with suppress(ValidationError):
            workers.append(WorkerStatus.model_validate_json(status))
    return sorted(workers, key=lambda worker: worker.started_at)


def backlog_quota(bus: Bus) -> Quota | None:
    """How much a followed folder may send now. None, for no limit, once its flows are judged."""
    workers = ready_workers(bus)
    if workers and all(worker.card.calibrated for worker in workers):
        return None
    return ControlReader(bus).read().quota


@dataclass(frozen=True)
class Workers:
    all: list[WorkerStatus]  # never empty

    @staticmethod
    def on(bus: Bus) -> Workers:
        """Raises UnavailableError when no worker is ready."""
        if workers := ready_workers(bus):
            return Workers(workers)
        why = ": one runs another version of oddflow" if bus.members() else ""
        raise UnavailableError(f"no scoring worker is ready{why}")

    @property
    def newest(self) -> WorkerStatus:
        """While workers are being replaced, this one has the settings that will stay."""
        return self.all[-1]
