"""The alerting level: the rank that normal traffic passes about so many times a day.

Two estimates are made, and the higher one counts. The day's is the rank that the budgeted number
of incidents passed. It assumes nothing of the scores, but is slow. The short one extrapolates from
the last minutes, and covers a new installation and a sudden rise in traffic.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

import numpy as np

from oddflow.service.monitor.alerts.incident import THRESHOLD
from oddflow.service.monitor.alerts.severity import SEVERE

DAY_SECONDS = 86_400
SLOTS = 72
SLOT_SECONDS = DAY_SECONDS / SLOTS
USUAL_BUDGET = 20
# Below this, an incident barely passed the threshold. Only a larger budget lowers it.
FLOOR = THRESHOLD + 0.5
TIE = 0.001  # a false alarm that always has the same rank must not always pass

# A slot gives the day's estimate only a few ranks, so a wave of attacks counts as a few alerts.
SLOT_SHARES = 4
# A young estimate lets this many more pass, so that the first attacks do not set the level.
SPARE_ALERTS = 4
MATURE_SLOTS = 9
# When nothing has reached the level in the time that this many alerts take, what lifted it is over.
MEMORY_ALERTS = 2.5

# The short estimate is rough, so it allows this many times the budget.
SHORT_SLACK = 2.0
# This many more alerts than it allowed, in one slot or in so many, show that it was too low.
SURPRISE, SURPRISE_SLOTS = 3, 3
MOST_RECENT = 20_000
FITTED_RANKS = 50
STANDS_OUT = 1.5  # what is this far above the third highest passes, whatever the fit says
# False alarms crowd just past the threshold and attacks do not. The short estimate believes the
# calibration until it has seen this many marginal incidents, or has let this many alerts through.
MARGINAL = THRESHOLD + 1.5
MARGINAL_IN_NOISE = 16
ALERTS_IN_WAVE = 10
# A capture file arrives all at once, and should give its few worst incidents.
ALERTS_A_FILE = 4.0


class Level:
    def __init__(self, alerts_a_day: float, of_files: bool = False) -> None:
        """Files say nothing of each other, so their level has only the short estimate."""
        self._budget = alerts_a_day
        self._of_files = of_files
        self._share = alerts_a_day / SLOTS
        self._ranks_a_slot = max(2, math.ceil(SLOT_SHARES * self._share))
        self._slots: deque[list[float]] = deque(maxlen=SLOTS)  # the highest ranks of each
        self._slot: list[float] = []  # a heap
        self._slot_began: float | None = None
        self._of_the_day = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=MOST_RECENT)  # time and rank
        self._passed: deque[float] = deque(maxlen=MOST_RECENT)  # times

    def enter(self, now: float, ranks: Iterable[float]) -> None:
        """Take note of incidents that compete for an alert. Severe ones do not compete."""
        self._advance(now)
        for rank in ranks:
            if THRESHOLD <= rank < SEVERE:
                self._recent.append((now, rank))
                heapq.heappush(self._slot, rank)
                if len(self._slot) > self._ranks_a_slot:
                    heapq.heappop(self._slot)

    def withdraw(self, at: float, rank: float) -> None:
        """Take back an entry, since an incident that has grown is still one incident."""
        if self._recent and at >= self._recent[0][0] and (at, rank) in self._recent:
            self._recent.remove((at, rank))
            if rank in self._slot:
                self._slot.remove(rank)
                heapq.heapify(self._slot)

    def admits(self, now: float, rank: float) -> bool:
        """Call this for the highest first. True counts as an alert."""
        if rank >= SEVERE:
            return True
        self._advance(now)
        if rank < self._of_the_day or rank < self.value(now):
            return False
        self._passed.append(now)
        return True

    def value(self, now: float) -> float:
        if not self._budget:
            return SEVERE
        self._advance(now)
        floor = FLOOR - max(0.0, math.log10(self._budget / USUAL_BUDGET))
        return round(min(max(floor, self._of_the_day, self._of_late(now)), SEVERE), 3)

    def saved(self) -> list[list[float]]:
        return [*self._slots, self._slot] if self._slot else list(self._slots)

    def restore(self, slots: list[list[float]]) -> None:
        self._slots.extend(slots)
        self._estimate_the_day()

    def _advance(self, now: float) -> None:
        if self._slot_began is None or now < self._slot_began:  # the clock was set back
            self._slot_began = now
            self._recent.clear()
            self._passed.clear()
        if ended := int((now - self._slot_began) // SLOT_SECONDS):
            self._slots.extend([self._slot, *([] for _ in range(min(ended - 1, SLOTS)))])
            self._slot = []
            self._slot_began += ended * SLOT_SECONDS
            self._estimate_the_day()
        while self._recent and self._recent[0][0] < now - SLOT_SECONDS:
            self._recent.popleft()
        while self._passed and self._passed[0] < now - SURPRISE_SLOTS * SLOT_SECONDS:
            self._passed.popleft()

    def _estimate_the_day(self) -> None:
        slots = list(self._slots)
        ranks = sorted((rank for slot in slots for rank in slot), reverse=True)
        spare = SPARE_ALERTS * (1 - len(slots) / SLOTS)
        allowed = max(1, round(self._share * len(slots) + spare))
        memory = max(MATURE_SLOTS, round(MEMORY_ALERTS / (self._share or 1)))
        lately = max((rank for slot in slots[-memory:] for rank in slot), default=0.0)
        known = len(ranks) >= allowed and not self._of_files
        self._of_the_day = min(ranks[allowed - 1], lately) + TIE if known else 0.0

    def _of_late(self, now: float) -> float:
        count = len(self._recent)
        allowed = SHORT_SLACK * self._share
        if count == MOST_RECENT:  # they span less than a slot
            allowed *= max(now - self._recent[0][0], 1.0) / SLOT_SECONDS
        if self._of_files:
            allowed = max(allowed, ALERTS_A_FILE)
        if count <= allowed:
            return 0.0
        ranks = np.fromiter((rank for _, rank in self._recent), np.float64, count)
        mature = len(self._slots) >= MATURE_SLOTS and self._of_the_day > FLOOR
        if mature and (ranks >= self._of_the_day).sum() <= self._ranks_a_slot:
            return 0.0  # nothing speaks against the day's estimate, which is the better one
        passed = len(self._passed) - bisect_left(self._passed, now - SLOT_SECONDS)
        in_wave = passed >= max(ALERTS_IN_WAVE, 2 * allowed)
        if not in_wave and (ranks < MARGINAL).sum() < MARGINAL_IN_NOISE:
            return THRESHOLD + math.log10(count / allowed)
        highest = np.sort(ranks)[-max(FITTED_RANKS, math.ceil(2 * allowed)) :]
        # The median, so that a few attacks among the false alarms do not bend the tail.
        decade = (np.median(highest) - highest[0]) / math.log10(2)
        excess = max(passed - allowed, len(self._passed) - SURPRISE_SLOTS * allowed)
        if excess >= SURPRISE:  # unless they are too many to be attacks
            decade = max(decade, (highest.mean() - highest[0]) * math.log(10))
        fitted = highest[0] + decade * math.log10(len(highest) / allowed)
        return float(min(fitted, highest[-3:][0] + STANDS_OUT)) + TIE
