"""The model that a scoring worker should use now."""

from __future__ import annotations

from pathlib import Path

from oddflow.models.card import STARTER_NOTE
from oddflow.models.model import load
from oddflow.service.bus import Bus
from oddflow.service.loops import log
from oddflow.service.metrics import Metrics


class ModelSupply:
    def __init__(
        self, bus: Bus, metrics: Metrics, folder: Path | None, device: str, onnx_on_cuda: bool
    ) -> None:
        self.model = model = load(folder, device, onnx_on_cuda)
        model.warm_up()
        log.info("model %s is ready on %s", model.card.id, model.device)
        if not model.card.calibrated:
            log.warning(STARTER_NOTE)
