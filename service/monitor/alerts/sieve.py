"""Applies rules to a batch of flows. A rule that no flow comes near costs almost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import DETECTORS, Results
from oddflow.service.monitor.alerts.incident import THRESHOLD
from oddflow.service.monitor.alerts.rules import Rule, comparable
from oddflow.service.monitor.alerts.subjects import Columns, Subject


@dataclass(frozen=True)
class Sifted:
    results: Results  # without the scores of suppressed detectors
    kept: NDArray[np.intp]  # rows
    dropped: NDArray[np.intp]
    rules: NDArray[np.intp]  # for each dropped row, the first rule that matched it
    leaders: NDArray[np.intp]  # and the detector that scored it highest


class Sieve:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        tests: dict[tuple[int, ...], list[tuple[int, object, object]]] = {}
        for number, rule in enumerate(rules):
            for places, span in rule.tests:
                tests.setdefault(places, []).append((number, *span))
        self._tests = {
            places: [np.array(column) for column in zip(*rows, strict=True)]
            for places, rows in tests.items()
        }
        self._of_flows = np.array([rule.detector in (None, *DETECTORS) for rule in rules], bool)

    def sift(self, results: Results, odd: NDArray[np.intp], rate: float | None) -> Sifted:
        """A flow stays if a detector that is not suppressed for it found it odd."""
        columns = Columns.of(results.flows[odd])
        scores = np.nan_to_num(results.scores[odd], nan=-np.inf)
        leaders = scores.argmax(axis=1)
        muted, blamed = np.zeros(scores.shape, bool), np.full(len(odd), -1)
        for number in self._candidates(columns)[::-1].tolist():
            rule = self._rules[number]
            matched = _matches(rule, columns)
            if rule.detector:
                muted[matched, DETECTORS.index(rule.detector)] = True
                matched &= leaders == DETECTORS.index(rule.detector)
            else:
                muted[matched] = True
            blamed[matched] = number
        others = np.where(muted, -np.inf, scores).max(axis=1)
        dropped = (blamed >= 0) & (others <= (-math.log10(rate) if rate else THRESHOLD))
        if muted[~dropped].any():
            results = replace(results, score=results.score.copy(), scores=results.scores.copy())
            results.scores[odd] = np.where(muted, np.nan, results.scores[odd])
            led = (blamed >= 0) & ~dropped
            results.score[odd[led]] = np.minimum(results.score[odd[led]], others[led])
        return Sifted(results, odd[~dropped], odd[dropped], blamed[dropped], leaders[dropped])

    def covering(self, subject: Subject, examples: Sequence[Subject]) -> list[int]:
        """The rules that match all flows of an incident or a finding, whatever their detector."""
        if not self._rules:
            return []
        own, shown = comparable(subject), [comparable(example) for example in examples]
        rows = [
            [value if known is None else known for known, value in zip(own, example, strict=True)]
            for example in shown
        ]
        reachable = self._reachable([np.array(column) for column in zip(*rows, strict=True)])
        return [n for n in np.flatnonzero(reachable).tolist() if self._rules[n].covers(own, shown)]

    def _candidates(self, columns: Columns) -> NDArray[np.intp]:
        return np.flatnonzero(self._reachable(columns) & self._of_flows)

    def _reachable(self, columns: Sequence[NDArray[np.generic]]) -> NDArray[np.bool_]:
        """The rules whose every test some flow passes."""
        reachable = np.ones(len(self._rules), bool)
        for places, (numbers, lows, highs) in self._tests.items():
            values = np.sort(np.concatenate([columns[place] for place in places]))
            reachable[numbers] &= values.searchsorted(lows) < values.searchsorted(highs, "right")
        return reachable


def _matches(rule: Rule, columns: Columns) -> NDArray[np.bool_]:
    matched = np.ones(len(columns.proto), bool)
    for places, (low, high) in rule.tests:
        matched &= np.any([(columns[at] >= low) & (columns[at] <= high) for at in places], axis=0)
    return matched
