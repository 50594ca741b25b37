"""Scoring captures from Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from oddflow.captures import CaptureReader
from oddflow.errors import OddflowError
from oddflow.models.model import Model
from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE, Thresholds
from oddflow.output import Record, result_records
from oddflow.traffic.options import TrafficOptions


class Detector:
    """What `oddflow.load` returns. Several threads may share one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.card = model.card

    def score(
        self, *captures: str | os.PathLike[str], false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    ) -> list[Record]:
        """A dictionary for each flow and later window, as `oddflow score --json` prints it."""
        return list(self.stream(*captures, false_alarm_rate=false_alarm_rate))

    def stream(
        self, *captures: str | os.PathLike[str], false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    ) -> Iterator[Record]:
        """As `score`, in constant memory. A capture that is cut off gives a warning."""
        if not 0 < false_alarm_rate < 1:
            raise OddflowError(f"false_alarm_rate must be between 0 and 1, not {false_alarm_rate}")
        options = TrafficOptions(snap_bytes=self.card.snap_bytes)
        reader = CaptureReader([Path(capture) for capture in captures], options)
        for heads in reader:
            yield from result_records(self._model.judge(heads, Thresholds(false_alarm_rate)))
        for note in reader.summary().notes:
            warnings.warn(note, stacklevel=2)
