"""Anomaly detection for network traffic, learned from normal traffic alone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddflow.detector import Detector

# ONNX Runtime otherwise reports on its use over the network. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def load(model: str | os.PathLike[str] | None = None, device: str = "auto") -> Detector:
    """Opens a model folder, or the starter weights. `device` is auto, cpu, cuda or cuda:N."""
    from oddflow.detector import Detector  # late, so that `oddflow --help` stays instant
    from oddflow.models.model import load as load_model

    return Detector(load_model(model, device))


def hunt(
    *inputs: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    home_net: str | Sequence[str] | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """The incidents in captures or logs, highest rank first, as `oddflow hunt --json` prints them.

    With no model, the input is its own baseline. What could not be read gives a warning.
    """
    import warnings
    from pathlib import Path

    from oddflow.hunting import HuntOptions, hunt_files

    options = HuntOptions([home_net] if isinstance(home_net, str) else home_net)
    folder = None if model is None else Path(model)
    found, summary = hunt_files([Path(each) for each in inputs], folder, options, device)
    for note in summary.notes:
        warnings.warn(note, stacklevel=2)
    return [incident.model_dump(mode="json") for incident in found.incidents]
