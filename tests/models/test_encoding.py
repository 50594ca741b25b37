import random
import struct

import numpy as np
import pytest

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid, raw
from oddflow.models.encoding.sheet import MISSING, START, STOP, VALUE
from oddflow.models.wording import WORDS
from oddflow.traffic.names.protocols import QUIC
from tests import openings as o
from tests import packets
from tests.models.flows import NORMAL, heads_of, read
from tests.openings import client_hello, dns_query
from tests.traffic.shorthand import connection, fragments, ip, tcp, udp, udp_segment


def values(frames):
    (sheet,) = grid.measure(heads_of(frames))
    return sheet[:, VALUE]


def tokens(frames):
    return grid.encode(heads_of(frames)).tolist()


def with_options(flags, options):
    return ip(6, packets.tcp(40000, 80, flags, window=1024, options=options))


def test_the_grid_is_full_and_every_field_has_words():
    assert len(f.FIELDS) == len(f.IMPORTANCE) == f.POSITIONS
    kinds = [(False, 1), (False, f.VERSION), (True, f.VERSION)]
    names = {f.name_at(position, *kind) for position in range(f.POSITIONS) for kind in kinds}
    assert names - {"window"} == WORDS.keys() - {"icmp_type", "refusal", "dhcp_parameters"}


@pytest.mark.parametrize("version", [1, f.VERSION])
def test_tokens_follow_from_values_whatever_is_stored_past_the_snap_length(version):
    heads = read(NORMAL)
    tokens = grid.encode(heads.cut(grid.SNAP_BYTES), version)
    np.testing.assert_array_equal(grid.tokens_of(grid.measure(heads, version)[..., VALUE]), tokens)


def test_a_name_past_the_stored_bytes_is_read():
    request = b"GET /" + b"a" * 2000 + b" HTTP/1.1\r\nHost: late\r\n\r\n"
    assert values(o.segments(o.cut(request, 1460)))[f.NAME_LENGTH] == len("late")


def test_one_clients_tls_connections_have_one_grid():
    rng, frames = random.Random(0), []
    for number in range(50):
        stream = o.records(o.browser_hello(b"a.example", rng))
        pieces = o.cut(stream, sorted(rng.sample(range(1, len(stream)), rng.randrange(3))))
        rng.shuffle(pieces)
        opening = o.segments(pieces, o.server_hello(), port=2000 + number)
        frames += [(number, frame) for frame in opening]
    heads = heads_of(frames)
    assert len(heads) == 50 and len(np.unique(grid.encode(heads), axis=0)) == 1
    assert (grid.measure(heads)[:, f.NAME_LENGTH, VALUE] == len("a.example")).all()


def test_one_clients_quic_connections_have_one_grid():
    rng, frames = random.Random(0), []
    for number in range(50):
        ends = {"sport": 2000 + number, "dport": 443}
        frames += [udp(datagram, **ends) for datagram in o.browser_initials(b"a.example", rng)]
        reply = o.initial(b"", rng.randbytes(8), size=rng.randint(30, 1150))
        frames += [udp(reply, reply=True, **ends), udp(rng.randbytes(rng.randint(30, 99)), **ends)]
    heads = heads_of(frames)
    assert len(heads) == 50 and len(np.unique(grid.encode(heads), axis=0)) == 1
    found = grid.measure(heads)[0, :, VALUE]
    assert found[[f.APPLICATION, f.NAME_LENGTH]].tolist() == [QUIC, len("a.example")]


@pytest.mark.parametrize("ends", [{}, {"src": "2001:db8::1", "dest": "2001:db8::2"}])
def test_header_fields(ends):
    frames = [(0, tcp("S", dport=8080, ttl=37, seq=2**32 - 1, **ends))] * 2
    frames += [(0.25, tcp("SA", dport=8080, reply=True, **ends))]
    frames += [(0.25, tcp("A", b"abcd", dport=8080, seq=seq, **ends)) for seq in (0, 4, 99)]
    found = values(frames)
    rows = found[: 6 * f.COLUMNS].reshape(6, f.COLUMNS)
    assert rows[:, f.TTL].tolist() == [37, 37, 64, 64, 64, 64]
    assert rows[:, f.DIRECTION].tolist() == [0, 0, 1, 0, 0, 0]
    assert rows[:, f.GAP].tolist() == [MISSING, 0, 250, 0, 0, 0]
    assert rows[:, f.SIZE].tolist() == [0, 0, 0, 4, 4, 4]
    assert rows[:, f.SEQUENCE].tolist() == [0, 1, 0, 0, 0, 2]
    assert found[[f.PORT_LOW, f.PACKETS, f.REPLIES]].tolist() == [8080, 6, 1]
    assert (found[6 * f.COLUMNS : 8 * f.COLUMNS] == MISSING).all()


