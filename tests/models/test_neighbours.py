import numpy as np
import pytest

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.neighbours import search
from oddflow.models.neighbours.search import STEP, UNIT, Neighbours
from tests import openings as o
from tests.models.flows import NORMAL, SUSPECT, heads_of, read
from tests.packets import read as read_capture
from tests.traffic.shorthand import connection, pcap, tcp, udp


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


def web(port, host=b"a.example"):
    request = b"GET /index.html HTTP/1.1\r\nHost: %b\r\nUser-Agent: curl\r\n\r\n" % host
    return connection([request, b"HTTP/1.1 200 OK\r\n\r\n", request], sport=port)


def secure(port):
    talk = [o.client_hello(b"a.example"), o.server_hello(), b"\x17\3\3\0\1x"]
    return connection(talk, sport=port, dport=443)


@pytest.fixture(scope="module")
def score():
    usual = [frame for port in range(2000, 2005) for frame in (*web(port), *secure(port))]
    neighbours = Neighbours.fit(heads_of(usual))

    def of(frames, **options):
        [distance] = neighbours.score(neighbours.encode(read_capture(pcap(frames, **options))[0]))
        return distance

    return of


@pytest.mark.parametrize("flow", [web, secure])
def test_what_was_not_captured_is_not_odd(score, flow):
    frames = flow(3000)
    from_client = [frame for frame in frames if frame[12:16] == frames[0][12:16]]
    assert score(from_client) == score([f for f in frames if f not in from_client]) == 0
    assert [score(frames[start:]) for start in range(6)] == [0] * 6
    assert [snap for snap in range(46, 160) if score(frames, snap=snap)] == []


def test_what_was_captured_of_such_a_flow_still_counts(score):
    assert score(web(3000, b"x7k2q9w4z8v1b6n3.invalid")[3:]) > 5
    assert score(connection([b"sh", b"$ "], dport=4444)[3:]) > 5
    assert score([tcp("A")]) > 5  # a probe lacks nothing
