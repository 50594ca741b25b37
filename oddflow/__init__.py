"""Anomaly detection for network traffic, learned from normal traffic alone."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oddflow.detector import Detector

# ONNX Runtime otherwise reports on its use over the network. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def load(model: str | os.PathLike[str] | None = None, device: str = "auto") -> Detector:
    """Opens a model folder, or the starter weights. `device` is "auto", "cpu" or "cuda"."""
    from oddflow.detector import Detector  # late, so that `oddflow --help` stays instant
    from oddflow.models.model import load as load_model

    return Detector(load_model(model, device))
