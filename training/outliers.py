"""Finds the training flows that look least like the rest: a baseline may hold attacks."""

from __future__ import annotations

import numpy as np

from oddflow.models.cache import distinct_rows
from oddflow.models.neighbours.search import Neighbours
from oddflow.output import Record
from oddflow.traffic.heads import Heads
from oddflow.traffic.records import flow_records

# A flow is measured against this share of all flows, so a smaller group cannot vouch for itself.
CROWD_SHARE = 0.02
MAX_COMPARED = 256
CANDIDATE_CROWDS = 3
ALIKE = 0.75  # a flow this much nearer to a listed one than to the crowd is of its kind


def least_like_the_rest(heads: Heads, neighbours: Neighbours, count: int) -> list[Record]:
    """Oddest first, each with its `distance`. One flow stands for all that are like it."""
    heads, neighbours = heads.where(heads.flows["window"] == 0), neighbours.of_heads
    tokens = neighbours.encode(heads)
    first, repeats = distinct_rows(tokens)
    crowd = max(round(CROWD_SHARE * int(neighbours.counts.sum())), 2)
    nearest = neighbours.nearest(tokens[first], min(crowd, MAX_COMPARED))
    distances = neighbours.mean_distance(*nearest, crowd)[repeats]
    left = np.argsort(-distances, kind="stable")[: CANDIDATE_CROWDS * crowd]
    listed: list[int] = []
    while len(left) and len(listed) < count:
        listed.append(left[0])
        apart = neighbours.distances(tokens[left[0]], tokens[left])
        left = left[apart > ALIKE * distances[left]]
    records = zip(flow_records(heads.flows[listed]), distances[listed].tolist(), strict=True)
    return [record | {"distance": round(distance, 1)} for record, distance in records]
