"""Heads as bytes and as named arrays."""

import numpy as np
import pytest

from oddflow.traffic import storage
from oddflow.traffic.heads import Heads
from tests.packets import connection, heads_of


@pytest.fixture
def heads():
    heads = heads_of([packet for port in (1, 2, 3) for packet in connection(port, 80, [b"x" * 99])])
    heads.flows["name"] = b"", b"example.com", b"x" * 253
    return heads


def test_heads_come_back_as_they_were(heads):
    for some in heads, heads.slice(0, 2), heads.slice(0, 1), Heads.empty():
        back = storage.heads_from_bytes(storage.heads_to_bytes(some))
        flows = storage.flows_from_bytes(storage.flows_to_bytes(some.flows))
        assert np.array_equal(back.flows, some.flows) and np.array_equal(flows, some.flows)
        assert np.array_equal(back.packets, some.packets)
        assert back.data.tobytes() == some.data.tobytes()


def test_flows_of_version_1_gain_the_new_fields_empty(heads):
    old = np.zeros(len(heads), storage.FLOW_V1)
    shared = [name for name in old.dtype.names if name != "stage"]
    old[shared] = heads.flows[shared]
    heads.flows["name"] = b""
    assert np.array_equal(storage.upgrade_flows(old), heads.flows)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("data", lambda column: column[1:]),
        ("flows/packets", lambda column: column + 8),
        ("flows/packets", lambda column: column - 1),
        ("flows/ip_version", lambda column: column + 1),
        ("flows/name", lambda column: column | 0x80),
        ("flows/name", lambda column: np.tile(column, 2)),
        ("flows/src_ip", lambda column: column[:, :4]),
        ("packets/stored", lambda column: column.astype(np.int64)),
        ("packets/payload_at", lambda column: column * 0),
        ("packets/from_server", lambda column: column + 1),
    ],
)
def test_arrays_that_would_mislead_a_kernel_are_refused(heads, name, damage):
    arrays = storage.heads_to_arrays(heads)
    with pytest.raises(ValueError, match=r"\w"):
        storage.heads_from_arrays(arrays | {name: damage(arrays[name])})


def test_bytes_that_are_cut_short_are_refused(heads):
    with pytest.raises(ValueError, match="damaged"):
        storage.heads_from_bytes(storage.heads_to_bytes(heads)[:-1])


def test_cutting_heads_gives_those_of_a_shorter_snap_length():
    packets = connection(data=[bytes(range(200))] * 2)
    cut, short = heads_of(packets).cut(64), heads_of(packets, snap_bytes=64)
    assert np.array_equal(cut.packets, short.packets)
    assert cut.data.tobytes() == short.data.tobytes()
