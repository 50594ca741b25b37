"""What a tap reads from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from oddflow.service.bus import Bus
from oddflow.service.capture import health, ring
from oddflow.service.capture.own_traffic import OwnTrafficFilter
from oddflow.traffic.decode import FRAME
from oddflow.traffic.heads import Heads
from oddflow.traffic.links import LINK, RAW_IP
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from oddflow.traffic.table import FIRST_SIZE

# The longest that a source waits for input before the tap looks up.
STEP_SECONDS = 0.05
_EMPTY_CAPTURES = [
    bytes.fromhex("d4c3b2a1 0200 0400 00000000 00000000 ffff0000 01000000"),
    bytes.fromhex("0a0d0d0a 1c000000 4d3c2b1a 0100 0000 ffffffffffffffff 1c000000"),
]


class Source(ABC):
    """One thread calls it, but for `meet`."""

    name: str
    up = False
    ended = False

    def __init__(self) -> None:
        self.dropped = {"kernel": 0, "interface": 0}  # packets that never reached it

    def meet(self, bus: Bus) -> None:  # noqa: B027
        """Agree with other taps on the bus. Called every second or so."""

    def open(self) -> None:  # noqa: B027
        """Start to gather input, if that can be done without waiting."""

    @abstractmethod
    def step(self, stream: FlowStream) -> Iterator[Heads]:
        """Read a little, or let time pass if there is nothing."""

    @abstractmethod
    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        """Read what would be lost otherwise, and flush the open flows."""

    def close(self) -> None:  # noqa: B027
        """Once its flows have been sent."""


def warm_up(options: TrafficOptions) -> None:
    """Load or compile a tap's kernels before it opens, so that no packet waits for that."""
    ring.warm_up()
    for empty in _EMPTY_CAPTURES:
        list(FlowStream(options).feed(empty))
    count = 2 * FIRST_SIZE  # enough flows to make the table grow
    start = bytes.fromhex("4500001c 00000000 40110000 c0000201 c0000202")
    packets = [start + port.to_bytes(2) + bytes.fromhex("0035 0008 0000") for port in range(count)]
    frames = np.zeros(count, FRAME)
    frames["captured"] = frames["length"] = len(packets[0])
    frames["at"], frames["link_type"] = np.arange(count) * len(packets[0]), RAW_IP[0] - LINK
    stream = FlowStream(options, OwnTrafficFilter(set))
    data = np.frombuffer(b"".join(packets), np.uint8)
    for heads in [*stream.feed_frames(data, frames), *stream.advance(1), *stream.finish()]:
        heads.take(np.flatnonzero(health.classify(heads)))
