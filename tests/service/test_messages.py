from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddflow.models.results import Thresholds
from oddflow.service.bus import messages
from oddflow.service.bus.findings import Origin
from oddflow.service.bus.messages import (
    MessageError,
    decode_batch,
    decode_findings,
    decode_reply,
    encode_batch,
    encode_findings,
)
from tests.service.doubles import PortModel, findings_from, heads_from

BODY = encode_batch(heads_from([1, 2, 3]), 128, 5.0, 0.01)


def findings_with_packets_of(rows):
    heads, rows = heads_from([1, 99, 3, 50]), np.array(rows, np.intp)
    whole = findings_from(heads, Origin.FILE)
    return replace(whole, ticket="t", rows=rows, heads=heads.take(rows % len(heads)))


FINDINGS = encode_findings(findings_with_packets_of([1, 3]))


def test_a_batch_comes_back_equal_and_fit_for_the_kernels():
    heads = heads_from([7, 8, 9, 10]).slice(1, 3)
    batch = decode_batch(encode_batch(heads, 128, 5.0, 0.01))
    assert (batch.header.snap_bytes, batch.header.false_alarm_rate) == (128, 0.01)
    for name in ("flows", "packets", "data"):
        array = getattr(batch.heads, name)
        assert np.array_equal(array, getattr(heads, name))
        assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous


def test_results_come_back_equal():
    results = PortModel().judge(heads_from([1, 99, 50]), Thresholds(), network_budget=1)
    reply = decode_reply(messages.encode_results("t", "m", results))
    assert (reply.header.ticket, reply.header.model) == ("t", "m")
    assert reply.results.reasons == results.reasons
    assert reply.results.anomalous.tolist() == [0, 1, 1]
    assert np.array_equal(reply.results.scores, results.scores, equal_nan=True)


@pytest.mark.parametrize(
    ("part", "name", "place", "value", "fault"),
    [
        ("flows", "packets", 0, 9, "packet count"),
        ("flows", "packets", 0, 0, "packet count"),
        ("flows", "ip_version", 0, 5, "IP version"),
        ("packets", "stored", (0, 0), 5000, "lengths"),
        ("packets", "stored", (0, 1), 28, "unused"),
        ("packets", "transport_at", (0, 0), 29, "order"),
        ("packets", "from_server", (0, 0), 2, "direction"),
    ],
)
def test_a_batch_that_would_mislead_a_kernel_is_refused(part, name, place, value, fault):
    heads = heads_from([1, 2])
    getattr(heads, part)[name][place] = value
    with pytest.raises(MessageError, match=fault):
        decode_batch(encode_batch(heads, 128, 0))


@pytest.mark.parametrize("rows", [[], [1, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("rate", [0.01, None])
def test_findings_come_back_equal(rows, rate):
    sent = replace(findings_with_packets_of(rows), false_alarm_rate=rate)
    back = decode_findings(encode_findings(sent))
    assert (back.ticket, back.model, back.origin) == ("t", sent.model, Origin.FILE)
    assert (back.false_alarm_rate, back.rows.tolist()) == (rate, rows)
    assert back.results.reasons == sent.results.reasons
    for name in ("flows", "score", "scores", "anomalous"):
        assert np.array_equal(getattr(back.results, name), getattr(sent.results, name))
    for name in ("flows", "packets", "data"):
        assert np.array_equal(getattr(back.heads, name), getattr(sent.heads, name))


@pytest.mark.parametrize("rows", [[4], [3, 1], [1, 1], [-1]])
def test_findings_with_packets_of_no_result_are_refused(rows):
    with pytest.raises(MessageError, match="a flow that it lacks"):
        decode_findings(encode_findings(findings_with_packets_of(rows)))


def test_findings_with_a_wrong_packet_length_are_refused():
    findings = findings_with_packets_of([1])
    findings.heads.packets["stored"][0, 0] = 5000
    with pytest.raises(MessageError, match="lengths"):
        decode_findings(encode_findings(findings))


@pytest.mark.parametrize(
    ("body", "decode"),
    [(BODY, decode_findings), (FINDINGS, decode_batch)],
    ids=["batch", "findings"],
)
def test_one_kind_of_message_is_not_taken_for_another(body, decode):
    with pytest.raises(MessageError, match="damaged header"):
        decode(body)


def test_another_version_is_named():
    with pytest.raises(MessageError, match="another version"):
        decode_batch(BODY[:4] + b"\x63" + BODY[5:])


@pytest.mark.parametrize(
    ("body", "decode"),
    [(BODY, decode_batch), (FINDINGS, decode_findings)],
    ids=["batch", "findings"],
)
def test_every_cut_is_refused(body, decode):
    for length in range(len(body)):
        with pytest.raises(MessageError):
            decode(body[:length])


@given(st.integers(0, len(FINDINGS) - 1), st.integers(0, 255))
def test_a_changed_byte_of_findings_is_refused_or_harmless(place, value):
    try:
        found = decode_findings(FINDINGS[:place] + bytes([value]) + FINDINGS[place + 1 :])
    except MessageError:
        return
    assert found.heads.offsets[-1] == len(found.heads.data)
    assert np.array_equal(found.heads.flows["flow_id"], found.results.flows["flow_id"][found.rows])


@given(st.integers(0, len(BODY) - 1), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_harmless(place, value):
    try:
        heads = decode_batch(BODY[:place] + bytes([value]) + BODY[place + 1 :]).heads
    except MessageError:
        return
    assert heads.offsets[-1] == len(heads.data)
