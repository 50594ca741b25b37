"""From flow heads to the detectors' raw scores: encoding, the cache and the networks' budget."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.cache import Keys, ScoreCache, fingerprints
from oddflow.models.calibration import Scores
from oddflow.models.engines import Engines
from oddflow.models.presets import Preset
from oddflow.models.results import DETECTORS
from oddflow.traffic.heads import Heads

# A large batch goes through in parts, which bounds its memory. One part is encoded while another
# is with the neighbours and a third with the networks, so a GPU does not wait for the host.
PART_GRIDS, PART_BYTE_ROWS = 8192, 2048
STAGES = 3


class RawScorer:
    """Each detector's own score, computed once for each distinct head."""

    def __init__(self, preset: Preset, engines: Engines) -> None:
        self.encode, self._engines = engines.encode, engines
        self._part = PART_GRIDS if preset.has_fields else PART_BYTE_ROWS
        self.forget()

    def forget(self) -> None:
        self._network_cache, self._neighbour_cache = ScoreCache(2), ScoreCache(1)

    def __call__(self, heads: Heads, network_budget: int | None = None) -> Scores:
        """[flow, detector], with NaN where a detector did not see a flow."""
        raw = np.full((len(heads), len(DETECTORS)), np.nan, np.float32)

        def score_part(start: int) -> None:
            part = heads.slice(start, start + self._part)
            share = None if network_budget is None else network_budget * len(part) // len(heads)
            self._score(self.encode(part), share, raw[start : start + len(part)])

        if len(heads) > self._part:
            with ThreadPoolExecutor(STAGES) as stages:
                list(stages.map(score_part, range(0, len(heads), self._part)))
        elif len(heads):
            score_part(0)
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
        """The flows that cost nothing, and those of the most suspicious distinct heads.

        Without neighbours every suspicion is NaN, and the salted keys make the choice random.
        """
        free = self._network_cache.holds(keys)
        new, first = np.unique(keys[~free], return_index=True)
        chosen = new[np.argsort(-suspicion[~free][first], kind="stable")[:budget]]
        return np.flatnonzero(free | np.isin(keys, chosen))
