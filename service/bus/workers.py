"""The scoring workers, as the other roles see them through the bus."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.choice import Offer


class Stock(BaseModel):
    """The models that a worker holds, and those that it would not take."""

    offer: Offer = Offer()
    models: list[str] = []
    refused: list[str] = []  # the reasons
    unfit_choice: int | None = None  # `changed_ns` of a choice whose model does not run here


class WorkerStatus(BaseModel):
    """What a ready worker announces."""

    name: str
    started_at: float  # Unix time
    device: str
    card: dict[str, Any]  # its ModelCard
    snap_bytes: PositiveInt
    least_snap_bytes: PositiveInt  # less after a swap: the earlier model takes such batches
    model: str
    false_alarm_rate: float  # from its settings
    flows_per_second: float
    stock: Stock = Stock()


def ready_workers(bus: Bus) -> list[WorkerStatus]:
    """Oldest first. Those whose status another version of oddflow wrote are left out."""
    workers = []
    for status in bus.members():
        with suppress(ValidationError):
            workers.append(WorkerStatus.model_validate_json(status))
    return sorted(workers, key=lambda worker: worker.started_at)


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerStatus]  # never empty

    @staticmethod
    def on(bus: Bus) -> Fleet:
        """Raises UnavailableError when no worker is ready."""
        try:
            workers = [WorkerStatus.model_validate_json(status) for status in bus.members()]
        except ValidationError:
            raise UnavailableError("a worker runs another version of oddflow") from None
        if not workers:
            raise UnavailableError("no scoring worker is ready")
        return Fleet(sorted(workers, key=lambda worker: worker.started_at))

    @property
    def newest(self) -> WorkerStatus:
        """While workers are being replaced, this one has the model that will stay."""
        return self.workers[-1]

    @property
    def snap_bytes(self) -> int:
        """How much of each packet a producer should keep."""
        return max(worker.snap_bytes for worker in self.workers)

    @property
    def least_snap_bytes(self) -> int:
        """How much it must have kept, for every worker to take the batch."""
        return max(worker.least_snap_bytes for worker in self.workers)
