"""Fits neighbours, tails and blend weights around trained networks, from normal flows alone."""

from __future__ import annotations

from itertools import product

import numpy as np
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models import engines
from oddflow.models.cache import fingerprints
from oddflow.models.calibration import Calibration, Scores, Tail, detector_scores
from oddflow.models.encoding.fields import ABSENT
from oddflow.models.folder import Networks
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.presets import Preset
from oddflow.models.results import DETECTORS
from oddflow.training.objectives import Tokens, choose_fields
from oddflow.training.sample import Sample

# The least rise in a raw score that may make a flow ten times rarer. For the field grid, that is
# about one surprising field. The papers' scores have no unit, so theirs is a share of the median.
FIELD_RESOLUTION = {"disenmamba": 0.5, "freeup": 0.05, "neighbours": 0.5}
RELATIVE_RESOLUTION = 0.05

CORRUPTED_FLOWS = 1000
WEIGHT_STEPS = 10
LOW_RATES = np.geomspace(0.005, 0.1, 8)  # the false-alarm rates at which weights are compared
NEAR_BEST = 0.02


def calibrate(
    networks: Networks, sample: Sample, device: str, seed: int, with_neighbours: bool = True
) -> tuple[Calibration, Neighbours | None]:
    preset = networks.preset
    learned, held_out = sample.split()
    neighbours = Neighbours.fit(learned, seed) if with_neighbours else None
    built = engines.build(networks, neighbours, device)
    tokens = preset.encode(held_out)
    normal = _raw_scores(built, tokens)
    tails = {
        name: Tail.fit(column, _resolution(preset, name, column))
        for name, column in zip(DETECTORS, normal.T, strict=True)
        if not np.isnan(column).all()
    }
    corrupted = _raw_scores(built, corrupt(tokens, preset, np.random.default_rng(seed)))
    weights = earn_weights(detector_scores(normal, tails), detector_scores(corrupted, tails))
    # The held-out flows are normal too. Adding them now can only bring a flow's neighbours nearer.
    neighbours = Neighbours.fit(sample.heads, seed) if with_neighbours else None
    return Calibration.fit(normal, tails, weights), neighbours


def _raw_scores(built: engines.Engines, tokens: Tokens) -> Scores:
    _, first, repeats = np.unique(fingerprints(tokens), return_index=True, return_inverse=True)
    distinct = tokens[first]
    near = built.neighbours(distinct) if built.neighbours else np.full(len(first), np.nan)
    raw: Scores = np.stack([*built.networks(distinct), near], axis=1, dtype=np.float32)[repeats]
    if not np.isfinite(raw[:, :2]).all():
        raise ModelError("the networks give scores that are not finite: try another --seed")
    return raw


def _resolution(preset: Preset, detector: str, held_out: Scores) -> float:
    if preset.has_fields:
        return FIELD_RESOLUTION[detector]
    return max(RELATIVE_RESOLUTION * float(np.median(held_out)), 1e-12)


def corrupt(tokens: Tokens, preset: Preset, rng: np.random.Generator) -> Tokens:
    """Stand-ins for attacks: normal flows with some values from other flows, or made up."""
    flows, donors = rng.choice(tokens, (2, CORRUPTED_FLOWS))
    made_up = rng.random((CORRUPTED_FLOWS, 1)) < 0.5
    donors = np.where(made_up, rng.integers(0, 256, flows.shape, flows.dtype), donors)
    share = np.where(made_up, 0.1, 0.5)
    if not preset.has_fields:
        return np.where((rng.random(flows.shape) < share) & (flows != 0), donors, flows)
    chosen = choose_fields(CORRUPTED_FLOWS, share[:, :, None], rng)
    return np.where(chosen & (flows != ABSENT) & (donors != ABSENT), donors, flows)


def earn_weights(normal: Scores, corrupted: Scores) -> dict[str, float]:
    """The mean of the blends that catch about as many corrupted flows as the best one does."""
    present = np.flatnonzero(~np.isnan(normal[0]))
    steps = product(range(WEIGHT_STEPS + 1), repeat=len(present))
    blends = np.array([step for step in steps if sum(step) == WEIGHT_STEPS]) / WEIGHT_STEPS
    cutoffs = np.quantile(normal[:, present] @ blends.T, 1 - LOW_RATES, axis=0)
    caught: NDArray[np.float64] = (corrupted[:, present] @ blends.T > cutoffs[:, None]).mean((0, 1))
    weights = blends[caught >= caught.max() - NEAR_BEST].mean(0)
    return {DETECTORS[index]: float(weight) for index, weight in zip(present, weights, strict=True)}
