"""The scoring workers, as the other roles see them through the bus."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from oddflow.service.bus import Bus, UnavailableError


class WorkerStatus(BaseModel):
    """What a ready worker announces."""

    name: str
    started_at: float  # Unix time
    device: str
    card: dict[str, Any]  # its ModelCard
    snap_bytes: PositiveInt
    model: str
    false_alarm_rate: float  # from its settings
    flows_per_second: float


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
        return max(worker.snap_bytes for worker in self.workers)
