"""How many flows to score at once. Devices and presets differ in speed by a factor of 10,000."""

from __future__ import annotations

import os

# The longest that a small request should wait for the call that is already running.
SLICE_SECONDS = 0.08
# Below this, a call's fixed cost would take most of the time.
MIN_SLICE_FLOWS = 16
# Repeated flows are scored from a cache, so a fast call says little about the next one. The
# estimate therefore rises slowly, and stops at about the most that new flows could reach.
GROWTH = 1.5
MAX_SPEED_ON_A_CORE = 6_400
MAX_SPEED_ON_A_GPU = 400_000
FIRST_GUESS_ON_A_CPU = 400
FIRST_GUESS_ON_A_GPU = 40_000


class Pace:
    """The speed of a model, measured on the calls that it serves."""

    def __init__(self, device: str, slice_seconds: float = SLICE_SECONDS) -> None:
        self._seconds = slice_seconds
        self.flows_per_second: float = FIRST_GUESS_ON_A_GPU
        self._max_speed = MAX_SPEED_ON_A_GPU
        if device == "cpu":
            self.flows_per_second = FIRST_GUESS_ON_A_CPU
            self._max_speed = MAX_SPEED_ON_A_CORE * (os.cpu_count() or 1)

    @property
    def slice_flows(self) -> int:
        return max(int(self.flows_per_second * self._seconds), MIN_SLICE_FLOWS)

    def record(self, flows: int, seconds: float) -> None:
        speed = flows / max(seconds, 1e-6)
        # A small, quick call is mostly fixed cost: it can show more speed, but never less.
        if speed > self.flows_per_second or seconds > self._seconds:
            self.flows_per_second = min(speed, self.flows_per_second * GROWTH, self._max_speed)
