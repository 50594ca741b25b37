"""Counts what each host does now, and compares it with its habits."""

from __future__ import annotations

import secrets

import numpy as np
from numpy.typing import NDArray

from oddflow.models.folder import Arrays
from oddflow.models.hosts import counting, notes, wording
from oddflow.models.hosts.customs import with_customs
from oddflow.models.hosts.finding import HostFinding
from oddflow.models.hosts.measures import HOUR, SECOND
from oddflow.models.hosts.state import NOTE, clear, new_state, rows
from oddflow.traffic.heads import FLOW

MAX_FINDINGS = 64  # from one call; the others wait, and lose no flows
# A case is reported again when its flows have doubled, or after this share of its length.
REPORT_SHARE = 1 / 8
SOONEST_NS, LATEST_NS = 2 * SECOND, 60 * SECOND


class HostWatch:
    def __init__(self, habits: Arrays) -> None:
        """Without any habits, `{}`, every host has the floors for limits."""
        self._state = new_state(secrets.randbits(62), learning=False)
        self.with_habits(habits)

    def with_habits(self, habits: Arrays) -> HostWatch:
        """The same counts, compared with other habits from now on. Returns this watch."""
        learned = notes.unpack(habits, "seconds") if habits else np.zeros(0, NOTE)
        self._seconds = float(habits["seconds"].sum()) if habits else 0.0
        known = with_customs(learned, self._seconds)
        self._state["baseline_seconds"] = self._seconds
        clear(self._state, "notes")
        notes.load(self._state, known)
        return self

    def observe(self, flows: NDArray[np.void]) -> list[HostFinding]:
        """Takes FLOWs of any stage and window, only roughly in order of time.

        No flows at all mean a lull, and bring out what is not yet reported, as `flush` does.
        """
        if not len(flows):
            return self.flush()
        counting.count(self._state, counting.fresh(flows))
        return self._report(max(int(flows["start_ns"].max()), 0))

    def flush(self) -> list[HostFinding]:
        """The flows that findings have gained since their last reports, MAX_FINDINGS at a time."""
        return self._report(None)

    def _report(self, now_ns: int | None) -> list[HostFinding]:
        cases = rows(self._state, "cases")
        due = np.flatnonzero(cases["pending"])
        if not len(due):
            return []
        pending, flows = cases["pending"][due], cases["flows"][due]
        # New cases go first, and then those with the most to add.
        order = np.lexsort((-pending, -cases["evidence"]["score"][due, 0] * (pending == flows)))
        if now_ns is not None:
            length = cases["last_ns"][due] - cases["first_ns"][due]
            pause = np.clip(length * REPORT_SHARE, SOONEST_NS, LATEST_NS)
            waited = now_ns - cases["reported_ns"][due]
            # Late flows are minutes behind. Any further back, and time itself has jumped.
            ripe = (2 * pending >= flows) | (waited >= pause) | (waited < -HOUR)
            order = order[ripe[order]]
        due = due[order[:MAX_FINDINGS]]
        findings = [wording.finding(cases[row], self._seconds) for row in due]
        cases["pending"][due] = cases["shown"][due] = 0
        cases["reported_ns"][due] = np.maximum(cases["last_ns"][due], now_ns or 0)
        return findings


def warm_up() -> None:
    """Compiles the kernels of watch and learner, or reads them from the cache."""
    HostWatch({}).observe(np.zeros(1, FLOW))
