"""Finds the training flows that look least like the rest: a baseline may hold attacks."""

from __future__ import annotations

from collections import Counter

import numpy as np

from oddflow.models.cache import fingerprints
from oddflow.models.encoding import grid
from oddflow.models.neighbours.search import Neighbours
from oddflow.output import Record
from oddflow.traffic.heads import Heads
from oddflow.traffic.records import flow_records

# A flow is measured against this share of all flows, so a smaller group cannot vouch for itself.
CROWD_SHARE = 0.02
MOST_COMPARED = 256
MOST_FROM_A_SOURCE = 3


def least_like_the_rest(heads: Heads, neighbours: Neighbours, count: int) -> list[Record]:
    """Oddest first, each with its `distance`. No one service or source may fill the list."""
    tokens = grid.encode(heads)
    _, first, repeats = np.unique(fingerprints(tokens), return_index=True, return_inverse=True)
    crowd = max(round(CROWD_SHARE * int(neighbours.counts.sum())), 2)
    nearest = neighbours.nearest(tokens[first], min(crowd, MOST_COMPARED))
    distances = neighbours.mean_distance(*nearest, crowd)[repeats]
    oddest = np.argsort(-distances, kind="stable")[:crowd]
    listed: dict[tuple[object, ...], Record] = {}
    sources: Counter[str] = Counter()
    for record, distance in zip(flow_records(heads.flows[oddest]), distances[oddest], strict=True):
        service = (record["proto"], record.get("dest_port"))
        if service not in listed and sources[record["src_ip"]] < MOST_FROM_A_SOURCE:
            listed[service] = record | {"distance": round(float(distance), 1)}
            sources[record["src_ip"]] += 1
    return list(listed.values())[:count]
