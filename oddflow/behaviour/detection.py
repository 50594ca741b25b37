"""Runs the detectors over flow records and scored heads, and gives detections."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import polars as pl

from oddflow.behaviour.activity import Activity, locate
from oddflow.behaviour.detector import MAX_SCORE, Detector, Role, Row
from oddflow.behaviour.detectors import DETECTORS, WINDOWS
from oddflow.behaviour.examples import MAX_EXAMPLES, examples
from oddflow.behaviour.profiles import Observed, Profiles
from oddflow.behaviour.tables import MINUTE
from oddflow.behaviour.windows import Totals, Window

MIN_SCORE = 0.5  # of one detection
MIN_TOTAL = 2.0  # of the detections on one window; less is not worth an incident
# A window with many flows is reported again only when they have grown by a tenth. A strong one is
# also reported while they come fast, and now and then.
STRONG_TOTAL, MANY_FLOWS, REPORT_NS = 5.0, 32, 15 * MINUTE
TICK_RECORDS = 1 << 18  # a tick with more is judged in parts, so that a flood takes little memory
MAX_WINDOWS_A_TICK = 200  # of each kind. The strongest are reported.

c = pl.col


class Detection(NamedTuple):
    detector: Detector
    score: float
    row: Row


class Detectors:
    def __init__(self, profiles: Profiles) -> None:
        self.activity = Activity(profiles)
        self._totals = {window: Totals(window, profiles) for window in WINDOWS}

    def use(self, profiles: Profiles) -> None:
        """The counts go on."""
        self.activity.use(profiles)
        for totals in self._totals.values():
            totals.use(profiles)

    def run(
        self,
        records: pl.DataFrame,
        scores: pl.DataFrame,
        rule_of: Callable[[pl.DataFrame], pl.Series],
    ) -> list[Detection]:
        """In order of time. Flows that a suppression matches are counted apart, under its ID."""
        found: list[Detection] = []
        for of_scores, rows in (*((False, part) for part in _parts(records)), (True, scores)):
            if rows.is_empty():
                continue
            rows = self.activity.of_scores(rows) if of_scores else self.activity.of_records(rows)
            rows = rows.with_columns(rule=rule_of(rows))
            for window in self._totals:
                if window.of_scores == of_scores:
                    found += self._count(window, rows)
        return sorted(found, key=lambda detection: detection.row["time_ns"])

    def _count(self, window: Window, activity: pl.DataFrame) -> Iterator[Detection]:
        profiles, totals = self.activity.profiles, self._totals[window]
        if not (detectors := _running(window, profiles)):
            return
        measures = [detector.measure for detector in detectors]
        may_score = pl.any_horizontal(m.value > m.floor if m else pl.lit(True) for m in measures)
        found = _scored(detectors, totals.add(activity, may_score), profiles)
        if found.is_empty():
            return
        rows = totals.rows_of(found, activity)
        if window.listed:
            values = pl.lit(activity[window.listed]).implode().list.gather(rows)
            found = found.with_columns(listed=values)
        # A window that has had many flows has its examples already, so the latest is enough.
        wanted = pl.when(c("flows_before") < MANY_FLOWS * 4).then(MAX_EXAMPLES).otherwise(1)
        rows = found.select(pl.lit(rows).list.tail(wanted)).to_series()
        yield from _detections(
            detectors, found, activity[rows.explode()], rows.list.len(), profiles
        )


def _parts(records: pl.DataFrame) -> list[pl.DataFrame]:
    """The cuts are counted from each tick's start, so they do not depend on the batches."""
    if len(records) <= TICK_RECORDS:
        return [records]
    place = pl.int_range(pl.len()).over("time_ns")
    cuts = records.select(((place > 0) & (place % TICK_RECORDS == 0)).arg_true()).to_series()
    return [records[start:stop] for start, stop in pairwise([0, *cuts, len(records)])]


