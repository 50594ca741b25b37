"""The options of learning. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass
from typing import Annotated

import typer

from oddflow import durations
from oddflow.settings import SettingsError

DEFAULT_TIME = "24h"
# Fewer flows than this say too little of a network, unless the operator asks for just so many.
MIN_FLOWS = 500
MIN_LEARN_FLOWS = 200


@dataclass(frozen=True)
class LearningOptions:
    learn_time: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="With no model, learn from this much of the tap's traffic, such as 90m or 7d.  "
            f"[default: {DEFAULT_TIME}, unless --learn-flows is given]",
        ),
    ] = None
    learn_flows: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=MIN_LEARN_FLOWS,
            help="Learn from this many flows. With --learn-time, the first to be reached counts.",
        ),
    ] = None
    learn_effort: Annotated[
        float, typer.Option(metavar="X", gt=0, max=100, help="Scales the number of training steps.")
    ] = 1.0
    retrain_every: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Replace the model unasked when it is this old, with one trained on recent "
            "traffic. An intruder could teach it slowly.  [default: never]",
        ),
    ] = None

    def __post_init__(self) -> None:
        _seconds("--learn-time", self.learn_time)
        _seconds("--retrain-every", self.retrain_every)

    @property
    def span_seconds(self) -> float:
        """How much traffic the baseline and drift look back over."""
        return _seconds("--learn-time", self.learn_time) or durations.seconds(DEFAULT_TIME)

    @property
    def target_seconds(self) -> float | None:
        return None if self.learn_flows and self.learn_time is None else self.span_seconds

    @property
    def min_flows(self) -> int:
        return min(self.learn_flows or MIN_FLOWS, MIN_FLOWS)

    @property
    def retrain_seconds(self) -> float | None:
        return _seconds("--retrain-every", self.retrain_every)


def _seconds(option: str, text: str | None) -> float | None:
    try:
        return None if text is None else durations.seconds(text)
    except SettingsError as error:
        raise SettingsError(f"{option}: {error}") from None
