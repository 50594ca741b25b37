"""A bounded, fair sample of the tap's recent flows.

Time is cut into slots, by the packets' clock. Every flow has the same chance to be kept, except
that a slot counts for at most a few times as many flows as a busy one. So a flood or a scan
thins only its own slots.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from oddflow.service.bus.choice import later_than
from oddflow.service.bus.findings import Findings, lots
from oddflow.service.monitor.learning.slots import KINDS, Reservoir, Slot, by_slot, kinds_of
from oddflow.traffic.heads import FINAL, REVISED, Heads

LIMITS = (50_000, 10_000)  # for each of KINDS
SLOTS_IN_SPAN = 288  # five minutes each, in a day
SHORTEST_SLOT_SECONDS = 5
MOST_SLOTS = 4096
LEAST_COVER_SECONDS = 1.0  # of a slot with a single flow
BUSY_QUANTILE = 0.75  # working hours are more than a quarter of a day, and of a week
BURST = 3  # times a busy slot
# Trimming copies, so a sample may outgrow its share by this much first.
SLACK = 1.25
# Workers are asked for more packets than the sample needs, in case traffic falls.
HEADROOM = 2
# On a quiet network, the baseline reaches back beyond its span until it has seen this many.
PLENTY_OF_FLOWS = 10_000


class Baseline:
    """One thread at a time."""

    def __init__(
        self, span_seconds: float, plenty: int = 0, limits: tuple[int, int] = LIMITS
    ) -> None:
        self._span_seconds = span_seconds
        self._plenty = max(plenty, PLENTY_OF_FLOWS)
        self._limits = limits
        self._width_ns = int(max(span_seconds / SLOTS_IN_SPAN, SHORTEST_SLOT_SECONDS) * 1e9)
        self._latest: Slot | None = None  # the last to get a new flow
        self.slots: dict[int, Slot] = {}  # by number, in the order of their arrival

    @property
    def flows_seen(self) -> int:
        return sum(slot.reservoirs[0].seen for slot in self.slots.values())

    @property
    def flows_held(self) -> int:
        """A provisional head and its revision are one flow."""
        heads = (slot.reservoirs[0] for slot in self.slots.values())
        return sum(min(part.held, math.ceil(part.seen * part.bar)) for part in heads)

    @property
    def seconds(self) -> float:
        """The time in which the tap delivered. A gap that spans a whole slot does not count."""
        return sum(map(self._cover, self.slots))

    @property
    def full(self) -> bool:
        return len(self.slots) >= MOST_SLOTS

    @property
    def share(self) -> float:
        """Of the tap's flows, those whose packets are wanted now."""
        usual = HEADROOM * self._limits[0] / max(float(self._weights(0).sum()), 1)
        return min(usual, self._latest.reservoirs[0].bar if self._latest else 1.0)

    def restore(self, slots: Iterable[Slot]) -> None:
        """They may have been made for another span."""
        for slot in sorted(slots, key=lambda slot: slot.arrived_ns):
            known = self.slots.setdefault(slot.first_ns // self._width_ns, slot)
            if known is not slot:
                known.merge(slot)
        self._trim()

    def add(self, findings: Findings) -> None:
        flows = findings.results.flows
        drawn, kinds, fresh = lots(flows), kinds_of(flows), flows["stage"] != REVISED
        places = np.full(len(flows), -1)  # in `findings.heads`
        places[findings.rows] = np.arange(len(findings.rows))
        # Above the first flow that came without packets, only the anomalous ones have theirs.
        ends = [drawn[(places < 0) & (kinds == kind)].min(initial=1) for kind in range(len(KINDS))]
        for number, rows in by_slot(flows, self._width_ns, self.slots):
            slot = self._slot(number, flows["start_ns"][rows])
            self._latest = slot if fresh[rows].any() else self._latest
            for kind, reservoir in enumerate(slot.reservoirs):
                mine = rows[kinds[rows] == kind]
                reservoir.seen += int(fresh[mine].sum())
                if len(mine := mine[drawn[mine] < min(ends[kind], reservoir.bar)]):
                    reservoir.add(findings.heads.take(places[mine]))
                if reservoir.held > SLACK * self._limits[kind]:
                    self._trim()

    def tidy(self) -> None:
        """Drop the slots that are no longer recent, and trim the rest. Call it now and then."""
        weights = self._weights(0)  # so that a scan is not taken for plenty of flows
        seconds, seen = self.seconds, weights.sum()
        for number, weight in zip(list(self.slots), weights, strict=True):
            seconds -= self._cover(number)
            seen -= weight
            if len(self.slots) <= MOST_SLOTS and (
                seconds < self._span_seconds or seen < self._plenty
            ):
                break
            del self.slots[number]
        self._trim()

    def draw(self) -> Heads:
        """The sample, in order of time. A head that is still provisional stands for its flow."""
        parts = []
        for kind, limit in enumerate(self._limits):
            weights, seen = self._weights(kind), self._seen(kind)
            shares = weights * min(1, limit / max(weights.sum(), 1))
            for slot, share, count in zip(self.slots.values(), shares, seen, strict=True):
                reservoir = slot.reservoirs[kind]
                heads = reservoir.trim(reservoir.held)
                parts.append(heads.where(lots(heads.flows) < share / max(count, 1)))
        heads = Heads.concat(parts)
        heads = heads.take(np.argsort(heads.flows["start_ns"], kind="stable"))
        heads.flows["stage"] = FINAL
        return heads

    def _slot(self, number: int, times: NDArray[np.int64]) -> Slot:
        first, last = int(times.min()), int(times.max())
        if number not in self.slots:
            newest = next(reversed(self.slots.values()), None)
            arrived = later_than(newest.arrived_ns if newest else 0)
            self.slots[number] = Slot(arrived, first, last, [Reservoir() for _ in KINDS])
        slot = self.slots[number]
        slot.first_ns, slot.last_ns = min(slot.first_ns, first), max(slot.last_ns, last)
        slot.unsaved = True
        return slot

    def _cover(self, number: int) -> float:
        slot, after = self.slots[number], self.slots.get(number + 1)
        end = after.first_ns if after else slot.last_ns
        return max((end - slot.first_ns) / 1e9, LEAST_COVER_SECONDS)

    def _seen(self, kind: int) -> NDArray[np.float64]:
        return np.array([slot.reservoirs[kind].seen for slot in self.slots.values()], np.float64)

    def _weights(self, kind: int) -> NDArray[np.float64]:
        """How many flows each slot counts for."""
        seen = self._seen(kind)
        if not seen.any():
            return seen
        busy = float(np.quantile(seen[seen > 0], BUSY_QUANTILE, method="higher"))
        return np.minimum(seen, max(BURST * busy, self._limits[kind] / len(seen)))

    def _trim(self) -> None:
        for kind in range(len(KINDS)) if self.slots else ():
            limit, weights = self._limits[kind], self._weights(kind)
            # Early on a flood cannot be told from a busy time, so each slot has a share by right.
            shares = np.maximum(limit * weights / max(weights.sum(), 1), limit / 2 / len(weights))
            for slot, share in zip(self.slots.values(), np.ceil(shares).tolist(), strict=True):
                if slot.reservoirs[kind].held > SLACK * share:
                    slot.reservoirs[kind].trim(int(share))
