"""A trained model, ready to judge flows."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from oddflow.errors import ModelError
from oddflow.models import engines, folder
from oddflow.models.calibration import Scores
from oddflow.models.card import ModelCard
from oddflow.models.devices import choose_device
from oddflow.models.raw_scores import RawScorer
from oddflow.models.reasons import Explainer
from oddflow.models.results import DETECTORS, UNJUDGED, Results, Thresholds
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

PROBE_TOLERANCE = 0.05  # half precision stays well inside this, and a broken kernel does not


def load(
    path: str | os.PathLike[str] | None = None, device: str = "auto", onnx_on_cuda: bool = False
) -> Model:
    """Opens a model folder, or the starter weights."""
    device = choose_device(device)
    card, contents = folder.read(folder.STARTER if path is None else Path(path))
    built = engines.build(contents.networks, contents.neighbours, device, onnx_on_cuda)
    model = Model(card, contents, device, built)
    if device != "cpu":  # its kernels were compiled just now, for whichever GPU this is
        model.check()
    return model


class Model:
    def __init__(
        self, card: ModelCard, contents: folder.Contents, device: str, built: engines.Engines
    ) -> None:
        self.card, self.contents, self.device, self.engines = card, contents, device, built
        self.raw_scores = RawScorer(contents.networks.preset, built)
        self.explainer = Explainer(contents.neighbours) if contents.neighbours else None

    def check(self) -> None:
        """Compares the networks' engines with the scores that their reference gave."""
        probes = self.contents.networks.probes
        scores = np.stack(self.engines.networks(probes["tokens"]), axis=1)
        if not np.allclose(scores, probes["scores"], rtol=PROBE_TOLERANCE, atol=0):
            raise ModelError(f"on this {self.device}, the networks disagree with their reference")

    def warm_up(self) -> None:
        """Checks the networks, and runs every other kernel once."""
        self.check()
        flow = np.zeros(1, FLOW)
        flow["packets"] = 1
        blank = Heads(flow, np.zeros((1, HEAD_PACKETS), PACKET), np.zeros(0, np.uint8))
        self.judge(blank, Thresholds(raw={"score": -1}))

    def judge(
        self, heads: Heads, thresholds: Thresholds, network_budget: int | None = None
    ) -> Results:
        """With a budget, the networks see only that many new heads, the most suspicious first.

        What nothing could judge has a score of NaN, and is UNJUDGED.
        """
        score, scores = self._calibrated(heads, self.raw_scores(heads, network_budget))
        if self.explainer is None:
            return Results(heads.flows, score, scores, np.full(len(heads), UNJUDGED, np.int8), {})
        columns = {"score": score, **dict(zip(DETECTORS, scores.T, strict=True))}
        above = [columns[name] > cutoff for name, cutoff in thresholds.cutoffs().items()]
        anomalous = np.any(above, axis=0).astype(np.int8)
        rows = np.flatnonzero(anomalous)
        anomalous[np.isnan(score)] = UNJUDGED
        reasons = dict(zip(rows.tolist(), self.explainer.reasons(heads.take(rows)), strict=True))
        return Results(heads.flows, score, scores, anomalous, reasons)

    def _calibrated(self, heads: Heads, raw: Scores) -> tuple[Scores, Scores]:
        calibration = self.contents.calibration
        score, scores = calibration(raw)
        later = heads.flows["window"] > 0
        if calibration.windows is None:  # with no normal windows, nothing says how rare one is
            score[later] = scores[later] = np.nan
        elif later.any():
            score[later], scores[later] = calibration.windows(raw[later])
        return score, scores
