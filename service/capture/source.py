"""What a tap reads from."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from oddflow.service.bus import Bus
from oddflow.traffic.heads import Heads
from oddflow.traffic.stream import FlowStream

# The longest that a source waits for input before the tap looks up.
STEP_SECONDS = 0.05


class Source(ABC):
    """One thread calls it, but for `meet`."""

    name: str
    patient = False  # whether its input can wait for the workers
    up = False
    ended = False

    def __init__(self) -> None:
        self.dropped = {"kernel": 0, "interface": 0}  # packets that never reached it

    def meet(self, bus: Bus) -> None:  # noqa: B027
        """Agree with other taps on the bus. Called every second or so."""

    def open(self) -> None:  # noqa: B027
        """Start to gather input, if that can be done without waiting."""

    def recall(self, stream: FlowStream, stop: threading.Event) -> None:  # noqa: B027
        """Bring `stream` to where an earlier process left off."""

    @abstractmethod
    def step(self, stream: FlowStream) -> Iterator[Heads]:
        """Read a little, or let time pass if there is nothing."""

    @abstractmethod
    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        """Read what would be lost otherwise, and flush the open flows."""

    def mark(self) -> Callable[[], None] | None:
        """What to call once every head so far is safe."""
        return None

    def close(self) -> None:  # noqa: B027
        """After the last mark."""
