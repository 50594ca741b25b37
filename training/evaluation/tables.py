"""An evaluation as tables, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddflow.training.evaluation.compare import Evaluation
from oddflow.training.evaluation.metrics import RATES, Metrics

LABELS = {
    "verdict": "Verdict",
    "disenmamba": "DisenMamba",
    "freeup": "FreeUp",
    "neighbours": "Neighbours",
    "isolation_forest": "Baseline: isolation forest",
    "shape_neighbours": "Baseline: shape neighbours",
}
HEADINGS = {
    "auc": "AUC",
    "acc_at_test_threshold": "ACC*",
    "macro_f1_at_test_threshold": "F1*",
    "average_precision": "AP",
    "recall_at_0.01": "R@1%",
    "recall_at_0.001": "R@0.1%",
    "recall_set_to_0.01": "Set 1%",
    "recall_set_to_0.001": "Set 0.1%",
}
TEST_THRESHOLD_NOTE = (
    "* ACC and macro F1 take their threshold from the test labels, as the papers do."
)
LEGEND = (
    "All figures are percentages. AP: average precision.",
    "R@1%: recall at the best threshold that flags at most 1% of these normal flows.",
    "Set 1%: recall at the model's own threshold for 1% false alarms.",
    TEST_THRESHOLD_NOTE,
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        rows = [self.header, *self.rows]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
        return "\n".join([self.title, *lines])


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def mean_and_spread(shares: Sequence[float]) -> str:
    """The spread is the sample standard deviation."""
    if len(shares) < 2:
        return percent(shares[0] if shares else None)
    return f"{percent(float(np.mean(shares)))} ± {percent(float(np.std(shares, ddof=1)))}"


def false_alarm_cell(count: float, flows: int, interval: Sequence[float]) -> str:
    return f"{count:,g} = {count / flows:.2%} ({interval[0]:.2%} to {interval[1]:.2%})"


def class_tables(evaluation: Evaluation) -> list[Table]:
    return [
        _metrics_table(f"{name} ({result['flows']:,} flows)", result["detectors"])
        for name, result in evaluation["classes"].items()
    ]


def summary_tables(evaluation: Evaluation) -> list[Table]:
    classes, flows = len(evaluation["classes"]), evaluation["normal_flows"]
    title = f"Mean over {classes} {'class' if classes == 1 else 'classes'}"
    tables = [_metrics_table(title, evaluation["mean"])]
    if evaluation["false_alarms"]:
        header = ["Detector", *(f"Set to {100 * rate:g}%" for rate in RATES)]
        rows = [
            [
                LABELS[name],
                *(false_alarm_cell(r["count"], flows, r["interval"]) for r in at.values()),
            ]
            for name, at in evaluation["false_alarms"].items()
        ]
        title = f"False alarms on {flows:,} normal flows, with 95% intervals"
        tables.append(Table(title, header, rows))
    return tables


def _metrics_table(title: str, detectors: dict[str, Metrics]) -> Table:
    rows = [
        [LABELS[name], *(percent(metrics.get(key)) for key in HEADINGS)]
        for name, metrics in detectors.items()
    ]
    return Table(title, ["Detector", *HEADINGS.values()], rows)
