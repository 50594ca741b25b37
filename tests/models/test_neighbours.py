import numpy as np
import pytest

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.neighbours import search
from oddflow.models.neighbours.search import STEP, UNIT, Neighbours
from tests.models.flows import NORMAL, SUSPECT, heads_of, read
from tests.traffic.shorthand import udp


def every_distance(queries, grids):
    first, second = queries[:, None].astype(int), grids.astype(int)
    gap = np.minimum(np.abs(first - second), f.REACH)
    return np.where((first == f.ABSENT) != (second == f.ABSENT), f.REACH, gap) @ STEP.astype(int)


def test_the_pruned_search_is_exact():
    neighbours, queries = Neighbours.fit(read(NORMAL)), grid.encode(read(SUSPECT))[::4]
    distances, indices = neighbours.nearest(queries, 5)
    expected = every_distance(queries, neighbours.grids)
    np.testing.assert_array_equal(distances, np.sort(expected)[:, :5])
    np.testing.assert_array_equal(distances, np.take_along_axis(expected, indices, 1))


def test_the_largest_distance_fits_in_16_bits():
    assert int(STEP.astype(int) @ f.REACH) < 2**15 * 0.75


def test_a_grid_counts_once_for_each_of_its_flows():
    def flows(*ttls):
        return heads_of([udp(sport=40000 + at, ttl=ttl) for at, ttl in enumerate(ttls)])

    neighbours = Neighbours.fit(flows(64, 64, 64, 64, 128))
    assert sorted(neighbours.counts) == [1, 4]
    # A TTL 8 or more away is a whole difference, which is 1 in the first packet.
    scores = neighbours.score(grid.encode(flows(64, 128, 60, 200)))
    assert scores.tolist() == pytest.approx([0, 2 / 3, 0.5, 1])
    assert STEP[f.TTL] * f.REACH[f.TTL] == UNIT


def test_too_many_grids_are_sampled_but_common_ones_stay(monkeypatch):
    everything = Neighbours.fit(read(NORMAL))
    monkeypatch.setattr(search, "MAX_GRIDS", 200)
    sampled = Neighbours.fit(read(NORMAL))
    assert len(sampled.grids) == 200 < len(everything.grids)
    assert sampled.counts.max() == everything.counts.max()
