import tracemalloc

import numpy as np
import pytest

from oddflow.errors import ModelError
from oddflow.models.neighbours.search import Neighbours
from oddflow.traffic.heads import Heads
from oddflow.training.holdout import split
from oddflow.training.outliers import least_like_the_rest
from oddflow.training.sample import Sample
from tests.models.flows import NORMAL, ODD_HOST, SUSPECT, heads_of, read
from tests.traffic.shorthand import udp


def batches(heads, size):
    return (heads.slice(start, start + size) for start in range(0, len(heads), size))


def ids(heads):
    return heads.flows["flow_id"].tolist()


def test_a_large_input_is_sampled_evenly_however_it_is_batched():
    heads = Sample.draw([read(NORMAL)], 10**6).heads
    assert sorted(ids(heads)) == sorted(ids(read(NORMAL)))
    sample = Sample.draw(batches(heads, 37), 400)
    assert (len(sample.heads), sample.flows_seen) == (400, len(heads))
    assert ids(sample.heads) == ids(Sample.draw([heads], 400).heads)
    places = np.flatnonzero(np.isin(ids(heads), ids(sample.heads)))
    assert np.bincount(4 * places // len(heads)).min() > 70
    assert sample.heads.data.tobytes() == heads.take(places).data.tobytes()


def test_memory_does_not_grow_with_the_number_of_batches():
    flow, used = read(NORMAL).slice(0, 1), []

    def endless():
        for number in range(1500):
            if number in (500, 1499):
                files = [tracemalloc.Filter(True, "*/traffic/heads.py")]
                traces = tracemalloc.take_snapshot().filter_traces(files).traces
                used.append(sum(trace.size for trace in traces))
            yield flow

    Sample.draw([flow], 8)  # loads the kernels
    tracemalloc.start()
    try:
        assert Sample.draw(endless(), 8).flows_seen == 1500
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 50_000


def test_two_blocks_of_time_that_lie_apart_are_held_out():
    heads = Sample.draw([read(NORMAL)], 1000).heads
    parts = split(heads)
    assert sorted(ids(parts.learned) + ids(parts.held_out)) == sorted(ids(heads))
    held = np.isin(ids(heads), ids(parts.held_out)).reshape(10, 100)
    assert sorted(held.sum(1)) == [0] * 8 + [100] * 2
    assert np.diff(np.flatnonzero(held.all(1))) > 1


@pytest.mark.parametrize("block", [0, 4, 7])
def test_the_only_block_with_new_traffic_is_held_out(block):
    """Any other choice would set thresholds as if nothing new ever came."""
    ttls = np.full(1000, 64)
    ttls[100 * block : 100 * block + 30] = 128
    frames = [
        udp(b"x" * (ttl - 60), 40000 + at, ttl, ttl=ttl) for at, ttl in enumerate(ttls.tolist())
    ]
    assert 128 in split(Sample.draw([heads_of(frames)], 1000).heads).held_out.flows["dest_port"]


@pytest.mark.parametrize("count", [0, 99])
def test_too_few_flows_are_refused(count):
    with pytest.raises(ModelError, match=f"too few flows: found {count},"):
        split(Sample.draw([read(NORMAL).slice(0, count)], 1000).heads)


def test_attacks_in_a_baseline_are_listed_first():
    heads = Heads.concat([read(NORMAL), read(SUSPECT)])
    listed = least_like_the_rest(heads, Neighbours.fit(heads), 10)
    assert [record["src_ip"] for record in listed[:2]] == [ODD_HOST] * 2


def test_flows_that_the_networks_learned_are_not_held_out_again():
    heads = Sample.draw([read(NORMAL)], 10**6).heads
    first = split(heads.slice(0, 1500))
    again = split(heads.slice(0, 1500), first.learned_spans)
    assert ids(again.held_out) == ids(first.held_out)
    longer = split(heads, first.learned_spans)
    assert len(longer.held_out) > 300
    assert not set(ids(longer.held_out)) & set(ids(first.learned))
