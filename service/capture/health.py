"""What a tap's heads show: which flows are only attempts, and whether it is set up wrongly."""

from __future__ import annotations

import time
from collections import deque

import numpy as np
from numpy.typing import NDArray

from oddflow.service.metrics import Metrics
from oddflow.service.runtime import log
from oddflow.traffic.coverage import MAX_ONE_WAY_SHARE, ONE_WAY_WARNING, cut_warning
from oddflow.traffic.heads import Heads
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel, u8
from oddflow.traffic.protocols import ACK, RST, SYN, TCP

ONE_DIRECTION, TRUNCATED = WARNINGS = ("one_direction", "truncated")
# Of the latest connections, the share seen one way that raises the warning, and that ends it.
MIN_CONNECTIONS, MAX_CONNECTIONS = 20, 200
RAISING_SHARE, ENDING_SHARE = MAX_ONE_WAY_SHARE, 0.25
CUTS_SECONDS = 60.0
# TWO_WAY and ONE_WAY are TCP connections that were seen from their handshake to their first data.
# Data proves that the handshake was completed, which no scan or flood does for a silent peer.
ATTEMPT, ESTABLISHED, TWO_WAY, ONE_WAY = range(4)
_FLAGS_AT = 13


@inline
def _classify(flow: Record, packets: Records, data: Bytes, at: int) -> int:
    if flow.window or flow.proto != TCP:
        return ESTABLISHED if flow.answered else ATTEMPT
    sides, opened, acknowledged, has_data = 0, False, False, False
    for number in range(flow.packets):
        packet = packets[number]
        flags = u8(data[at : at + packet.stored], packet.transport_at + _FLAGS_AT)
        at += packet.stored
        sides |= 1 << packet.from_server
        opened |= number == 0 and flags & SYN != 0
        if flags & (SYN | RST | ACK) == ACK:
            acknowledged |= not packet.from_server
            has_data |= packet.payload > 0
    if opened and has_data:
        return TWO_WAY if sides == 3 else ONE_WAY
    # A flood of SYNs to an open port is answered too, but its senders never acknowledge that.
    return ESTABLISHED if flow.answered and acknowledged else ATTEMPT


@kernel
def _classify_all(flows: Records, packets: Records, data: Bytes, out: Bytes) -> None:
    at = 0
    for row in range(len(flows)):
        out[row] = _classify(flows[row], packets[row], data, at)
        for number in range(flows[row].packets):
            at += packets[row, number].stored


def classify(heads: Heads) -> NDArray[np.uint8]:
    out = np.empty(len(heads), np.uint8)
    _classify_all(heads.flows, heads.packets, heads.data, out)
    return out


class Health:
    def __init__(self, metrics: Metrics, name: str) -> None:
        self.warnings: dict[str, str] = {}  # replaced, never changed, so any thread may read it
        self._name = name
        self._gauge = metrics.gauge("tap_warning", "1 while the tap is set up wrongly.", "kind")
        for kind in WARNINGS:
            self._gauge.labels(kind).set(0)
        self._one_way: deque[bool] = deque(maxlen=MAX_CONNECTIONS)
        self._cuts_end = time.monotonic() + CUTS_SECONDS

    def see_flows(self, classes: NDArray[np.uint8]) -> None:
        latest = classes[classes >= TWO_WAY][-MAX_CONNECTIONS:]
        self._one_way.extend((latest == ONE_WAY).tolist())
        if not len(latest) or len(self._one_way) < MIN_CONNECTIONS:
            return
        share = sum(self._one_way) / len(self._one_way)
        if share > RAISING_SHARE:
            self._warn(ONE_DIRECTION, ONE_WAY_WARNING)
        elif share < ENDING_SHARE:
            self._end(ONE_DIRECTION)

    def see_cuts(self, cuts: Records, needed_bytes: int) -> None:
        if warning := cut_warning(cuts, needed_bytes):
            self._warn(TRUNCATED, warning)
        elif cuts["longest"][0] >= needed_bytes:
            self._end(TRUNCATED)
        if time.monotonic() > self._cuts_end:
            cuts[0], self._cuts_end = (0, 0), time.monotonic() + CUTS_SECONDS

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self.warnings:
            log.warning("%s: %s", self._name, text)
            self.warnings = self.warnings | {kind: text}
            self._gauge.labels(kind).set(1)

    def _end(self, kind: str) -> None:
        if kind in self.warnings:
            log.info("%s: the %s warning is over", self._name, kind)
            self.warnings = {other: text for other, text in self.warnings.items() if other != kind}
            self._gauge.labels(kind).set(0)
