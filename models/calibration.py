"""Turns raw scores into -log10 of the share of normal flows that score as high."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import DETECTORS

Scores = NDArray[np.float32]

KNOTS = 200
TAIL_SHARE = 0.02  # of the held-out flows, from which the exponential tail is fitted
MIN_IN_TAIL = 10
BLEND_RESOLUTION = 0.25
# The networks never learn the held-out flows, and are slow to learn rare ones. The neighbours know
# both. So the blend counts in full only up to a multiple of the neighbours' score and a margin.
MAX_RATIO, RATIO_MARGIN, SHARE_BEYOND = 2.0, 0.5, 0.01


@dataclass(frozen=True)
class Tail:
    """A rising line through (raw, score) points, and straight beyond the last."""

    raw: list[float]
    score: list[float]
    decade: float  # the rise in raw score that makes a flow ten times rarer, beyond the last

    @staticmethod
    def fit(held_out: Scores, resolution: float) -> Tail:
        """No rise in raw score smaller than `resolution` may make a flow ten times rarer.

        That keeps rounding, which differs between devices, from carrying a crowd of like flows
        over a threshold. It only ever lowers a score.
        """
        ordered = np.sort(held_out).astype(np.float64)
        count = len(ordered)
        in_tail = min(max(MIN_IN_TAIL, round(TAIL_SHARE * count)), count - 1)
        ranks = np.geomspace(count, in_tail + 1, KNOTS).round().astype(int)
        raw = np.unique(ordered[count - ranks])
        as_high = count - np.searchsorted(ordered, raw)
        excess = ordered[ordered > raw[-1]] - raw[-1]
        raw = np.append(raw, raw[-1])
        score = np.log10((count + 1) / (np.append(as_high, len(excess)) + 1))
        raw = np.maximum.accumulate(raw - score * resolution) + score * resolution
        decade = max(excess.mean() * np.log(10) if len(excess) else 0.0, resolution)
        return Tail(raw.tolist(), score.tolist(), float(decade))

    def __call__(self, raw: Scores) -> Scores:
        beyond = np.maximum(raw - self.raw[-1], 0) / self.decade
        score: NDArray[np.float64] = np.interp(raw, self.raw, self.score) + beyond
        return score.astype(np.float32)

    def raw_at(self, score: NDArray[np.float64]) -> Scores:
        """The inverse."""
        beyond = np.maximum(score - self.score[-1], 0) * self.decade
        raw: NDArray[np.float64] = np.interp(score, self.score, self.raw) + beyond
        return raw.astype(np.float32)


@dataclass(frozen=True)
class Calibration:
    """Of heads. It holds that of later windows."""

    tails: dict[str, Tail]  # by detector
    weights: dict[str, float]  # by detector; they sum to 1
    blend: Tail
    windows: Calibration | None = None  # None if training saw too few to judge them
    max_ratio: float | None = None  # None without neighbours, and in a folder of format 1

    def save(self) -> dict[str, Any]:
        """For JSON, without the parts that it lacks."""
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})

    @staticmethod
    def restore(saved: dict[str, Any]) -> Calibration:
        windows = Calibration.restore(saved["windows"]) if saved.get("windows") else None
        tails = {name: Tail(**tail) for name, tail in saved["tails"].items()}
        blend = Tail(**saved["blend"])
        return Calibration(tails, saved["weights"], blend, windows, saved.get("max_ratio"))

    @staticmethod
    def fit(held_out: Scores, tails: dict[str, Tail], weights: dict[str, float]) -> Calibration:
        """`held_out` is raw, [flow, detector]."""
        max_ratio = MAX_RATIO if "neighbours" in tails else None
        blended = _blend(detector_scores(held_out, tails), weights, max_ratio)
        return Calibration(tails, weights, Tail.fit(blended, BLEND_RESOLUTION), None, max_ratio)

    def __call__(self, raw: Scores) -> tuple[Scores, Scores]:
        """The verdict's score and each detector's. Without the networks, the neighbours decide."""
        scores = detector_scores(raw, self.tails)
        verdict = self.blend(_blend(scores, self.weights, self.max_ratio))
        unseen = np.isnan(scores[:, DETECTORS.index("disenmamba")])
        return np.where(unseen, scores[:, DETECTORS.index("neighbours")], verdict), scores


def detector_scores(raw: Scores, tails: dict[str, Tail]) -> Scores:
    scores = np.full_like(raw, np.nan)
    for name, tail in tails.items():
        scores[:, DETECTORS.index(name)] = tail(raw[:, DETECTORS.index(name)])
    return scores


def _blend(scores: Scores, weights: dict[str, float], max_ratio: float | None) -> Scores:
    blended: Scores = np.sum(
        [weight * scores[:, DETECTORS.index(name)] for name, weight in weights.items()], axis=0
    )
    if max_ratio is not None:
        limit = max_ratio * scores[:, DETECTORS.index("neighbours")] + RATIO_MARGIN
        blended -= (1 - SHARE_BEYOND) * np.maximum(blended - limit, 0)
    return blended
