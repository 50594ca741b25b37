"""Noticing a tap that is set up wrongly."""

from __future__ import annotations

import time
from collections import deque

import numpy as np
from numpy.typing import NDArray

from oddflow.service.capture.triage import ONE_WAY, TWO_WAY
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import log
from oddflow.traffic.jit import Records

ONE_DIRECTION, TRUNCATED = WARNINGS = ("one_direction", "truncated")
# Of the latest connections, the share seen one way that raises the warning, and that ends it.
FEWEST_CONNECTIONS, MOST_CONNECTIONS = 20, 200
RAISING_SHARE, ENDING_SHARE = 0.5, 0.25
FEWEST_CUT = 10
CUTS_SECONDS = 60.0


class Health:
    def __init__(self, metrics: Metrics, name: str) -> None:
        self.warnings: dict[str, str] = {}  # replaced, never changed, so any thread may read it
        self._name = name
        self._gauge = metrics.gauge("tap_warning", "1 while the tap is set up wrongly.", "kind")
        for kind in WARNINGS:
            self._gauge.labels(kind).set(0)
        self._one_way: deque[bool] = deque(maxlen=MOST_CONNECTIONS)
        self._cuts_end = time.monotonic() + CUTS_SECONDS

    def see_flows(self, natures: NDArray[np.uint8]) -> None:
        latest = natures[natures >= TWO_WAY][-MOST_CONNECTIONS:]
        self._one_way.extend((latest == ONE_WAY).tolist())
        if not len(latest) or len(self._one_way) < FEWEST_CONNECTIONS:
            return
        share = sum(self._one_way) / len(self._one_way)
        if share > RAISING_SHARE:
            self._warn(
                ONE_DIRECTION, "most connections are seen in one direction only; mirror both"
            )
        elif share < ENDING_SHARE:
            self._end(ONE_DIRECTION)

    def see_cuts(self, cuts: Records, needed_bytes: int) -> None:
        """A snap length cuts every long packet, so one that is long enough clears the tap."""
        cut, longest = cuts[0].tolist()
        if longest >= needed_bytes:
            self._end(TRUNCATED)
        elif cut >= FEWEST_CUT:
            self._warn(
                TRUNCATED,
                f"packets are cut to {longest} bytes from the IP header on, and the model reads "
                f"{needed_bytes}; raise the snap length",
            )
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
