"""A short stretch of the tap's time, and a fair sample of its flows."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding.grid import SNAP_BYTES
from oddflow.models.folder import Arrays
from oddflow.service.bus.findings import lots
from oddflow.service.capture.triage import cut
from oddflow.service.monitor.learning import arrays
from oddflow.traffic.heads import PROVISIONAL, REVISED, Heads

Flows = NDArray[np.void]
Rows = NDArray[np.intp]

KINDS = ("heads", "windows")
# A quiet tap sends many batches of a few flows, and each costs more than its flows do.
MOST_PARTS = 64


def by_slot(flows: Flows, width_ns: int, known: Container[int]) -> Iterator[tuple[int, Rows]]:
    """Each slot's number and rows. Revised heads come late, and bring back no slot that is gone."""
    numbers = flows["start_ns"] // width_ns
    order = np.argsort(numbers, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        number = int(numbers[rows[0]])
        if number in known or (flows["stage"][rows] != REVISED).any():
            yield number, rows


def kinds_of(flows: Flows) -> NDArray[np.bool_]:
    """Each head's place in KINDS."""
    later: NDArray[np.bool_] = flows["window"] > 0
    return later


@dataclass
class Reservoir:
    """Holds the flows whose lot is below `bar`, which only ever falls."""

    bar: float = 1.0
    seen: int = 0
    held: int = 0  # until the next trim, a revised head counts beside its provisional one
    parts: list[Heads] = field(default_factory=list)

    def add(self, heads: Heads) -> None:
        # A model of the paper preset has three times as much captured as training reads.
        long = heads.packets["stored"].max(initial=0) > SNAP_BYTES
        self.parts.append(cut(heads, SNAP_BYTES) if long else heads)
        self.held += len(heads)
        if len(self.parts) > MOST_PARTS:  # the first may be large, so it is not copied
            self.parts[1:] = [Heads.concat(self.parts[1:])]

    def merge(self, other: Reservoir) -> None:
        self.bar = min(self.bar, other.bar)
        self.seen += other.seen
        self.held += other.held
        self.parts += other.parts

    def trim(self, most: int) -> Heads:
        """Keep one head for each flow, the final one if it has come, and `most` flows at most."""
        heads = self.parts[0] if len(self.parts) == 1 else Heads.concat(self.parts)
        drawn = lots(heads.flows)
        rows = np.lexsort((heads.flows["stage"] == PROVISIONAL, drawn))
        rows = rows[np.diff(drawn[rows], prepend=-1) > 0]
        if len(rows) > most:
            self.bar = min(self.bar, float(drawn[rows[most]]))
        rows = rows[drawn[rows] < self.bar]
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
            columns = arrays.columns_of(reservoir.trim(reservoir.held))
            counts = {"bar": np.array([reservoir.bar]), "seen": np.array([reservoir.seen])}
            saved |= arrays.nested(kind, columns | counts)
        return saved

    @staticmethod
    def from_arrays(saved: Arrays) -> Slot:
        reservoirs = []
        for kind in KINDS:
            part = arrays.group_of(kind, saved)
            heads = arrays.heads_of(part)
            bar, seen = part["bar"].item(), part["seen"].item()
            reservoirs.append(Reservoir(bar, seen, len(heads), [heads]))
        arrived, first, last = saved["times"].tolist()
        held = sum(reservoir.held for reservoir in reservoirs)
        return Slot(arrived, first, last, reservoirs, unsaved=False, saved_flows=held)
