"""Fits neighbours, tails and blend weights around trained networks, from normal flows alone."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

import numpy as np

from oddflow.errors import ModelError
from oddflow.models import engines
from oddflow.models.calibration import Calibration, Scores, Tail
from oddflow.models.encoding.fields import ABSENT, FIRST_OF_ITS_KIND, REACH
from oddflow.models.folder import Networks
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.presets import Preset
from oddflow.models.raw_scores import RawScorer
from oddflow.models.results import DETECTORS
from oddflow.traffic.heads import Heads
from oddflow.training.holdout import Split
from oddflow.training.objectives import Tokens
from oddflow.training.sample import Sample

# The least rise in a raw score that may make a flow ten times rarer. For the field grid, that is
# about one surprising field. The papers' scores have no unit, so theirs is a share of the median.
FIELD_RESOLUTION = {"disenmamba": 0.5, "freeup": 0.05}
RELATIVE_RESOLUTION = 0.05

CORRUPTED_FLOWS = 500
CORRUPTED_SHARE = 0.35
LOW_RATES = np.geomspace(0.005, 0.1, 8)  # the false-alarm rates at which weights are compared


def calibrate(
    networks: Networks, sample: Sample, device: str, seed: int, with_neighbours: bool = True
) -> tuple[Calibration, Neighbours | None]:
    preset, version = networks.preset, networks.preset.grid_version
    neighbours = Neighbours.fit(sample.learned, version) if with_neighbours else None
    scorer = RawScorer(preset, engines.build(networks, neighbours, device))
    calibration = _fit(scorer, preset, sample.split, seed)
    if sample.window_split:
        calibration = replace(calibration, windows=_fit(scorer, preset, sample.window_split, seed))
    if neighbours is None:
        return calibration, None
    # The held-out flows are normal too. Adding them now can only bring a flow's neighbours nearer.
    return calibration, Neighbours.fit(Heads.concat([sample.flows, sample.windows]), version)


def _fit(scorer: RawScorer, preset: Preset, split: Split, seed: int) -> Calibration:
    tokens = scorer.encode(split.held_out)
    normal = scorer.of_tokens(tokens)
    corrupted = scorer.of_tokens(corrupt(tokens, preset, np.random.default_rng(seed)))
    if not np.isfinite(np.concatenate([normal, corrupted])[:, :2]).all():
        raise ModelError("the networks give scores that are not finite: try another --seed")
    tails = {
        name: Tail.fit(column, _resolution(preset, name, column))
        for name, column in zip(FIELD_RESOLUTION, normal.T, strict=False)
    }
    if not np.isnan(normal[0, DETECTORS.index("neighbours")]):
        tails["neighbours"] = split.novelty_in(preset.grid_version)
    return Calibration.fit(normal, tails, earn_weights(normal, corrupted))


def _resolution(preset: Preset, detector: str, held_out: Scores) -> float:
    if preset.has_fields:
        return FIELD_RESOLUTION[detector]
    return max(RELATIVE_RESOLUTION * float(np.median(held_out)), 1e-12)


def corrupt(tokens: Tokens, preset: Preset, rng: np.random.Generator) -> Tokens:
    """Stand-ins for attacks: normal flows with some of their values made up."""
    flows = rng.choice(tokens, CORRUPTED_FLOWS)
    made_up = rng.integers(0, 256, flows.shape, flows.dtype)
    if not preset.has_fields:
        return np.where((rng.random(flows.shape) < CORRUPTED_SHARE) & (flows != 0), made_up, flows)
    # Another client or server changes a field alike in all its packets, and sizes by a little.
    made_up = made_up[:, FIRST_OF_ITS_KIND]
    made_up = np.where(REACH > 1, (flows + (made_up % 5 - 2) * REACH).clip(0, 255), made_up)
    chosen = (rng.random(flows.shape) < CORRUPTED_SHARE)[:, FIRST_OF_ITS_KIND]
    return np.ascontiguousarray(np.where(chosen & (flows != ABSENT), made_up, flows))


def earn_weights(normal: Scores, corrupted: Scores) -> dict[str, float]:
    """Each detector counts by the square of the share of corrupted flows that it catches.

    Fitting the blend itself to the stand-ins would learn their quirks.
    """
    cutoffs = np.quantile(normal, 1 - LOW_RATES, axis=0)
    caught = (corrupted > cutoffs[:, None]).mean((0, 1))
    present = ~np.isnan(normal[0])
    merit = (caught**2 + 1e-6) * present
    weights = zip(DETECTORS, (merit / merit.sum()).tolist(), strict=True)
    return dict(compress(weights, present))
