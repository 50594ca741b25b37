"""A trained model, ready to judge flows."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models import engines, folder
from oddflow.models.cache import Keys, ScoreCache, fingerprints
from oddflow.models.card import ModelCard
from oddflow.models.reasons import Explainer
from oddflow.models.results import DETECTORS, UNJUDGED, Results, Thresholds
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

Scores = NDArray[np.float32]
TOKENS_AT_ONCE = 1 << 24  # bounds the memory that encoded flows take, whatever the batch
PROBE_TOLERANCE = 0.02  # half precision stays well inside this, and a broken kernel does not


def load(
    path: str | os.PathLike[str] | None = None, device: str = "auto", onnx_on_cuda: bool = False
) -> Model:
    """Opens a model folder, or the starter weights."""
    device = engines.choose_device(device)
    card, contents = folder.read(folder.STARTER if path is None else Path(path))
    built = engines.build(contents.networks, contents.neighbours, device, onnx_on_cuda)
    model = Model(card, contents, device, built)
    if device == "cuda":  # its kernels were compiled just now, for whichever GPU this is
        model.check()
    return model


class RawScorer:
    """Each detector's own score, computed once for each distinct head."""

    def __init__(self, networks: folder.Networks, built: engines.Engines) -> None:
        self._encode, self._engines = networks.preset.encode, built
        self._flows_at_once = TOKENS_AT_ONCE // networks.probes["tokens"].shape[1]
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._network_cache, self._neighbour_cache = ScoreCache(2), ScoreCache(1)

    def __call__(self, heads: Heads, network_budget: int | None = None) -> Scores:
        """[flow, detector], with NaN where a detector did not see a flow."""
        raw = np.full((len(heads), len(DETECTORS)), np.nan, np.float32)
        for start in range(0, len(heads), self._flows_at_once):
            part = heads.slice(start, start + self._flows_at_once)
            share = None if network_budget is None else network_budget * len(part) // len(heads)
            with self._lock:
                self._score(self._encode(part), share, raw[start : start + len(part)])
        return raw

    def _score(self, tokens: NDArray[Any], budget: int | None, out: Scores) -> None:
        keys = fingerprints(tokens)
        rows = np.arange(len(keys))
        if neighbours := self._engines.neighbours:
            out[:, 2:] = self._neighbour_cache.fetch(
                keys, lambda new: neighbours(tokens[new])[:, None]
            )
            if budget is not None:
                rows = self._within_budget(keys, out[:, 2], budget)
        out[rows, :2] = self._network_cache.fetch(
            keys[rows], lambda new: np.stack(self._engines.networks(tokens[rows[new]]), axis=1)
        )

    def _within_budget(self, keys: Keys, suspicion: Scores, budget: int) -> NDArray[np.intp]:
        """The flows that cost nothing, and those of the most suspicious distinct heads."""
        free = self._network_cache.holds(keys)
        new, first = np.unique(keys[~free], return_index=True)
        chosen = new[np.argsort(-suspicion[~free][first], kind="stable")[:budget]]
        return np.flatnonzero(free | np.isin(keys, chosen))


class Model:
    def __init__(
        self, card: ModelCard, contents: folder.Contents, device: str, built: engines.Engines
    ) -> None:
        self.card, self.contents, self.device, self.engines = card, contents, device, built
        self.raw_scores = RawScorer(contents.networks, built)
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
        """With a budget, the networks see only that many new heads, the most suspicious first."""
        score, scores = self.contents.calibration(self.raw_scores(heads, network_budget))
        if self.explainer is None:
            return Results(heads.flows, score, scores, np.full(len(heads), UNJUDGED, np.int8), {})
        columns = {"score": score, **dict(zip(DETECTORS, scores.T, strict=True))}
        above = [columns[name] > cutoff for name, cutoff in thresholds.cutoffs().items()]
        anomalous = np.any(above, axis=0)
        rows = np.flatnonzero(anomalous)
        reasons = dict(zip(rows.tolist(), self.explainer.reasons(heads.take(rows)), strict=True))
        return Results(heads.flows, score, scores, anomalous.astype(np.int8), reasons)
