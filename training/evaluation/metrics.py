"""How well scores separate anomalous flows from normal ones. Every metric is from 0 to 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

Scores = NDArray[np.floating[Any]]
Metrics = dict[str, float]

RATES = (0.01, 0.001)


@dataclass(frozen=True)
class Curve:
    """How many flows each threshold flags, from none to all. Tied flows are flagged together."""

    false_alarms: NDArray[np.int64]
    caught: NDArray[np.int64]

    @staticmethod
    def of(normal: Scores, anomalous: Scores) -> Curve:
        thresholds = np.union1d(normal, anomalous)[::-1]
        false_alarms, caught = (
            np.append(0, len(scores) - np.searchsorted(np.sort(scores), thresholds))
            for scores in (normal, anomalous)
        )
        return Curve(false_alarms, caught)

    def auc(self) -> float:
        area = np.trapezoid(self.caught / self.caught[-1], self.false_alarms)
        return float(area / self.false_alarms[-1])

    def average_precision(self) -> float:
        precision = self.caught[1:] / (self.caught + self.false_alarms)[1:]
        return float(np.diff(self.caught) @ precision / self.caught[-1])

    def recall_at(self, rate: float | NDArray[np.float64]) -> NDArray[np.float64]:
        """The best recall of a real threshold that keeps to the rate: a tie is never split."""
        last = np.searchsorted(self.false_alarms / self.false_alarms[-1], rate, "right") - 1
        recall: NDArray[np.float64] = self.caught[last] / self.caught[-1]
        return recall

    def at_best_f1(self) -> tuple[float, float]:
        """Accuracy and macro F1 at the threshold that gives the anomalous class its best F1."""
        wrong = self.false_alarms + self.caught[-1] - self.caught
        best = np.argmax(2 * self.caught / (2 * self.caught + wrong))
        right = np.array([self.caught[best], self.false_alarms[-1] - self.false_alarms[best]])
        accuracy = right.sum() / (right.sum() + wrong[best])
        return float(accuracy), float(np.mean(2 * right / (2 * right + wrong[best])))


def separation(normal: Scores, anomalous: Scores) -> Metrics:
    curve = Curve.of(normal, anomalous)
    accuracy, macro_f1 = curve.at_best_f1()
    return {
        "auc": curve.auc(),
        "acc_at_test_threshold": accuracy,
        "macro_f1_at_test_threshold": macro_f1,
        "average_precision": curve.average_precision(),
        **{f"recall_at_{rate}": float(curve.recall_at(rate)) for rate in RATES},
    }


def mean_of(rows: list[Metrics]) -> Metrics:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def interval(count: int, flows: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval for a share. It takes the flows as independent."""
    low, high = binomtest(count, flows).proportion_ci()
    return float(low), float(high)
