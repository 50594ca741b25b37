"""Scores heads that may not be over yet.

The detectors know whole heads, so they find half a handshake odd for what it lacks. Such a head is
also measured as a *beginning*: by its distance from normal heads in only the fields that it has
had time to show. If that explains it better, it scores no higher than it does as a beginning. A
head that looks whole, such as a DNS exchange, keeps the score that its final result will have.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.cache import ScoreCache, fingerprints
from oddflow.models.calibration import ProvisionalCalibration, Scores
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.neighbours.search import NEAREST, STEP, Grids, Neighbours
from oddflow.traffic.heads import HEAD_PACKETS, Heads

SILENT, SPOKEN = KINDS = ("silent", "spoken")  # a beginning without any payload, or with some
ORDINARY = 1.0  # no score is lowered below this, which spares most heads the search
BETTER = 1.0  # so much nearer as a beginning than as a whole head, a head looks unfinished

_BY_CLIENT, _BY_SERVER = 1, 2
_SERVER_FIELDS = np.r_[
    f.DNS_RCODE,
    f.DNS_ANSWERS,
    f.DNS_AUTHORITIES,
    f.TLS_CHOSEN,
    f.HTTP_STATUS,
    f.REPLY : f.POSITIONS,
]
_CLIENT_FIELDS = np.setdiff1d(np.arange(f.NAME_LENGTH, f.POSITIONS), _SERVER_FIELDS)


def _speakers(tokens: Grids) -> NDArray[np.intp]:
    """A bit for each side that has sent a payload."""
    rows = tokens[:, : HEAD_PACKETS * f.COLUMNS].reshape(len(tokens), HEAD_PACKETS, f.COLUMNS)
    senders = np.where(rows[..., f.DIRECTION] == 1, _BY_SERVER, _BY_CLIENT)
    has_payload = (rows[..., f.SIZE] > 0) & (rows[..., f.SIZE] != f.ABSENT)
    speakers: NDArray[np.intp] = np.bitwise_or.reduce(senders * has_payload, axis=1)
    return speakers


def _step_so_far(packets: int, speakers: int) -> Grids:
    step = STEP.copy()
    step[packets * f.COLUMNS : HEAD_PACKETS * f.COLUMNS] = step[[f.PACKETS, f.REPLIES]] = 0
    if not speakers & _BY_CLIENT:
        step[_CLIENT_FIELDS] = step[f.APPLICATION] = 0
    if not speakers & _BY_SERVER:
        step[_SERVER_FIELDS] = 0
    return step


def kinds(tokens: Grids) -> NDArray[np.str_]:
    return np.where(_speakers(tokens), SPOKEN, SILENT)


class Beginnings:
    def __init__(self, neighbours: Neighbours) -> None:
        self._neighbours, self._cache = neighbours.of_heads, ScoreCache(2)

    def distances(self, tokens: Grids) -> Scores:
        """[head, (as a beginning, as a whole head)]"""
        return self._cache.fetch(fingerprints(tokens), lambda new: self._search(tokens[new]))

    def _search(self, tokens: Grids) -> Scores:
        neighbours, distances = self._neighbours, np.empty((len(tokens), 2), np.float32)
        shapes = np.stack([tokens[:, f.PACKETS], _speakers(tokens)], axis=1)
        for shape in np.unique(shapes, axis=0):
            rows = (shapes == shape).all(1)
            nearest = neighbours.nearest(tokens[rows], NEAREST, _step_so_far(*shape))
            distances[rows, 0] = neighbours.mean_distance(*nearest)
        distances[:, 1] = neighbours.score(tokens)
        return distances

    def rescore(
        self, heads: Heads, score: Scores, scores: Scores, calibration: ProvisionalCalibration
    ) -> tuple[Scores, Scores]:
        """Takes the scores that provisional heads would have if they were final. None rises."""
        ceiling = np.full(len(heads), np.inf, np.float32)
        if len(odd := np.flatnonzero(score > ORDINARY)):
            tokens = grid.encode(heads.take(odd))
            (begun, whole), kind = self.distances(tokens).T, kinds(tokens)
            for name, tail in calibration.beginnings.items():
                rows = (kind == name) & (begun < whole - BETTER)
                ceiling[odd[rows]] = np.maximum(tail(begun[rows]), ORDINARY)
        score = np.minimum(score, ceiling)
        if calibration.verdict:
            score = np.minimum(score, calibration.verdict(score))
        return score, np.minimum(scores, ceiling[:, None])
