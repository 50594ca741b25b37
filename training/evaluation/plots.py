"""The report's pictures, as PNG. No file name is drawn, so none can be taken for a formula."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from oddflow.training.evaluation.baselines import BASELINES
from oddflow.training.evaluation.compare import VERDICT, Columns
from oddflow.training.evaluation.metrics import RATES, Curve, Scores
from oddflow.training.evaluation.tables import LABELS

# Okabe and Ito's palette, which people with colour blindness can tell apart.
COLOURS = dict(
    zip(LABELS, ("#000000", "#0072b2", "#e69f00", "#009e73", "#999999", "#cc79a7"), strict=True)
)
NORMAL_COLOUR, ANOMALOUS_COLOUR = "#56b4e9", "#d55e00"
SIZE_INCHES = (11, 4.4)
POINTS = 400
BINS = 40
HIGHEST_SCORE = 8  # higher scores share the last bin


def overview(
    normal: Columns, classes: Sequence[Columns], with_thresholds: Collection[str]
) -> bytes:
    figure = Figure(SIZE_INCHES, layout="constrained")
    left, right = figure.subplots(1, 2)
    _roc(left, normal, classes, "ROC, mean over classes")
    if with_thresholds:
        _false_alarms(right, {name: normal[name] for name in with_thresholds})
    else:
        right.remove()
    return _png(figure, left)


def one_class(normal: Columns, anomalous: Columns) -> bytes:
    figure = Figure(SIZE_INCHES, layout="constrained")
    own = [name for name in normal if name not in BASELINES]
    cells = figure.add_gridspec(len(own), 2)
    left = figure.add_subplot(cells[:, 0])
    _roc(left, normal, [anomalous], "ROC")
    for row, name in enumerate(own):
        axes = figure.add_subplot(cells[row, 1])
        _histograms(axes, normal[name], anomalous[name])
        axes.set_ylabel(LABELS[name], fontsize=9)
        axes.tick_params(labelbottom=name == own[-1])
        if not row:
            axes.set_title("Scores", loc="left")
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=2, frameon=False)
    axes.set_xlabel("Score (dotted: thresholds for 1% and 0.1%)")
    return _png(figure, left)


def _rates(normal: Columns) -> Scores:
    """From below one normal flow, or below the lowest rate reported, to all."""
    return np.geomspace(min(1 / len(normal[VERDICT]), *RATES) / 2, 1, POINTS)


def _roc(axes: Axes, normal: Columns, classes: Sequence[Columns], title: str) -> None:
    rates = _rates(normal).astype(np.float64)
    for name, scores in normal.items():
        recalls = [Curve.of(scores, columns[name]).recall_at(rates) for columns in classes]
        _line(axes, name, rates, np.mean(recalls, axis=0))
    axes.plot(rates, rates, ":", color="grey", linewidth=1, label="Chance")
    axes.set(xscale="log", xlim=(rates[0], 1), ylim=(-0.02, 1.02))
    axes.set(xlabel="False alarms", ylabel="Recall")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish_rate_plot(axes, title)


def _false_alarms(axes: Axes, normal: Columns) -> None:
    rates = _rates(normal)
    for name, scores in normal.items():
        passed = np.searchsorted(np.sort(scores), -np.log10(rates), "right")
        _line(axes, name, rates, 1 - passed / len(scores))
    axes.plot(rates, rates, ":", color="grey", linewidth=1)
    axes.set(xscale="log", yscale="log", xlim=(rates[0], 1), ylim=(rates[0], 1))
    axes.set(xlabel="False-alarm rate set", ylabel="Normal flows flagged")
    axes.yaxis.set_major_formatter(FuncFormatter(_percent))
    _finish_rate_plot(axes, "False alarms: at or below the dotted line is as promised")


def _line(axes: Axes, name: str, x: Scores, y: Scores) -> None:
    style, width = "--" if name in BASELINES else "-", 2.4 if name == VERDICT else 1.4
    axes.plot(x, y, style, color=COLOURS[name], linewidth=width, label=LABELS[name])


def _finish_rate_plot(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left")
    axes.xaxis.set_major_formatter(FuncFormatter(_percent))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _percent(share: float, _position: int) -> str:
    return f"{100 * share:g}%"


def _histograms(axes: Axes, normal: Scores, anomalous: Scores) -> None:
    edges = np.linspace(0, HIGHEST_SCORE, BINS + 1)
    for label, colour, scores in (
        ("Normal", NORMAL_COLOUR, normal),
        ("Anomalous", ANOMALOUS_COLOUR, anomalous),
    ):
        shares = np.histogram(scores.clip(0, HIGHEST_SCORE), edges)[0] / len(scores)
        axes.stairs(shares, edges, fill=True, alpha=0.65, color=colour, label=label)
    for rate in RATES:
        axes.axvline(-np.log10(rate), linestyle=":", color="black", linewidth=1)
    axes.set_xticks(
        range(HIGHEST_SCORE + 1), [*map(str, range(HIGHEST_SCORE)), f"{HIGHEST_SCORE}+"]
    )
    # On a linear scale, the few normal flows that pass a threshold would not show.
    axes.set(xlim=(0, HIGHEST_SCORE), yscale="log", ylim=(min(1 / len(normal), *RATES) / 2, 1))
    axes.yaxis.set_major_formatter(FuncFormatter(_percent))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def _png(figure: Figure, keyed: Axes) -> bytes:
    handles, labels = keyed.get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
