import numpy as np
import pytest

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.encoding.sheet import MISSING, PACKET, START, STOP, VALUE
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.reasons import Explainer
from oddflow.traffic.heads import Heads
from oddflow.traffic.records import flow_records
from tests.models.flows import NORMAL, ODD_HOST, SUSPECT, dns_query, heads_of, read
from tests.traffic.shorthand import ip, udp

# The field, where it is in a packet's row or in the grid, and bytes to put there.
CHANGES = [
    ("ttl", f.TTL, b"\x25"),
    ("tcp_flags", f.TCP_FLAGS, b"\x29"),
    ("tcp_window", f.WINDOW, b"\0\7"),
    ("tcp_mss", f.MSS, b"\2\4\2\x18"),
    ("tcp_window_scale", f.WINDOW_SCALE, b"\3\3\1"),
    ("dns_type", f.DNS_TYPE, b"\0\x0a"),
    ("tls_version", f.TLS_VERSION, b"\3\0"),
    ("http_status", f.HTTP_STATUS, b"507"),
]


def explainer(path):
    return Explainer(Neighbours.fit(read(path)))


def change(heads, position, new, rng):
    """Each flow that has the field, with it changed in one packet, and that packet's number."""
    for row, sheet in enumerate(grid.measure(heads)):
        cells = sheet[position == f.FIRST_OF_ITS_KIND]
        if len(cells := cells[cells[:, VALUE] != MISSING]):
            cell, flow = rng.choice(cells), heads.take(np.array([row]))
            start = int(flow.packets["stored"][0, : cell[PACKET]].sum())
            flow.data[start + cell[START] : start + cell[STOP]] = list(new)
            yield flow, cell[PACKET] + 1


def hits(explain, heads, name, position, new):
    changed = list(change(heads, position, new, np.random.default_rng(0)))
    reasons = explain.reasons(Heads.concat([flow for flow, _ in changed]))
    pairs = zip(reasons, changed, strict=True)
    return [(top["field"], top["packet"]) == (name, packet) for (top, *_), (_, packet) in pairs]


@pytest.fixture(scope="module")
def later_normal():
    heads = read(SUSPECT)
    sources = [record["src_ip"] for record in flow_records(heads.flows)]
    return heads.take(np.flatnonzero(np.array(sources) != ODD_HOST))


@pytest.mark.parametrize(("name", "position", "new"), CHANGES, ids=[c[0] for c in CHANGES])
def test_the_one_changed_field_is_the_top_reason(later_normal, name, position, new):
    found = hits(explainer(NORMAL), later_normal, name, position, new)
    assert len(found) >= 10
    assert np.mean(found) >= 0.9


@pytest.mark.parametrize("name", ["iot", "dns", "apps", "mixed"])
def test_the_one_changed_field_is_the_top_reason_on_public_traffic(shared, name):
    explain = explainer(shared / "detection" / name / "train.pcap.gz")
    heads = read(shared / "detection" / name / "normal.pcap.gz")
    heads = heads.take(np.arange(0, len(heads), len(heads) // 200))
    assert np.mean([hit for one in CHANGES for hit in hits(explain, heads, *one)]) >= 0.9


def test_reasons_are_in_an_analysts_words_and_hold_no_payload():
    usual = [udp(dns_query(b"host%d.example" % n), sport=40000 + n) for n in range(100)]
    usual += [ip(1, b"\x08" + bytes(7))]
    explain = Explainer(Neighbours.fit(heads_of(usual)))

    def texts(frame):
        return [reason["text"] for reason in explain.reasons(heads_of([frame]))[0]]

    assert texts(udp(dns_query(b"host11.example"), ttl=37)) == ["packet 1, TTL 37; usually 64"]
    tunnel = texts(udp(dns_query(b".".join([b"secret" * 9 + b"abcde"] * 3) + b".example")))
    assert tunnel[0].startswith("packet 1, DNS name 187 bytes long; usually 1")
    assert "secret" not in str(tunnel)
    assert texts(ip(1, b"\x0d" + bytes(7)))[0] == "packet 1, ICMP type/code 13/0; usually 8/0"
    assert texts(usual[-1])[0].endswith("rare on this network")
