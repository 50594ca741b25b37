"""Replaying a baseline against itself: to learn the ranks, and to find attacks in it."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import count, pairwise
from typing import NamedTuple

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour.detection import Detection, detect_stored
from oddflow.behaviour.detector import ALERTING_SCORE
from oddflow.behaviour.profiles import CONTACT_KEY, Observed, Profiles
from oddflow.behaviour.tables import DAY, HOUR, MINUTE, hashed
from oddflow.incidents.aggregation import Aggregator
from oddflow.incidents.story import SEVERE, Story

# A detector may alert once a day in the replay, and twice besides, so that one attack in the
# baseline changes nothing.
ALLOWED, ALLOWED_A_DAY = 2, 1
FOLDS = 4
TAIL_SLOPE = 2.0  # a score this much higher is taken to be ten times as rare
MAX_NOISE = 5.0
c = pl.col


class Calibration(NamedTuple):
    noise: dict[str, float]  # taken off the scores of each detector's leads
    threshold: float


def calibrate(observed: Observed, home: HomeNet) -> Calibration:
    """Judges what began in each part of the baseline's second half by all the rest."""
    starts = [rows["start_ns"] for rows in observed.totals.values() if "start_ns" in rows]
    minutes = pl.concat([observed.contacts["first_ns"], *starts]).drop_nulls() // MINUTE
    times = minutes.unique().sort() * MINUTE  # those in which the baseline was recording
    if len(times) < 2 * FOLDS:
        return Calibration({}, ALERTING_SCORE)
    edges = [times[len(times) * part // (2 * FOLDS)] for part in range(FOLDS, 2 * FOLDS)]
    found: list[Detection] = []
    for start, end in pairwise([*edges, times[-1] + MINUTE]):
        held_out, rest = _split(observed, c("first_ns").is_between(start, end, "left"))
        found += detect_stored(held_out, profiles := Profiles(rest, home))
    found.sort(key=lambda detection: detection.row["time_ns"])
    allowed = ALLOWED + math.floor(ALLOWED_A_DAY * len(times) * MINUTE / 2 / DAY)

    # One host's burst of leads is one event.
    events: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    for lead in (lead for story in stories(found, profiles, {}) for lead in story.leads):
        best, event = events[lead.group], (lead.subject, lead.began_ns // HOUR)
        best[event] = max(lead.score, best.get(event, 0))
    excess = {
        name: _level([*best.values()], allowed) - ALERTING_SCORE for name, best in events.items()
    }
    noise = {name: min(value, MAX_NOISE) for name, value in excess.items() if value > 0}
    ranks = [story.rank for story in stories(found, profiles, noise)]
    return Calibration(
        noise, round(min(max(_level(ranks, 4 * allowed), ALERTING_SCORE), SEVERE), 3)
    )


def _level(scores: list[float], allowed: int) -> float:
    """The score that only so many should reach. Many just below it say that more will pass it."""
    places = list(enumerate(sorted(scores, reverse=True), 1))[allowed : 10 * allowed]
    return max((score + TAIL_SLOPE * math.log10(n / allowed) for n, score in places), default=0)


def _split(observed: Observed, begins: pl.Expr) -> tuple[Observed, Observed]:
    """The rest has nothing of the contacts that began then, not even their later days."""
    contact = hashed(CONTACT_KEY)
    new = observed.contacts.filter(begins).select(contact).to_series().implode()
    return observed.where(begins), observed.where(~begins & ~contact.is_in(new))


def stories(found: list[Detection], profiles: Profiles, noise: dict[str, float]) -> list[Story]:
    """The highest first."""
    aggregator = Aggregator(count(1))
    aggregator.noise, aggregator.network_hosts = noise, profiles.hosts
    for detection in found:
        aggregator.add(detection)
    return sorted(aggregator.stories, key=lambda story: -story.rank)
