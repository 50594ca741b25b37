"""Learns what each host usually does, from every flow of a baseline."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from oddflow.models.folder import Arrays


class HabitLearner:
    def __init__(self, saved: Arrays | None = None) -> None:
        """`saved` is what `save` returned."""

    def add(self, flows: NDArray[np.void]) -> None:
        """Takes FLOWs of any stage and window, only roughly in order of time."""

    def save(self) -> Arrays:
        """All that is needed to go on after a restart, fit for safetensors."""
        return {}

    def habits(self, distrusted: Collection[str] = (), before: Arrays | None = None) -> Arrays:
        """For a model folder. Distrusted addresses keep the habits that they had `before`."""
        return {}
