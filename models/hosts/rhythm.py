"""How unlikely it is that a contact's flows start so regularly by chance.

Starts are grouped into beats, and the gaps between beats are searched for the narrowest band that
holds most of them. The chance is that of so many gaps in so narrow a band when flows start at
random. Pauses and stray flows are just gaps outside the band.
"""

import math

import numpy as np

from oddflow.models.hosts.measures import SECOND
from oddflow.models.hosts.state import KEPT_STARTS
from oddflow.traffic.jit import Record, inline

SAME_START_NS = SECOND // 10
SHORTEST_PERIOD_NS = 4 * SECOND // 10
FEWEST_GAPS = 7
_BURST = 0.3  # starts closer than this share of the period are one beat
# Gaps are read as they are, and again with one of two or three periods standing for missed beats.
_WIDEST_BANDS = (2.1, 1.3)  # the longest gap over the shortest: 35% and 13% either way
_DENSITY = (1 / math.e, 1.0)  # the most that the logarithm of an exponential gap, so read, has
_MOST_JOINED = 0.7  # in periods
_NARROWEST_BAND = 0.04  # as a logarithm; more precision than this proves no more
_FITTING_GAPS, _FITTING_TIME = 0.6, 0.35  # the least shares of both that the band holds
_PAUSE = 10  # periods; a longer gap counts as this long
_LOOKS = (11, 23)  # the latest so many gaps are also tried alone, in case the rhythm is new
_GLANCE, _GLANCE_FITS = 8, 6
# [n, m]: the decimal digits of the ways to choose m of n gaps, and the shortest among them.
_WAYS = np.log10(
    [[max(m * math.comb(n, m), 1) * 1.0 for m in range(KEPT_STARTS)] for n in range(KEPT_STARTS)]
)


@inline
def _make_room(rhythm: Record, time_ns: int) -> None:
    """Forgets a start inside a burst or, if there is none, the one furthest from now."""
    starts, last = rhythm.starts, KEPT_STARTS - 1
    drop = 0 if time_ns - starts[0] > starts[last] - time_ns else last
    # The ends are left out of the mean gap, since either may be a wild time.
    closest = (starts[last - 1] - starts[1]) * (_BURST / 2 / KEPT_STARTS)
    if abs(starts[drop] - time_ns) < 2 * (starts[last - 1] - starts[1]):
        for at in range(last // 2, 0, -1):
            if starts[at] - starts[at - 1] < closest:
                drop, closest = at, starts[at] - starts[at - 1]
    for at in range(drop, last):
        starts[at] = starts[at + 1]
    rhythm.kept = last


@inline
def insert(rhythm: Record, time_ns: int) -> int:
    """Keeps the starts in order. Returns the new one's place, or -1 if it is not new."""
    if rhythm.kept == KEPT_STARTS:
        _make_room(rhythm, time_ns)
    starts, kept = rhythm.starts, int(rhythm.kept)
    at = kept
    while at and starts[at - 1] > time_ns:
        at -= 1
    if at and time_ns - starts[at - 1] < SAME_START_NS:
        return -1
    if at < kept and starts[at] - time_ns < SAME_START_NS:
        starts[at] = time_ns
        return -1
    for later in range(kept, at, -1):
        starts[later] = starts[later - 1]
    starts[at] = time_ns
    rhythm.kept += 1
    return int(at)


@inline
def _beats(state: Record, rhythm: Record, at: int, guess: int) -> tuple[int, int]:
    """Lists when beats began, latest first. Returns how many, and the longest gap inside one."""
    starts = rhythm.starts
    while at + 1 < rhythm.kept and starts[at + 1] - starts[at] < _PAUSE * float(guess):
        at += 1
    beats, inside = 0, SAME_START_NS
    for one in range(at, -1, -1):
        if one and starts[one] - starts[one - 1] < _BURST * guess:
            inside = max(inside, starts[one] - starts[one - 1])
        else:
            state.beats[beats] = starts[one]
            beats += 1
    return beats, inside


@inline
def _gap(state: Record, beat: int, guess: int, skipping: bool) -> float:
    """The gap before a beat or, if beats may have been skipped, the period that it implies."""
    gap = float(state.beats[beat] - state.beats[beat + 1])
    if skipping and 1.5 * guess < gap < 3.5 * guess:
        return gap / (2 if gap < 2.5 * guess else 3)
    return gap


@inline
def _worth_a_look(state: Record, latest: int, widest: float) -> bool:
    """A cheap test that few random flows pass."""
    for one in range(latest):
        low, fits = state.gaps[one], 0
        for other in range(latest):
            fits += (low <= state.gaps[other]) & (state.gaps[other] <= low * widest)
        if fits >= _GLANCE_FITS:
            return True
    return False


@inline
def _best_band(
    state: Record, seen: int, widest: float, span: float, inside: int, density: float
) -> tuple[float, float, float]:
    """The digits, the shortest and the longest gap of the least likely band in the sorted gaps."""
    gaps, best = state.gaps, (0.0, 0.0, 0.0)
    for fits in range(max(FEWEST_GAPS, math.ceil(_FITTING_GAPS * seen)), seen + 1):
        low, high = 1.0, widest
        for one in range(seen - fits + 1):
            if gaps[one + fits - 1] * low < high * gaps[one]:
                low, high = gaps[one], gaps[one + fits - 1]
        period = (low + high) / 2
        if period < SHORTEST_PERIOD_NS:  # or no band is narrow enough
            break
        # Joining close starts leaves no short gaps, which makes random flows look steadier.
        chance = density * math.exp(min(inside / period, _MOST_JOINED))
        chance *= max(math.log(high / low), _NARROWEST_BAND)
        digits = -_WAYS[seen, fits] - (fits - 1) * math.log10(chance)
        digits -= (seen - fits) * math.log10(1 - chance)
        if digits > best[0] and fits * period >= _FITTING_TIME * span:
            best = digits, low, high
    return best


@inline
def regularity(state: Record, rhythm: Record, at: int, evidence: Record) -> float:
    """The decimal digits of the odds against chance, around the start at a place. If there are
    any, fills in the period, the jitter and the first time.
    """
    if rhythm.kept <= FEWEST_GAPS:
        return 0.0
    # A guess that spans a missed beat or lies inside a burst fails, and the next beat has another.
    guess = rhythm.starts[max(at, 1)] - rhythm.starts[max(at, 1) - 1]
    if guess < SHORTEST_PERIOD_NS * 3 // 4:
        return 0.0
    beats, inside = _beats(state, rhythm, at, guess)
    gaps, total, best = state.gaps, beats - 1, 0.0
    if total < FEWEST_GAPS:
        return 0.0
    for reading in range(len(_WIDEST_BANDS)):
        widest, skipping, span = _WIDEST_BANDS[reading], reading > 0, 0.0
        for beat in range(min(total, _GLANCE)):
            gaps[beat] = _gap(state, beat, guess, skipping)
        if not _worth_a_look(state, min(total, _GLANCE), widest):
            continue
        for seen in range(1, total + 1):
            place, gap = seen - 1, _gap(state, seen - 1, guess, skipping)
            span += min(gap, _PAUSE * float(guess))
            while place and gaps[place - 1] > gap:
                gaps[place] = gaps[place - 1]
                place -= 1
            gaps[place] = gap
            if seen == total or seen in _LOOKS:
                digits, low, high = _best_band(state, seen, widest, span, inside, _DENSITY[reading])
                if digits > best:
                    best, evidence.first_ns = digits, state.beats[seen]
                    evidence.period = (low + high) / 2 / SECOND
                    evidence.jitter = (high - low) / (high + low)
    return best
