"""What a worker tells the monitor of a batch that no request waits for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import Results
from oddflow.service.bus import Bus
from oddflow.traffic.heads import Heads

# Packets are ten times the size of results, so of a large batch only so many normal flows bring
# theirs, unless the baseline asks for more.
ALWAYS_WITH_PACKETS = 256
HIGHEST_WITH_PACKETS = 8  # for the console, which shows them before any flow can be anomalous
_SHARE_SETTING = "sampled_share"


class Origin(StrEnum):
    TAP = "tap"  # an interface, a live pipe or a followed folder; only these feed the baseline
    FILE = "file"  # captures that a capture worker was given
    UPLOAD = "upload"  # a stream that its client left


@dataclass(frozen=True)
class Findings:
    ticket: str  # the same when a batch comes twice
    model: str
    origin: Origin
    false_alarm_rate: float | None  # None if raw thresholds judged the flows
    results: Results  # of every head in the batch; of an upload, perhaps only the odd ones
    rows: NDArray[np.intp]  # ascending: the results whose packets came along
    heads: Heads  # one for each of `rows`

    @staticmethod
    def without_packets(ticket: str, model: str, origin: Origin, results: Results) -> Findings:
        return Findings(ticket, model, origin, None, results, np.zeros(0, np.intp), Heads.empty())


def lots(flows: NDArray[np.void]) -> NDArray[np.float64]:
    """An even draw from 0 to 1 for each flow and window, the same at every stage and on every
    worker. The flows with the lowest lots are therefore a fair sample.
    """
    mixed = flows["flow_id"] ^ flows["window"].astype(np.uint64) << np.uint64(48)
    for odd in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(odd)
    drawn: NDArray[np.float64] = (mixed >> np.uint64(11)) / 2.0**53
    return drawn


def ask_for_share(bus: Bus, share: float) -> None:
    """Have workers send the packets of every tap flow whose lot is below `share`."""
    bus.set_setting(_SHARE_SETTING, repr(share).encode())


def sampled_share(bus: Bus, origin: Origin) -> float:
    return float(bus.setting(_SHARE_SETTING) or 0) if origin is Origin.TAP else 0.0


def rows_with_packets(results: Results, share: float) -> NDArray[np.intp]:
    """Every anomalous flow, the highest scores, and a fair sample of the rest."""
    drawn, later = lots(results.flows), results.flows["window"] > 0
    bars = np.ones(len(results))
    for kind in (later, ~later):  # apart, or the few windows would be lost among the heads
        if kind.sum() > ALWAYS_WITH_PACKETS:
            lowest_left_out = np.partition(drawn[kind], ALWAYS_WITH_PACKETS)[ALWAYS_WITH_PACKETS]
            bars[kind] = max(share, lowest_left_out)
    bars[np.argsort(-results.score)[:HIGHEST_WITH_PACKETS]] = 1
    return np.flatnonzero((drawn < bars) | (results.anomalous == 1))
