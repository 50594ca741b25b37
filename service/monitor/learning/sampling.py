"""A bounded, fair sample of the tap's recent flows.

Time is cut into slots, by the packets' clock. Every flow has the same chance to be kept, except
that a slot counts for at most a few times as many flows as a busy one. So a flood or a scan
thins only its own slots.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding.grid import SNAP_BYTES
from oddflow.service.bus.messages import ScoredBatch, draws
from oddflow.service.state import Arrays, group_of, nested
from oddflow.traffic.heads import Heads
from oddflow.traffic.names.credentials import mask_credentials
from oddflow.traffic.storage import heads_from_arrays, heads_to_arrays

KINDS = ("heads", "windows")
LIMITS = (50_000, 10_000)  # for each of KINDS
SLOTS_IN_SPAN = 288  # five minutes each, in a day
MIN_SLOT_SECONDS = 5
MAX_SLOTS = 4096
MIN_COVER_SECONDS = 1.0  # of a slot with a single flow
BUSY_QUANTILE = 0.75  # working hours are more than a quarter of a day, and of a week
BURST = 3  # times a busy slot
# Trimming copies, so a sample may outgrow its share by this much first.
SLACK = 1.25
# Workers are asked for more packets than the sample needs, in case traffic falls.
HEADROOM = 2
# On a quiet network, the sample reaches back beyond its span until it has seen this many.
MIN_FLOWS_SEEN = 10_000
# A quiet tap sends many batches of a few flows, and each costs more than its flows do.
MAX_PARTS = 64


def by_period(flows: NDArray[np.void], width_ns: int) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """The number of each period in which flows start, and their rows."""
    numbers = flows["start_ns"] // width_ns
    order = np.argsort(numbers, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        yield int(numbers[rows[0]]), rows


@dataclass
class Reservoir:
    """Holds the flows whose draw is below `cutoff`, which only ever falls."""

    cutoff: float = 1.0
    seen: int = 0
    held: int = 0
    parts: list[Heads] = field(default_factory=list)

    def add(self, heads: Heads) -> None:
        self.parts.append(mask_credentials(heads).cut(SNAP_BYTES))  # training reads no further
        self.held += len(heads)
        if len(self.parts) > MAX_PARTS:  # the first may be large, so it is not copied
            self.parts[1:] = [Heads.concat(self.parts[1:])]

    def merge(self, other: Reservoir) -> None:
        self.cutoff = min(self.cutoff, other.cutoff)
        self.seen += other.seen
        self.held += other.held
        self.parts += other.parts

    def trim(self, limit: int) -> Heads:
        """Keep the flows with the lowest draws, each once."""
        heads = self.parts[0] if len(self.parts) == 1 else Heads.concat(self.parts)
        drawn, rows = np.unique(draws(heads.flows), return_index=True)
        if len(rows) > limit:
            self.cutoff = min(self.cutoff, float(drawn[limit]))
        rows = rows[drawn < self.cutoff]
        kept = heads if np.array_equal(rows, np.arange(len(heads))) else heads.take(rows)
        self.parts, self.held = [kept], len(kept)
        return kept


@dataclass
class Slot:
    arrived_ns: int  # the order in which slots are dropped, since packet time may jump back
    first_ns: int
    last_ns: int
    reservoirs: list[Reservoir]  # one for each of KINDS
    unsaved: bool = True
    saved_flows: int = 0

    @property
    def held(self) -> int:
        return sum(reservoir.held for reservoir in self.reservoirs)

    def merge(self, other: Slot) -> None:
        self.first_ns = min(self.first_ns, other.first_ns)
        self.last_ns = max(self.last_ns, other.last_ns)
        for mine, theirs in zip(self.reservoirs, other.reservoirs, strict=True):
            mine.merge(theirs)
        self.unsaved = True

    def to_arrays(self) -> Arrays:
        saved: Arrays = {"times": np.array([self.arrived_ns, self.first_ns, self.last_ns])}
        for kind, reservoir in zip(KINDS, self.reservoirs, strict=True):
            columns = heads_to_arrays(reservoir.trim(reservoir.held))
            counts = {"bar": np.array([reservoir.cutoff]), "seen": np.array([reservoir.seen])}
            saved |= nested(kind, columns | counts)
        return saved

    @staticmethod
    def from_arrays(saved: Arrays) -> Slot:
        """One that version 1 wrote with credentials in it counts as unsaved."""
        reservoirs, unsaved = [], False
        for kind in KINDS:
            part = group_of(kind, saved)
            heads = mask_credentials(stored := heads_from_arrays(part))
            unsaved |= not np.array_equal(heads.data, stored.data)
            cutoff, seen = part["bar"].item(), part["seen"].item()
            reservoirs.append(Reservoir(cutoff, seen, len(heads), [heads]))
        arrived, first, last = saved["times"].tolist()
        held = sum(reservoir.held for reservoir in reservoirs)
        return Slot(arrived, first, last, reservoirs, unsaved, saved_flows=held)


class RollingSample:
    """One thread at a time."""

    def __init__(
        self, span_seconds: float, min_flows: int = 0, limits: tuple[int, int] = LIMITS
    ) -> None:
        self._span_seconds = span_seconds
        self._min_flows = max(min_flows, MIN_FLOWS_SEEN)
        self._limits = limits
        self._width_ns = int(max(span_seconds / SLOTS_IN_SPAN, MIN_SLOT_SECONDS) * 1e9)
        self._latest: Slot | None = None  # the last to get a flow
        self.slots: dict[int, Slot] = {}  # by number, in the order of their arrival

    @property
    def flows_seen(self) -> int:
        return sum(slot.reservoirs[0].seen for slot in self.slots.values())

    @property
    def flows_held(self) -> int:
        return sum(slot.reservoirs[0].held for slot in self.slots.values())

    @property
    def seconds(self) -> float:
        """The time in which the tap delivered. A gap that spans a whole slot does not count."""
        return sum(map(self._cover, self.slots))

    @property
    def times_ns(self) -> tuple[int, int]:
        """Of its first and last flows."""
        times = [time for slot in self.slots.values() for time in (slot.first_ns, slot.last_ns)]
        return min(times, default=0), max(times, default=0)

    @property
    def full(self) -> bool:
        return len(self.slots) >= MAX_SLOTS

    @property
    def share(self) -> float:
        """Of the tap's flows, those whose packets are wanted now."""
        usual = HEADROOM * self._limits[0] / max(float(self._weights(0).sum()), 1)
        return min(usual, self._latest.reservoirs[0].cutoff if self._latest else 1.0)

    def restore(self, slots: Iterable[Slot]) -> None:
        """They may have been made for another span."""
        for slot in sorted(slots, key=lambda slot: slot.arrived_ns):
            known = self.slots.setdefault(slot.first_ns // self._width_ns, slot)
            if known is not slot:
                known.merge(slot)
        self._trim()

    def add(self, batch: ScoredBatch) -> None:
        flows = batch.results.flows
        drawn, kinds = draws(flows), flows["window"] > 0
        places = np.full(len(flows), -1)  # in `batch.heads`
        places[batch.rows] = np.arange(len(batch.rows))
        # Above the first flow that came without packets, only the anomalous ones have theirs.
        ends = [drawn[(places < 0) & (kinds == kind)].min(initial=1) for kind in range(len(KINDS))]
        for number, rows in by_period(flows, self._width_ns):
            self._latest = slot = self._slot(number, flows["start_ns"][rows])
            for kind, reservoir in enumerate(slot.reservoirs):
                mine = rows[kinds[rows] == kind]
                reservoir.seen += len(mine)
                if len(mine := mine[drawn[mine] < min(ends[kind], reservoir.cutoff)]):
                    reservoir.add(batch.heads.take(places[mine]))
                if reservoir.held > SLACK * self._limits[kind]:
                    self._trim()

    def expire(self) -> bool:
        """Drop the slots that are no longer recent, and trim the rest. True if any was dropped."""
        weights = self._weights(0)  # so that a scan is not taken for plenty of flows
        seconds, seen = self.seconds, weights.sum()
        for number, weight in zip(list(self.slots), weights, strict=True):
            seconds -= self._cover(number)
            seen -= weight
            if len(self.slots) <= MAX_SLOTS and (
                seconds < self._span_seconds or seen < self._min_flows
            ):
                break
            del self.slots[number]
        self._trim()
        return len(self.slots) < len(weights)

    def heads(self) -> Heads:
        """The sample, in order of time."""
        parts = []
        for kind, limit in enumerate(self._limits):
            weights, seen = self._weights(kind), self._seen(kind)
            shares = weights * min(1, limit / max(weights.sum(), 1))
            for slot, share, count in zip(self.slots.values(), shares, seen, strict=True):
                reservoir = slot.reservoirs[kind]
                heads = reservoir.trim(reservoir.held)
                parts.append(heads.where(draws(heads.flows) < share / max(count, 1)))
        heads = Heads.concat(parts)
        return heads.take(np.argsort(heads.flows["start_ns"], kind="stable"))

    def _slot(self, number: int, times: NDArray[np.int64]) -> Slot:
        first, last = int(times.min()), int(times.max())
        if number not in self.slots:
            newest = next(reversed(self.slots.values()), None)
            arrived = max(time.time_ns(), newest.arrived_ns + 1 if newest else 0)
            self.slots[number] = Slot(arrived, first, last, [Reservoir() for _ in KINDS])
        slot = self.slots[number]
        slot.first_ns, slot.last_ns = min(slot.first_ns, first), max(slot.last_ns, last)
        slot.unsaved = True
        return slot

    def _cover(self, number: int) -> float:
        slot, after = self.slots[number], self.slots.get(number + 1)
        end = after.first_ns if after else slot.last_ns
        return max((end - slot.first_ns) / 1e9, MIN_COVER_SECONDS)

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
