"""Loading or compiling a tap's kernels before it opens, so that no packet waits for that."""

from __future__ import annotations

import numpy as np

from oddflow.service.capture import ring, triage
from oddflow.service.capture.sieve import TapSieve
from oddflow.traffic.decode import FRAME
from oddflow.traffic.links import LINK, RAW_IP
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from oddflow.traffic.table import FIRST_SIZE

_EMPTY_CAPTURES = [
    bytes.fromhex("d4c3b2a1 0200 0400 00000000 00000000 ffff0000 01000000"),
    bytes.fromhex("0a0d0d0a 1c000000 4d3c2b1a 0100 0000 ffffffffffffffff 1c000000"),
]


def warm_up(options: TrafficOptions) -> None:
    ring.warm_up()
    for empty in _EMPTY_CAPTURES:
        list(FlowStream(options).feed(empty))
    count = 2 * FIRST_SIZE  # enough flows to make the table grow
    start = bytes.fromhex("4500001c 00000000 40110000 c0000201 c0000202")
    packets = [start + port.to_bytes(2) + bytes.fromhex("0035 0008 0000") for port in range(count)]
    frames = np.zeros(count, FRAME)
    frames["captured"] = frames["length"] = len(packets[0])
    frames["at"], frames["link_type"] = np.arange(count) * len(packets[0]), RAW_IP[0] - LINK
    stream = FlowStream(options, TapSieve())
    data = np.frombuffer(b"".join(packets), np.uint8)
    for heads in [*stream.feed_frames(data, frames), *stream.advance(1), *stream.finish()]:
        triage.cut(heads.take(np.flatnonzero(triage.natures(heads))), 1)
