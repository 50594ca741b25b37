"""Scores labelled captures with every detector, and compares each class with the normal flows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from oddflow.models.model import Model
from oddflow.models.results import DETECTORS, Thresholds
from oddflow.traffic.heads import Heads
from oddflow.training.evaluation.baselines import Baselines
from oddflow.training.evaluation.metrics import (
    RATES,
    Metrics,
    Scores,
    interval,
    mean_of,
    separation,
)

Columns = dict[str, Scores]  # each flow's score, by detector
Evaluation = dict[str, Any]

VERDICT = "verdict"


class Panel:
    """A model's verdict and detectors, and the baselines: by default, from its training flows."""

    def __init__(self, model: Model, baselines: Baselines | None = None) -> None:
        if baselines is None and model.contents.neighbours:
            baselines = Baselines.from_model(model.contents.neighbours.of_heads)
        self._model, self._baselines = model, baselines
        self.with_thresholds = [VERDICT, *model.card.detectors] if model.card.calibrated else []

    def score(self, batches: Iterable[Heads]) -> Columns:
        """Keeps only the scores. With no flows, there are no columns."""
        parts = [self._score(heads) for heads in batches if len(heads)]
        names = parts[0] if parts else ()
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _score(self, heads: Heads) -> Columns:
        model = self._model
        verdict, scores = model.contents.calibration(model.raw_scores(heads))
        own = {name: scores[:, DETECTORS.index(name)] for name in model.card.detectors}
        return {VERDICT: verdict, **own, **(self._baselines(heads) if self._baselines else {})}


def compare(
    normal: Columns, classes: Mapping[str, Columns], with_thresholds: Collection[str] = ()
) -> Evaluation:
    """`with_thresholds` names the detectors whose scores are calibrated as false-alarm rates."""

    def measure(detector: str, scores: Scores) -> Metrics:
        rates = RATES if detector in with_thresholds else ()
        own = {f"recall_set_to_{rate}": _flagged(scores, rate) / len(scores) for rate in rates}
        return separation(normal[detector], scores) | own

    measured = {
        name: {detector: measure(detector, scores) for detector, scores in columns.items()}
        for name, columns in classes.items()
    }
    return {
        "normal_flows": _flows(normal),
        "mean": {name: mean_of([row[name] for row in measured.values()]) for name in normal},
        "false_alarms": {
            name: {f"set_to_{rate}": _false_alarms(normal[name], rate) for rate in RATES}
            for name in with_thresholds
        },
        "classes": {
            name: {"flows": _flows(classes[name]), "detectors": row}
            for name, row in measured.items()
        },
    }


def _flows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _flagged(scores: Scores, rate: float) -> int:
    return int((scores > Thresholds(rate).cutoffs()["score"]).sum())


def _false_alarms(normal: Scores, rate: float) -> dict[str, Any]:
    count = _flagged(normal, rate)
    return {"count": count, "rate": count / len(normal), "interval": interval(count, len(normal))}
