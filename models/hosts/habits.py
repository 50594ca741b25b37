"""Learns what each host usually does, from every flow of a baseline."""

from __future__ import annotations

import hashlib
import ipaddress
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.folder import Arrays
from oddflow.models.hosts import counting, notes
from oddflow.models.hosts.measures import REPEATS, SECOND, WINDOW_SECONDS
from oddflow.models.hosts.state import NOTE, new_state, rows

TICK_SECONDS = 2
MAX_TICKS = 1 << 17  # three days; a longer baseline counts as that long
LONGEST_LULL_SECONDS = 900  # a longer one lies between captures, or before a wild time
# A limit is this many peaks. The shorter the baseline, the less of the daily round it saw.
MARGIN_SECONDS, MARGINS = (60, 86_400), (4.0, 2.0)


class HabitLearner:
    def __init__(self, saved: Arrays | None = None) -> None:
        """`saved` is what `save` returned."""
        self._state = new_state(0, learning=True)
        self._ticks: set[int] = set()  # in which a flow began
        if saved:
            kept = notes.unpack(saved, "seed", "ticks")
            self._state["seed"] = saved["seed"]
            self._ticks = set(saved["ticks"].tolist())
            notes.load(self._state, kept)

    def add(self, flows: NDArray[np.void]) -> None:
        """Takes FLOWs of any stage and window, only roughly in order of time."""
        fresh = counting.fresh(flows)
        if not len(fresh):
            return
        if not self._ticks:
            # The same for one input, but nobody on the wire knows the first flow's nanosecond.
            first = repr(fresh[["start_ns", "src_port"]][0].item()).encode()
            self._state["seed"] = int.from_bytes(hashlib.sha256(first).digest()[:7])
        if len(self._ticks) < MAX_TICKS:
            self._ticks.update(np.unique(fresh["start_ns"] // (TICK_SECONDS * SECOND)).tolist())
        counting.count(self._state, fresh)

    def save(self) -> Arrays:
        """All that is needed to go on after a restart, fit for safetensors.

        That is what has been learned. The counts of the current windows start again.
        """
        ticks = np.array(sorted(self._ticks), np.int64)
        return notes.pack(rows(self._state, "notes"), seed=self._state["seed"].copy(), ticks=ticks)

    def habits(self, distrusted: Collection[str] = (), before: Arrays | None = None) -> Arrays:
        """For a model folder. Distrusted addresses keep the habits that they had `before`."""
        lulls = np.diff(sorted(self._ticks)) * TICK_SECONDS
        seconds = float(TICK_SECONDS + lulls[lulls <= LONGEST_LULL_SECONDS].sum())
        learned = rows(self._state, "notes").copy()
        learned["baseline_seconds"] = seconds
        # A window that is longer than the baseline would have held more: flows in proportion, and
        # new contacts ever more slowly.
        unseen = np.maximum(WINDOW_SECONDS / seconds, 1)
        growth = np.where(learned["kind"][:, None] < REPEATS, np.sqrt(unseen), unseen)
        learned["margins"] = growth * np.interp(np.log(seconds), np.log(MARGIN_SECONDS), MARGINS)
        parts = [learned[~_concern(learned, distrusted)]]
        if before:
            old = notes.unpack(before)
            parts.append(old[_concern(old, distrusted)])
        # Sorted, so that the file does not depend on which host was seen first.
        kept = np.sort(np.concatenate(parts, dtype=NOTE).view(f"V{NOTE.itemsize}")).view(NOTE)
        return notes.pack(kept, seconds=np.array([seconds]))


def _concern(facts: NDArray[Any], addresses: Collection[str]) -> NDArray[np.bool_]:
    """Which notes are about one of the addresses, or rest on its flows alone."""
    found = np.zeros(len(facts), np.bool_)
    parsed = [ipaddress.ip_address(address) for address in addresses]
    for version in {address.version for address in parsed}:
        packed = np.array([one.packed for one in parsed if one.version == version], "S16")
        about, by = (
            np.isin(np.ascontiguousarray(facts[field]).view("S16").ravel(), packed)
            for field in ("address", "source")
        )
        alone = (facts["kind"] >= notes.USED) & (facts["shared"] == 0)
        found |= (facts["ip_version"] == version) & (about | (by & alone))
    return found
