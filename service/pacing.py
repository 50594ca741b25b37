"""How many flows to score at once. Devices and presets differ in speed by a factor of 10,000."""

from __future__ import annotations

# The longest that a small request should wait for the call that is already running.
SLICE_SECONDS = 0.08
# Below this, a call's fixed cost would take most of the time.
SMALLEST_SLICE = 16
LARGEST_SLICE = 32_768
# Repeated flows are scored from a cache, so a fast call says little about the next one.
GROWTH = 1.5


class Pace:
    """The speed of a model, measured on the calls that it serves."""

    def __init__(self, slice_seconds: float = SLICE_SECONDS) -> None:
        self._seconds = slice_seconds
        self.flows_per_second = 2 * SMALLEST_SLICE / SLICE_SECONDS

    @property
    def slice_flows(self) -> int:
        flows = int(self.flows_per_second * self._seconds)
        return min(max(flows, SMALLEST_SLICE), LARGEST_SLICE)

    def record(self, flows: int, seconds: float) -> None:
        speed = flows / max(seconds, 1e-6)
        # A small, quick call is mostly fixed cost: it can show more speed, but never less.
        if speed > self.flows_per_second or seconds > self._seconds:
            self.flows_per_second = min(speed, self.flows_per_second * GROWTH)
