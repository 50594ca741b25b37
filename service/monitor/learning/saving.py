"""When the state of learning is written."""

from __future__ import annotations

import time

from oddflow.service.monitor.learning.memory import Memory
from oddflow.service.saving import Saving

# Saves grow rarer as a run grows longer: a kill loses a twentieth of it, up to the limits below.
# They also take no more than a twentieth of the time.
SAVE_SHARE = 0.05
LONGEST_SLOT_PAUSE_SECONDS = 60.0
# The habits are written whole, and can be tens of megabytes. Each minute, that wears out a disk.
LONGEST_TOTALS_PAUSE_SECONDS = 900.0


class SaveSchedule:
    """For one run of the service."""

    def __init__(self, memory: Memory, saving: Saving) -> None:
        self._memory = memory
        self._saving = saving
        self._started_at = self._slots_at = self._totals_at = time.monotonic()

    def step(self) -> None:
        if (started := time.monotonic()) < self._slots_at:
            return
        totals = started >= self._totals_at
        with self._saving():
            self._memory.save(totals)
        ended = time.monotonic()
        pause = max((ended - self._started_at) * SAVE_SHARE, (ended - started) / SAVE_SHARE)
        self._slots_at = ended + min(pause, LONGEST_SLOT_PAUSE_SECONDS)
        if totals:
            self._totals_at = ended + min(pause, LONGEST_TOTALS_PAUSE_SECONDS)