def _running(window: Window, profiles: Profiles) -> list[Detector]:
    """The others wait until a baseline has fed them."""
    return [
        detector
        for detector in DETECTORS
        if detector.window is window
        and (profiles.has_fed(detector) or detector.role is Role.BLATANT or window.of_scores)
    ]


def detect_stored(observed: Observed, profiles: Profiles) -> list[Detection]:
    """Judges the totals that a baseline kept, each at the time of its last flow."""
    found: list[Detection] = []
    for window in WINDOWS:
        if (stored := observed.totals.get(window.name)) is not None and "flow_id" in stored:
            rows = locate(stored.drop_nulls("flow_id"), profiles.home).with_columns(
                time_ns="last_ns",
                window_ns="first_ns",
                flows_before=0,
                time_before_ns=0,
                owner=profiles.owner(),
            )
            # Who spoke when is not kept, so any stranger may be a host with a new address.
            stranger = c("owner").is_not_null() & profiles.is_stranger()
            rows = rows.with_columns(owner_heard_ns=pl.when(stranger).then(0))
            detectors = _running(window, profiles)
            rows = _scored(detectors, rows.sort("last_ns", "flow_id"), profiles)
            found += _detections(detectors, rows, rows, [1] * len(rows), profiles)
    return sorted(found, key=lambda detection: detection.row["time_ns"])


def _scored(detectors: list[Detector], totals: pl.DataFrame, profiles: Profiles) -> pl.DataFrame:
    """The totals that are worth a report, with each detector's score."""
    if totals.is_empty() or not detectors:
        return totals.clear()
    rows = totals.lazy()
    for detector in detectors:
        score = detector.score(profiles).cast(pl.Float64).fill_nan(0).fill_null(0)
        rows = rows.with_columns(usual=profiles.usual(detector)).with_columns(
            pl.when(score >= MIN_SCORE).then(score.clip(0, MAX_SCORE)).alias(detector.kind),
            c("usual").alias(f"usual_{detector.kind}"),
        )
    names = dict.fromkeys(detector.name for detector in detectors)
    total = pl.sum_horizontal(
        pl.max_horizontal(d.kind for d in detectors if d.name == name) for name in names
    )
    step = [flows.log(1.1).floor() for flows in (c("flows"), c("flows_before"))]
    is_due = c("time_ns") // REPORT_NS != c("time_before_ns") // REPORT_NS
    is_trickle = (c("flows") > 4 * MANY_FLOWS) & (c("flows") == c("flows_before") + 1) & ~is_due
    is_news = (c("total") >= STRONG_TOTAL) & ~is_trickle
    is_news |= (c("flows") <= MANY_FLOWS) | (step[0] != step[1])
    found = rows.with_columns(total=total).filter(c("total") >= MIN_TOTAL, is_news).collect()
    place = c("total").rank("ordinal", descending=True).over("time_ns")
    return found.filter(place <= MAX_WINDOWS_A_TICK).with_columns(
        is_own_baseline=profiles.shared_only,
        **{name: fact for each in detectors for name, fact in each.facts(profiles).items()},
    )


def _detections(
    detectors: list[Detector],
    found: pl.DataFrame,
    flows: pl.DataFrame,
    counts: Iterable[int],
    profiles: Profiles,
) -> Iterator[Detection]:
    """Each row that was found has so many of the flows as its examples."""
    shown = iter(examples(flows))
    for row, count in zip(found.iter_rows(named=True), counts, strict=True):
        row["examples"] = list(islice(shown, count))
        best: dict[str, Detector] = {}  # of the kinds that share a name
        for detector in sorted(detectors, key=lambda each: -(row[each.kind] or 0)):
            best.setdefault(detector.name, detector)
        for detector in best.values():
            if score := row[detector.kind]:
                usual, compared = row[f"usual_{detector.kind}"], profiles.has_fed(detector)
                own = row | {"usual": usual, "compared": compared}
                yield Detection(detector, round(score, 3), own)
