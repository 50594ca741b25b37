"""Two plain detectors on flow shape, which a model has to beat to be worth its cost."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import NearestNeighbors

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.encoding.sheet import MISSING, VALUE
from oddflow.models.neighbours.search import Neighbours
from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.protocols import TCP, UDP

Shapes = NDArray[np.float64]

BASELINES = ("isolation_forest", "shape_neighbours")
NEAREST = 3
TCP_FLAG_BITS = np.arange(5)  # FIN, SYN, RST, PSH and ACK
FLOWS_AT_ONCE = 4096
EVERY_PACKET = 1  # the version of the grid that has a row for each packet
DISTANCE_DECIMALS = 4  # later digits are rounding noise, which would break ties


def shapes_of(values: NDArray[np.int32]) -> Shapes:
    """Each packet's log size, direction and TCP flags, then the protocol and the log port."""
    packets = values[:, : HEAD_PACKETS * f.COLUMNS].reshape(-1, HEAD_PACKETS, f.COLUMNS)
    direction, size, flags = (packets[..., at] for at in (f.DIRECTION, f.SIZE, f.TCP_FLAGS))
    columns = [
        np.log1p(size.clip(min=0)),
        np.where(direction == MISSING, 0, 1 - 2 * direction),
        *(flags.clip(min=0) >> bit & 1 for bit in TCP_FLAG_BITS),
        values[:, [f.PROTOCOL]] == [TCP, UDP],
        np.log1p(values[:, [f.PORT_LOW]]),
    ]
    return np.hstack(columns, dtype=np.float64)


def _measured_shapes(heads: Heads, grid_version: int) -> Shapes:
    starts = range(0, len(heads), FLOWS_AT_ONCE)
    parts = (heads.slice(start, start + FLOWS_AT_ONCE) for start in starts)
    sheets = (grid.measure(part, grid_version) for part in parts)
    return np.concatenate([shapes_of(sheet[..., VALUE]) for sheet in sheets])


def _distinct(shapes: Shapes) -> tuple[Shapes, NDArray[np.intp]]:
    rows = np.ascontiguousarray(shapes).view(f"V{shapes[0].nbytes}").ravel()
    _, first, repeats = np.unique(rows, return_index=True, return_inverse=True)
    return shapes[first], repeats


class Baselines:
    def __init__(self, normal: Shapes, grid_version: int) -> None:
        self._grid_version = grid_version
        self._forest = IsolationForest(random_state=0).fit(normal)
        distinct, repeats = _distinct(normal)
        # Further copies of a shape could never be among the nearest.
        kept = distinct.repeat(np.bincount(repeats).clip(max=NEAREST), axis=0)
        self._nearest = NearestNeighbors(n_neighbors=min(NEAREST, len(kept))).fit(kept)

    @staticmethod
    def from_model(training_flows: Neighbours) -> Baselines:
        shapes = shapes_of(training_flows.values).repeat(training_flows.counts, axis=0)
        return Baselines(shapes, training_flows.grid_version)

    @staticmethod
    def from_heads(normal: Heads) -> Baselines:
        return Baselines(_measured_shapes(normal, EVERY_PACKET), EVERY_PACKET)

    def __call__(self, heads: Heads) -> dict[str, NDArray[Any]]:
        shapes, repeats = _distinct(_measured_shapes(heads, self._grid_version))
        isolation = -self._forest.score_samples(shapes)
        distance = self._nearest.kneighbors(shapes)[0].mean(1).round(DISTANCE_DECIMALS)
        pairs = zip(BASELINES, (isolation, distance), strict=True)
        return {name: scores.astype(np.float32)[repeats] for name, scores in pairs}
