"""From a tap's options to its source."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_state_path

from oddflow.service.metrics import Metrics
from oddflow.service.state import open_state
from oddflow.service.tap.folder import Folder
from oddflow.service.tap.interface import Interface
from oddflow.service.tap.live import KEPT_BYTES
from oddflow.service.tap.options import TapOptions
from oddflow.service.tap.pipe import Pipe
from oddflow.service.tap.position import PositionFile
from oddflow.service.tap.source import Source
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
