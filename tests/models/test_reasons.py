import numpy as np
import pytest

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.encoding.sheet import MISSING, PACKET, START, STOP, VALUE
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.reasons import Explainer
from oddflow.traffic.heads import Heads
from oddflow.traffic.records import flow_records
from tests import packets
from tests.models.flows import NORMAL, ODD_HOST, SUSPECT, heads_of, read
from tests.openings import dhcp, dns_query
from tests.traffic.shorthand import connection, ip, tcp, udp

# The field, where it is in a packet's row or in the grid, and bytes to put there.
CHANGES = [
    ("ttl", f.TTL, b"\x25"),
    ("tcp_flags", f.TCP_FLAGS, b"\x29"),
    ("tcp_window", f.WINDOW, b"\0\7"),
    ("tcp_mss", f.MSS, b"\2\4\2\x18"),
    ("tcp_window_scale", f.WINDOW_SCALE, b"\3\3\1"),
    ("dns_type", f.DNS_TYPE, b"\0\x0a"),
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


def top_reason(usual, frames, version=f.VERSION):
    return Explainer(Neighbours.fit(heads_of(usual), version)).reasons(heads_of(frames))[0][0]


@pytest.mark.parametrize("version", [1, f.VERSION])
def test_a_refused_connection_is_called_so(version):
    usual = [frame for n in range(50) for frame in connection([b"hi"], sport=40000 + n)]
    reset = ip(6, packets.tcp(80, 40000, "RA", window=0), reply=True)
    assert top_reason(usual, [tcp("S"), reset], version) == {
        "packet": 2,
        "field": "tcp_flags",
        "text": "packet 2, connection refused (TCP flags RST+ACK); usually SYN+ACK",
    }
    aborted = top_reason(usual, [*connection([b"hi"])[:4], reset], version)["text"]
    assert "refused" not in aborted and "window" not in aborted


def test_a_dhcp_client_is_known_by_the_options_that_it_asks_for():
    usual, other = ([udp(dhcp(1, [(55, asked)]), 68, 67)] for asked in (b"\1\3\6", b"\1\6\3"))
    assert "DHCP client asks for an unusual list" in top_reason(usual, other)["text"]
