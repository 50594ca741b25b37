"""When enough of the tap has been seen, and how to say so."""

from __future__ import annotations

from oddflow.service.monitor.learning.memory import Extent
from oddflow.service.monitor.learning.options import LearningOptions


def progress_of(extent: Extent, options: LearningOptions) -> float:
    """1 when the time or the number of flows is reached, with enough flows to train on."""
    return min(_reached(extent, options), extent.flows_held / options.fewest_flows, 1.0)


def in_words(extent: Extent, options: LearningOptions) -> str:
    if _reached(extent, options) >= 1 and extent.flows_held < options.fewest_flows:
        return (
            f"Learning goes on past its end, since {extent.flows_held:,} flows are too few: "
            f"a model needs {options.fewest_flows:,}."
        )
    flows, time = f"{extent.flows_seen:,}", clock_time(extent.seconds)
    if options.learn_flows:
        flows += f" of {options.learn_flows:,}"
    if options.target_seconds:
        time += f" of {clock_time(options.target_seconds)}"
    return (
        f"Learning this network: {flows} flows in {time}. "
        "Then a model is trained and put to use, and alerts begin."
    )


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _reached(extent: Extent, options: LearningOptions) -> float:
    by_time = extent.seconds / options.target_seconds if options.target_seconds else 0
    by_flows = extent.flows_seen / options.learn_flows if options.learn_flows else 0
    return max(by_time, by_flows, extent.full)
