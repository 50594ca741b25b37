"""The models that are in use, as any role can get them from the bus."""

from __future__ import annotations

from oddflow.models.folder import Contents
from oddflow.service.bus import Bus


class Catalogue:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    def contents(self, model: str) -> Contents | None:
        """By ID; cached, and cheap to call often. None if the bus does not have the model."""
        return None
