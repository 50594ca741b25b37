"""How unlikely it is that a contact's flows start so regularly by chance.

Starts are grouped into beats, and the gaps between beats are searched for the narrowest band that
holds most of them. The chance is that of so many gaps in so narrow a band when flows start at
random. Missed beats, pauses and stray flows are just gaps outside the band.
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
_WIDEST_BAND = 2.1  # the longest gap over the shortest: 35% either way
_NARROWEST_BAND = 0.04  # as a logarithm; more precision than this proves no more
_FITTING_GAPS, _FITTING_TIME = 0.6, 0.35  # the least shares of both that the band holds
_PAUSE = 10  # periods; a longer gap counts as this long
_LOOKS = (11, 23)  # the latest so many gaps are also tried alone, in case the rhythm is new
_DENSITY = 1 / math.e  # the most that the logarithm of an exponential gap has anywhere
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
def _gaps(state: Record, rhythm: Record, at: int, guess: int) -> tuple[int, int, int]:
    """Lists the gaps between beats, latest first. Returns how many there are, when the last beat
    began, and the longest gap inside a beat.
    """
    starts = rhythm.starts
    while at + 1 < rhythm.kept and starts[at + 1] - starts[at] < _PAUSE * float(guess):
        at += 1
    gaps, last_ns, later_ns, inside = 0, 0, -1, SAME_START_NS
    for beat in range(at, -1, -1):
        if beat and starts[beat] - starts[beat - 1] < _BURST * guess:
            inside = max(inside, starts[beat] - starts[beat - 1])
            continue
        if later_ns < 0:
            last_ns = starts[beat]
        else:
            state.gaps[gaps] = later_ns - starts[beat]
            gaps += 1
        later_ns = starts[beat]
    return gaps, last_ns, inside


@inline
def _worth_a_look(state: Record, gaps: int) -> bool:
    """A cheap test that few random flows pass."""
    latest = min(gaps, _GLANCE)
    for one in range(latest):
        low, fits = state.gaps[one], 0
        for other in range(latest):
            fits += (low <= state.gaps[other]) & (state.gaps[other] <= low * _WIDEST_BAND)
        if fits >= _GLANCE_FITS:
            return True
    return False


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
    total, first_ns, inside = _gaps(state, rhythm, at, guess)
    if total < FEWEST_GAPS or not _worth_a_look(state, total):
        return 0.0
    gaps, best, span = state.gaps, 0.0, 0.0
    for seen in range(1, total + 1):
        place, gap = seen - 1, gaps[seen - 1]
        first_ns -= int(gap)
        span += min(gap, _PAUSE * float(guess))
        while place and gaps[place - 1] > gap:
            gaps[place] = gaps[place - 1]
            place -= 1
        gaps[place] = gap
        if seen != total and seen not in _LOOKS:
            continue
        for fits in range(max(FEWEST_GAPS, math.ceil(_FITTING_GAPS * seen)), seen + 1):
            low, high = 1.0, _WIDEST_BAND
            for one in range(seen - fits + 1):
                if gaps[one + fits - 1] * low < high * gaps[one]:
                    low, high = gaps[one], gaps[one + fits - 1]
            period = (low + high) / 2
            if period < SHORTEST_PERIOD_NS:  # or no band is narrow enough
                break
            if fits * period < _FITTING_TIME * span:
                continue
            # Joining close starts leaves no short gaps, which makes random flows look steadier.
            density = _DENSITY * math.exp(min(inside / period, 0.7))
            chance = density * max(math.log(high / low), _NARROWEST_BAND)
            digits = -_WAYS[seen, fits] - (fits - 1) * math.log10(chance)
            digits -= (seen - fits) * math.log10(1 - chance)
            if digits > best:
                best, evidence.first_ns = digits, first_ns
                evidence.period, evidence.jitter = period / SECOND, (high - low) / (high + low)
    return best
