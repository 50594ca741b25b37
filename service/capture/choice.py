"""From a tap's options to its source."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_state_path

from oddflow.service.capture.folder import Folder
from oddflow.service.capture.interface import Interface
from oddflow.service.capture.live import KEPT_BYTES
from oddflow.service.capture.options import TapOptions
from oddflow.service.capture.pipe import Pipe
from oddflow.service.capture.position import PositionFile
from oddflow.service.capture.source import Source
from oddflow.service.metrics import Metrics
from oddflow.service.state import open_state
from oddflow.traffic.options import TrafficOptions


def source_for(
    options: TapOptions,
    pipes: Sequence[Path],
    state: Path | None,
    metrics: Metrics,
    traffic: TrafficOptions,
) -> Source:
    if options.interface:
        return Interface(options.interface, options.filter, KEPT_BYTES)
    if options.follow:
        # Not the first free state folder, as for a gateway: that may be another after a restart.
        state = open_state(state or user_state_path("oddflow"))
        store = PositionFile(state, options.follow, metrics)
        return Folder(options.follow, store, traffic.max_record_bytes)
    return Pipe(pipes)
