"""Counts what each host does now, and compares it with its habits."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.folder import Arrays
from oddflow.models.hosts.finding import HostFinding


class HostWatch:
    def __init__(self, habits: Arrays) -> None:
        self._habits = habits

    def with_habits(self, habits: Arrays) -> HostWatch:
        """The same counts, compared with other habits from now on."""
        return HostWatch(habits)

    def observe(self, flows: NDArray[np.void]) -> list[HostFinding]:
        """Takes FLOWs of any stage and window, only roughly in order of time."""
        return []