def test_tcp_options():
    found = values([with_options("S", b"\2\4\5\xb4\1\3\3\7")])
    assert found[[f.MSS, f.WINDOW_SCALE, f.WINDOW]].tolist() == [1460, 7, 1024]
    stamps, sack = b"\1\1\x08\x0a", b"\1\1\5\x0a" + bytes(range(8))
    assert tokens([with_options("A", stamps + b"12345678" + sack)]) == tokens(
        [with_options("A", stamps + b"abcdefgh")]
    )


def ping(clock):
    return ip(1, b"\x08\0\0\0" + clock[:4] + clock * 2 + bytes(range(16, 56)))


def http_reply(date):
    return connection([b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\nDate: " + date])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            connection([b"hi"], seq=5),
            packets.connection(51234, 80, [b"hi"], client="9.9.9.9"),
        ),
        (
            [udp(dns_query(b"a.example", ident=1), ident=5)],
            [udp(dns_query(b"A.eXamPle", ident=0x1603))],
        ),
        (
            connection([client_hello(b"a.example", [0x0A0A, 0x1301], bytes(range(32)))]),
            connection([client_hello(b"a.example", [0x7A7A, 0x1301], b"\xee" * 32)], seq=77),
        ),
        ([ping(b"12345678")], [ping(bytes(8))]),
        (
            [udp(b"\x23\2\6\0" + bytes(44), dport=123)],
            [udp(b"\x23\2\6\0" + b"\0\xe9" * 22, dport=123)],
        ),
        (http_reply(b"Sat, 02 Jan 2027"), http_reply(b"Mon, 15 Feb 2027")),
    ],
    ids=["addresses", "dns", "tls", "ping", "ntp", "http date"],
)
def test_what_differs_for_each_connection_is_left_out(one, other):
    assert tokens(one) == tokens(other)


@pytest.mark.parametrize(
    "frame",
    [
        udp(dns_query(b"x9z_rtk8.mail.example")),
        tcp("A", b"\0\x27" + dns_query(b"x9z_rtk8.mail.example"), dport=53),
        tcp("A", client_hello(b"x9z_rtk8.mail.example", [0x1301])),
        tcp("A", b"GET /a HTTP/1.1\r\nhost: x9z_rtk8.mail.example:81\r\n\r\n"),
    ],
    ids=["dns", "dns over tcp", "tls", "http"],
)
def test_a_host_name_reads_the_same_in_every_application(frame):
    (sheet,) = grid.measure(heads_of([frame]))
    assert sheet[f.NAME_LENGTH : f.NAME_SUFFIX, VALUE].tolist() == [21, 3, 8, 2, 3, 0]
    assert bytes(sheet[f.NAME : f.NAME + 21, VALUE].tolist())[::-1] == b"x9z_rtk8.mail.example"
    assert frame[sheet[f.NAME_SUFFIX, START] : sheet[f.NAME_SUFFIX, STOP]] == b"example"


def test_application_fields():
    answer = struct.pack(">6H", 7, 0x8183, 1, 0, 1, 0)
    dns = values([udp(dns_query(b"a", kind=16), dport=5300), udp(answer, dport=5300, reply=True)])
    assert dns[[f.DNS_TYPE, f.DNS_RCODE, f.DNS_AUTHORITIES]].tolist() == [16, 3, 1]
    tls = values(connection([client_hello(b"a", [0x1A1A, 0x1302, 0xC02B]), o.server_hello(0xC02B)]))
    assert tls[[f.TLS_VERSION, f.TLS_CIPHER_COUNT, f.TLS_CHOSEN]].tolist() == [0x303, 2, 0xC02B]
    http = values(connection([b"POST /login HTTP/1.0\r\n\r\n", b"HTTP/1.0 403 No\r\n"]))
    assert http[[f.HTTP_PATH, f.HTTP_VERSION, f.HTTP_STATUS]].tolist() == [6, ord("0"), 403]


def test_a_later_fragment_is_not_read_as_a_payloads_start():
    found = values(fragments(udp_segment(b"a" * 100, 40000, 999), 64))
    assert found[[f.LEAD, f.COLUMNS + f.LEAD]].tolist() == [ord("x"), MISSING]


@pytest.mark.parametrize("ends", [{}, {"src": "2001:db8::1", "dest": "2001:db8::2"}])
def test_the_papers_bytes_have_no_addresses_and_a_padded_udp_header(ends):
    frames = [udp(b"x" * 2000, **ends), udp(b"yz", reply=True, **ends)]
    first, last = (8, 40) if ends else (12, 20)
    rows = raw.encode(heads_of(frames)).reshape(8, 1600)
    for row, frame in zip(rows, frames, strict=False):
        header = frame[:first] + bytes(last - first) + frame[last : last + 8] + bytes(12)
        assert row.tobytes() == (header + frame[last + 8 :]).ljust(1600, b"\0")[:1600]
    assert not rows[2:].any()
    segment = tcp("A", b"hello", **ends)
    assert raw.encode(heads_of([segment]))[0, last : len(segment)].tobytes() == segment[last:]
