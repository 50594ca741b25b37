from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddflow.models.results import Thresholds
from oddflow.records import complete
from oddflow.service.bus.messages import (
    HeadBatch,
    MessageError,
    Origin,
    RecordBatch,
    Reply,
    ScoredBatch,
    decode,
    encode,
)
from oddflow.traffic.storage import FLOW_V1
from tests.conftest import ROOT
from tests.service.doubles import PortModel, heads_from

KINDS = HeadBatch, Reply, ScoredBatch, RecordBatch
RECORDS = complete(pl.DataFrame({"time_ns": [5, 6], "state": "open", "name": ["a.example", None]}))


def scored_with_packets_of(rows):
    heads, rows = heads_from([1, 99, 3, 50]), np.array(rows, np.intp)
    results, sample = PortModel().judge(heads, Thresholds()), heads.take(rows % len(heads))
    return ScoredBatch("p-1.0", "m", Origin.FILE, 0.01, results, rows, sample, "dmz")


BODIES = [
    encode(HeadBatch(heads_from([1, 2, 3]), Origin.TAP, 5.0, 0.01)),
    encode(scored_with_packets_of([1, 3])),
    encode(RecordBatch("p-1.r0", Origin.TAP, "dmz", RECORDS)),
]


def assert_equal(back, sent, *names):
    for name in names:
        np.testing.assert_array_equal(getattr(back, name), getattr(sent, name))


def test_heads_come_back_equal_and_fit_for_the_kernels():
    sent = HeadBatch(heads_from([7, 8, 9, 10]).slice(1, 3), Origin.TAP, 5.0, 0.01, "dmz")
    back = decode(encode(sent), HeadBatch)
    assert_equal(back, sent, "origin", "sent_at", "false_alarm_rate", "sensor")
    assert_equal(back.heads, sent.heads, "flows", "packets", "data")
    for array in (back.heads.flows, back.heads.packets, back.heads.data):
        assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous


def test_a_reply_comes_back_equal():
    results = PortModel().judge(heads_from([1, 99, 50]), Thresholds(), network_budget=1)
    back = decode(encode(Reply("m", results)), Reply)
    assert (back.model, back.results.reasons) == ("m", results.reasons)
    assert_equal(back.results, results, "flows", "score", "scores", "anomalous")


@pytest.mark.parametrize("rows", [[], [1, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("rate", [0.01, None])
def test_a_scored_batch_comes_back_equal(rows, rate):
    sent = replace(scored_with_packets_of(rows), false_alarm_rate=rate)
    back = decode(encode(sent), ScoredBatch)
    assert_equal(back, sent, "batch_id", "model", "origin", "false_alarm_rate", "rows", "sensor")
    assert (back.results.reasons, back.producer) == (sent.results.reasons, "p")
    assert_equal(back.results, sent.results, "flows", "score", "scores", "anomalous")
    assert_equal(back.heads, sent.heads, "flows", "packets", "data")


@pytest.mark.parametrize("records", [RECORDS, RECORDS.clear()], ids=["some", "none"])
def test_records_come_back_equal(records):
    sent = RecordBatch("p-1.r0", Origin.FILE, "dmz", records, 2**62 + 1, ended=True)
    back = decode(encode(sent), ScoredBatch, RecordBatch)
    assert_equal(back, sent, "batch_id", "origin", "sensor", "time_ns", "ended")
    assert back.records.schema == records.schema and back.records.equals(records)


@pytest.mark.parametrize(
    ("part", "name", "place", "value", "fault"),
    [
        ("flows", "packets", 0, 9, "packet count"),
        ("flows", "packets", 0, 0, "packet count"),
        ("flows", "ip_version", 0, 5, "IP version"),
        ("packets", "stored", (0, 0), 5000, "lengths"),
        ("packets", "transport_at", (0, 0), 29, "order"),
        ("packets", "from_server", (0, 0), 2, "direction"),
    ],
)
def test_a_batch_that_would_mislead_a_kernel_is_refused(part, name, place, value, fault):
    heads = heads_from([1, 2])
    getattr(heads, part)[name][place] = value
    with pytest.raises(MessageError, match=fault):
        decode(encode(HeadBatch(heads, Origin.TAP, 0)), HeadBatch)


@pytest.mark.parametrize("rows", [[4], [3, 1], [1, 1], [-1]])
def test_packets_of_no_result_are_refused(rows):
    with pytest.raises(MessageError, match="a flow that it lacks"):
        decode(encode(scored_with_packets_of(rows)), ScoredBatch)


def test_one_kind_of_message_is_not_taken_for_another():
    with pytest.raises(MessageError, match="wrong kind"):
        decode(BODIES[0], ScoredBatch, RecordBatch)


def test_another_version_is_named():
    with pytest.raises(MessageError, match="another version"):
        decode(BODIES[0][:4] + b"\x63" + BODIES[0][5:], HeadBatch)


@pytest.mark.parametrize(("name", "kind"), [("batch", HeadBatch), ("findings", ScoredBatch)])
def test_a_provisional_head_of_version_1_is_left_out(name, kind):
    body = bytearray((ROOT / "tests" / "formats" / "1" / name).read_bytes())
    whole = decode(bytes(body), kind).heads
    first = body.index(whole.flows["flow_id"][0].tobytes())
    body[first + FLOW_V1.fields["stage"][1]] = 1
    back = decode(bytes(body), kind)
    assert_equal(back.heads, whole.slice(1, len(whole)), "flows", "packets", "data")
    if kind is ScoredBatch:
        assert np.array_equal(back.results.flows["flow_id"][back.rows], back.heads.flows["flow_id"])


@pytest.mark.parametrize("body", BODIES, ids=["heads", "scored", "records"])
def test_a_cut_is_refused(body):
    for length in range(0, len(body), 7):
        with pytest.raises(MessageError):
            decode(body[:length], *KINDS)


@given(st.sampled_from(BODIES), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_harmless(body, share, value):
    place = int(share * len(body))
    try:
        back = decode(body[:place] + bytes([value]) + body[place + 1 :], *KINDS)
    except MessageError:
        return
    if isinstance(back, RecordBatch):
        assert back.records.equals(RECORDS)
    else:
        assert back.heads.offsets[-1] == len(back.heads.data)
