"""Fits neighbours and tails around trained networks, from normal flows alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from oddflow.errors import ModelError
from oddflow.models import engines
from oddflow.models.calibration import Calibration, Scores, Tail
from oddflow.models.folder import Networks
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.presets import Preset
from oddflow.models.raw_scores import RawScorer
from oddflow.models.results import DETECTORS
from oddflow.traffic.heads import Heads
from oddflow.training.holdout import Split
from oddflow.training.sample import Sample

# The least rise in a raw score that may make a flow ten times rarer. For the field grid, that is
# about one surprising field. The papers' scores have no unit, so theirs is a share of the median.
FIELD_RESOLUTION = {"disenmamba": 0.5, "freeup": 0.05}
RELATIVE_RESOLUTION = 0.05


def calibrate(
    networks: Networks, sample: Sample, device: str, with_neighbours: bool = True
) -> tuple[Calibration, Neighbours | None]:
    preset, version = networks.preset, networks.preset.grid_version
    neighbours = Neighbours.fit(sample.learned, version) if with_neighbours else None
    scorer = RawScorer(preset, engines.build(networks, neighbours, device))
    calibration = _fit(scorer, preset, sample.split)
    if sample.window_split:
        calibration = replace(calibration, windows=_fit(scorer, preset, sample.window_split))
    if neighbours is None:
        return calibration, None
    # The held-out flows are normal too. Adding them now can only bring a flow's neighbours nearer.
    return calibration, Neighbours.fit(Heads.concat([sample.flows, sample.windows]), version)


def _fit(scorer: RawScorer, preset: Preset, split: Split) -> Calibration:
    normal = scorer(split.held_out)
    if not np.isfinite(normal[:, :2]).all():
        raise ModelError("the networks give scores that are not finite: try another --seed")
    tails = {
        name: Tail.fit(column, _resolution(preset, name, column))
        for name, column in zip(FIELD_RESOLUTION, normal.T, strict=False)
    }
    if not np.isnan(normal[0, DETECTORS.index("neighbours")]):
        tails["neighbours"] = split.novelty_in(preset.grid_version)
    return Calibration.fit(normal, tails, dict.fromkeys(tails, 1 / len(tails)))


def _resolution(preset: Preset, detector: str, held_out: Scores) -> float:
    if preset.has_fields:
        return FIELD_RESOLUTION[detector]
    return max(RELATIVE_RESOLUTION * float(np.median(held_out)), 1e-12)
