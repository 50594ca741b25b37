import json
import os
import random
import subprocess
import sys
from itertools import permutations

import polars as pl
import pytest

from oddflow.traffic.heads import Heads
from oddflow.traffic.names import reassembly, text
from oddflow.traffic.names.namer import with_labels
from oddflow.traffic.names.protocols import APP_PROTOS
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests import openings as o
from tests import packets
from tests.conftest import ROOT
from tests.packets import CLIENT, SERVER
from tests.traffic.shorthand import connection, pcap, tcp, udp

NAME, OTHER, RESOLVER = b"www.example.com", "10.0.0.6", "10.0.0.53"


def last_records(*chunks, **options):
    """Each flow's last record, in the order in which the flows began. Its head must agree."""
    stream = FlowStream(TrafficOptions(records=True, **options))
    heads = [heads for chunk in chunks for heads in stream.feed(chunk)]
    heads = Heads.concat([*heads, *stream.finish()])
    records = stream.take_records().filter(pl.col("state") != "open").sort("start_ns")
    by_id = {record["flow_id"]: record for record in records.to_dicts()}
    for flow in heads.flows:
        record = by_id[flow["flow_id"]]
        assert APP_PROTOS[flow["app_proto"]] in (None, record["app_proto"])
        assert not flow["own_name"] or flow["name"].decode() == record["name"]
        assert flow["ja4"].decode() in ("", record["ja4"])
    return list(by_id.values())


def column(frames, name="name", **options):
    return [record[name] for record in last_records(pcap(frames), **options)]


def only(frames, *names):
    [record] = last_records(pcap(frames))
    return tuple(record[name] for name in names or ("app_proto", "name"))


def lookup(name, *answers, client=CLIENT, **fields):
    ends = {"src": client, "dest": RESOLVER}
    return [
        udp(o.dns_query(name), **ends),
        udp(o.dns_reply(name, *answers, **fields), reply=True, **ends),
    ]


def quic(*datagrams):
    return [udp(datagram, dport=443) for datagram in datagrams]


@pytest.mark.parametrize(
    ("app_proto", "build", "port", "opening"),
    [
        ("ssh", tcp, 2222, b"SSH-2.0-OpenSSH_9.2\r\n"),
        ("smb", tcp, 445, b"\0\0\0\x44\xfeSMB" + bytes(64)),
        ("smb", tcp, 139, b"\x81\0\0\x44 CKFDENECFDEFFCFG"),
        ("rdp", tcp, 3390, b"\3\0\0\x2a\x25\xe0\0\0\0\0\0Cookie: mstshash=ann\r\n"),
        (None, tcp, 102, b"\3\0\0\x16\x11\xe0\0\0\0\1\0\xc0\1\x0a\xc1\2\1\0\xc2\2\1\2"),  # S7
        ("krb5", udp, 88, b"\x6a\x81\xa0\x30\x81\x9d\xa1\3\2\1\5\xa2\3\2\1\x0a"),
        ("krb5", tcp, 88, b"\0\0\1\x04\x6c\x82\1\0\x30\x81\xfd\xa1\3\2\1\5\xa2\3\2\1\x0c"),
        ("ntp", udp, 123, b"\xe3\0\6\xec" + bytes(44)),
        (None, udp, 443, b"\x63\2\6\0" + bytes(range(200))),
        ("dhcp", udp, 67, o.dhcp(1)),
        ("mqtt", tcp, 1884, b"\x10\x0e\0\4MQTT\4\2\0\x3c\0\2id"),
        ("modbus", tcp, 5020, b"\x16\x03\0\0\0\6\1\3\0\0\0\x0a"),
        ("snmp", udp, 161, b"\x30\x26\2\1\1\4\6public\xa0\x19"),
        ("ldap", tcp, 389, b"\x30\x0c\2\1\1\x60\7\2\1\3\4\0\x80\0"),
        ("smtp", tcp, 2525, b"EHLO a.example\r\n"),
        ("mdns", udp, 5353, o.dns_query(b"_ipp._tcp.local", 12, 0)),
        ("dns", udp, 5300, o.dns_query(NAME)),
        (None, udp, 137, o.dns_query(b"A" * 32, 32)),
        (None, udp, 53, b"not a question at all"),
        (None, tcp, 2775, b"\0\0\0\x28\0\0\0\2\0\0\0\0\0\0\0\1user\0word\0\0\x34\0\0\0"),  # SMPP
        (None, tcp, 554, b"OPTIONS /camera RTSP/1.0\r\n\r\n"),
    ],
)
def test_a_protocol_is_known_by_its_opening(app_proto, build, port, opening):
    frames = connection([opening], dport=port) if build is tcp else [udp(opening, dport=port)]
    assert column(frames, "app_proto") == [app_proto]


@pytest.mark.parametrize("ident", [0x1603, 0x1703, 0x4745, 0xC000, 0x2302, 0x3005])
def test_dns_is_dns_whatever_its_id(ident):
    frames = [udp(o.dns_reply(NAME, SERVER, rcode=3, ident=ident), reply=True)]
    assert only(frames, "app_proto", "name", "dns_rcode") == ("dns", NAME.decode(), 3)


@pytest.mark.parametrize(
    ("host", "name"),
    [
        (b"Host: WWW.Example.com.:8080", "www.example.com"),
        (b"hOST:\t a.example ", "a.example"),
        (b"Host: [2001:db8::10]:80", "2001:db8::10"),
        (b"X-Host: a.example\r\n\r\nHost: in.the.body", None),
        (b"Host: \x1b[2J\xff\\\0\xc3\x89", r"\x1b[2j\xff\x5c\x00\xc3\x89"),
        (b"Host: " + b"a" * 999 + b".example", "a" * 245 + ".example"),
    ],
)
def test_an_http_host_is_safe_text_without_its_port(host, name):
    request = b"GET /" + b"a" * 3000 + b" HTTP/1.1\r\n" + host + b"\r\n\r\n"
    assert only(o.segments(o.cut(request, 1460))) == ("http", name)


def test_a_dns_label_cannot_pose_as_two():
    query = o.dns_query(b"bank-com.evil").replace(b"-", b".")
    assert column([udp(query)]) == [r"bank\x2ecom.evil"]
    longest = column([udp(o.dns_query(b".".join([b"\xff" * 60] * 4) + b".evil"))])[0]
    assert len(longest) == text.MAX_NAME and longest.endswith(r"\xff.evil")


@pytest.mark.parametrize(
    ("app_proto", "port", "stream"),
    [
        ("tls", 443, o.client_hello(NAME)),
        ("tls", 443, o.records(o.hello([o.server_name(NAME)]), 20)),
        ("http", 80, b"GET / HTTP/1.1\r\nHost: " + NAME + b"\r\n\r\n"),
        ("dns", 53, o.sized(o.dns_query(NAME))),
    ],
)
def test_a_segment_may_end_anywhere(app_proto, port, stream):
    frames = []
    for at in range(1, len(stream)):
        pieces = o.cut(stream, [at])
        frames += o.segments(pieces, port=2000 + at, dest_port=port, start=2**32 - 20)
        frames += o.segments(pieces[::-1], port=4000 + at, dest_port=port)
    found = [(record["app_proto"], record["name"]) for record in last_records(pcap(frames))]
    assert found == [(app_proto, NAME.decode())] * (2 * len(stream) - 2)


def test_a_hello_is_joined_in_any_order_with_repeats_and_overlaps():
    rng, frames = random.Random(0), []
    for number, order in enumerate(permutations(range(4))):
        stream = o.records(o.browser_hello(NAME, rng))
        pieces = o.cut(stream, sorted(rng.sample(range(1, len(stream)), 3)))
        pieces = [pieces[order[0]], (300, stream[300:900]), *(pieces[at] for at in order)]
        frames += o.segments(pieces, port=2000 + number)
    capture = pcap(frames)
    whole = last_records(capture)
    assert {(record["name"], record["ja4"]) for record in whole} == {
        (NAME.decode(), whole[0]["ja4"])
    }
    assert whole[0]["ja4"].startswith("t13d0206h2_")
    assert last_records(*(piece for _, piece in o.cut(capture, 97))) == whole


def test_a_hello_is_read_after_starttls_and_in_midstream():
    talk = [b"EHLO a.example\r\n", b"250 STARTTLS\r\n", b"STARTTLS\r\n", b"220 go\r\n"]
    assert only(connection([*talk, o.client_hello(NAME)], dport=25)) == ("smtp", NAME.decode())
    pieces = o.cut(o.records(o.browser_hello(NAME, random.Random(0))), 700)
    assert only(o.segments(pieces)[3:]) == ("tls", NAME.decode())


def test_a_hello_that_was_cut_short_has_no_fingerprint_and_no_half_name():
    stream = o.records(o.hello([o.server_name(NAME), (21, bytes(200))]))
    end = stream.index(NAME) + len(NAME)
    for snap, name in ((40 + end, NAME.decode()), (39 + end, None)):
        [record] = last_records(pcap(o.segments([(0, stream)]), snap=snap))
        assert (record["app_proto"], record["name"], record["ja4"]) == ("tls", name, None)


def test_a_packet_cut_within_its_header_has_no_payload():
    frames = connection([o.client_hello(NAME)] * 4, dport=443)
    for snap in (35, 39):
        assert last_records(pcap(frames, snap=snap))[0]["app_proto"] is None


def test_unfinished_hellos_give_way_to_newer_ones():
    first, second = o.cut(o.client_hello(NAME), [50])

    def named_after(others):
        flood = [o.segments([first], port=2000 + number)[3] for number in range(others)]
        frames = o.segments([first, second], port=60000)
        return column([*frames[:4], *flood, frames[4]])[0]

    assert named_after(reassembly.MAX_BUFFERS - 1) == NAME.decode()
    assert named_after(reassembly.MAX_BUFFERS) is None


# The worked example of JA4's specification.
CIPHERS = "1301,1302,1303,c02b,c02f,c02c,c030,cca9,cca8,c013,c014,009c,009d,002f,0035"
EXTENSIONS = "001b,0000,0033,0010,4469,0017,002d,000d,0005,0023,0012,002b,ff01,000b,000a,0015"
SIGNATURES = "0403,0804,0401,0503,0805,0501,0806,0601"


def example_hello(alpn=b"h2", signatures=SIGNATURES, ciphers=CIPHERS, extensions=EXTENSIONS):
    def values(listed):
        return [0x1A1A, *(int(value, 16) for value in listed.split(",") if value)]

    bodies = {
        0: o.server_name(NAME)[1],
        13: o.sized(o.shorts(values(signatures))),
        16: o.sized(o.sized(alpn, 1) + o.sized(b"http/1.1", 1)),
        43: o.sized(o.shorts([0xFAFA, 0x303, 0x304]), 1),
    }
    return o.hello([(kind, bodies.get(kind, b"")) for kind in values(extensions)], values(ciphers))


def test_ja4_agrees_with_its_specification():
    expected = {
        example_hello(): "t13d1516h2_8daaf6152771_e5627efa2ab1",
        example_hello(signatures=""): "t13d1516h2_8daaf6152771_6d807ffa2a79",
        example_hello(ciphers="", extensions=""): "t12i000000_000000000000_000000000000",
    }
    protocols = {"687474702f312e31": "h1", "ab": "ab", "abcd": "ad", "30ab": "3b", "": "00"}
    for alpn, ends in (protocols | {"3031abcd": "3d", "30abcd31": "01"}).items():
        expected[example_hello(bytes.fromhex(alpn))] = f"t13d1516{ends}_8daaf6152771_e5627efa2ab1"
    frames = [
        frame
        for number, message in enumerate(expected)
        for frame in o.segments([(0, o.records(message))], port=2000 + number)
    ]
    frames += quic(o.initial(o.crypto_frames([(0, example_hello())]), b"12345678"))
    assert column(frames, "ja4") == [*expected.values(), "q13d1516h2_8daaf6152771_e5627efa2ab1"]


@pytest.mark.parametrize("version", [o.QUIC_1, o.QUIC_2])
def test_a_quic_hello_is_joined_from_shuffled_frames(version):
    first, second = o.browser_initials(NAME, random.Random(version), version)
    damaged = first[:21] + bytes([first[21] ^ 1]) + first[22:]
    for datagrams in ([first, second], [second, damaged, second, first], [first + second]):
        assert only(quic(*datagrams)) == ("quic", NAME.decode())
    assert only(quic(damaged, second), "app_proto", "ja4") == ("quic", None)


def test_quic_keys_change_with_a_retry_and_not_with_the_servers_connection_id():
    message = o.hello([(21, bytes(500)), o.server_name(NAME)])
    start, end = (o.crypto_frames([piece]) for piece in o.cut(message, [300]))
    ack = bytes.fromhex("03 05 00 01 00 01 02 000000")
    frames = quic(
        o.initial(start, b"original"),
        o.initial(start, b"from a retry", 1, token=b"t" * 70),
        o.initial(ack + end, b"the server's", 2, token=b"t" * 70, first_id=b"from a retry"),
    )
    assert only(frames) == ("quic", NAME.decode())


def test_a_flow_with_no_name_gets_the_one_that_its_client_looked_up():
    six = {"src": "2001:db8::1", "dest": "2001:db8::2"}
    frames = [
        tcp("S", sport=1),
        *lookup(
            b"mine.example", b"a.cdn.example", b"b.cdn.example", "10.9.9.9", SERVER, six["dest"]
        ),
        *lookup(b"theirs.example", SERVER, client=OTHER),
        *lookup(b"refused.example", SERVER, rcode=5),
        tcp("S", sport=2),
        tcp("S", sport=3, src="10.0.0.7"),
        tcp("S", sport=4, **six),
        *connection([o.client_hello(NAME)], sport=5),
        udp(o.dns_query(b"."), sport=6),
        (20 * 3600, tcp("S", sport=7)),
        (40 * 3600, tcp("S", sport=8)),
        (40 * 3600 + 1, tcp("S", sport=9, src=OTHER)),
    ]
    names = {record["src_port"]: record["name"] for record in last_records(pcap(frames))}
    mine, theirs = "mine.example", "theirs.example"
    expected = [None, mine, theirs, mine, NAME.decode(), None, mine, mine, None]
    assert [names[port] for port in range(1, 10)] == expected


def test_an_answer_over_tcp_counts_even_apart_from_its_length():
    reply = o.sized(o.dns_reply(NAME, OTHER))
    frames = connection([o.sized(o.dns_query(NAME)), reply[:2], b"", reply[2:]], dport=53)
    assert column([*frames, tcp("S", dest=OTHER)]) == [NAME.decode()] * 2


def test_names_take_no_more_memory_as_flows_pass():
    stream, used = FlowStream(TrafficOptions(max_flows=50)), []
    list(stream.feed(pcap([])))
    for turn in range(3):
        names = [b"%d.%d.%s" % (turn, number, b"long." * 30) for number in range(300)]
        list(stream.feed(pcap([frame for name in names for frame in lookup(name, SERVER)])[24:]))
        used.append(stream._table._namer._state["cells_made"])
    assert used[0] == used[-1] < 200


@pytest.mark.parametrize(
    ("messages", "lease"),
    [
        ([o.dhcp(1, [(12, b"Ann's-PC\0")]), o.dhcp(2, given=OTHER)], (None, "ann's-pc")),
        ([o.dhcp(3, [(50, bytes([10, 0, 0, 6])), (81, b"\5\0\0\2pc\4corp\0")])], (OTHER, "pc")),
        ([o.dhcp(3, [(50, bytes([10, 0, 0, 6]))]), o.dhcp(6)], (None, None)),
        ([o.dhcp(3, held=CLIENT), o.dhcp(5, given=OTHER)], (OTHER, None)),
    ],
)
def test_a_dhcp_lease(messages, lease):
    frames = [udp(message, 68, 67, reply=message[0] == 2) for message in messages]
    found = only(frames, "lease_ip", "lease_name", "lease_mac", "name", "ja4")
    assert found == (*lease, o.MAC.hex(":"), None, None)


def test_heads_that_were_stored_without_labels_get_them():
    frames = [*lookup(NAME), *o.segments(o.cut(o.client_hello(NAME), 40)), udp(bytes(9), dport=9)]
    heads = packets.heads_of(frames)
    blank = heads.flows.copy()
    blank[["app_proto", "own_name", "name", "ja4"]] = (0, 0, b"", b"")
    assert heads.flows["own_name"].sum() == 2
    assert (with_labels(Heads(blank, heads.packets, heads.data)).flows == heads.flows).all()


def test_public_captures_have_their_names(shared):
    for entry in json.loads((shared / "names/manifest.json").read_text()):
        records = last_records((shared / "names" / entry["file"]).read_bytes())
        assert {record["name"] for record in records if record["ja4"]} == set(entry["names"])


@pytest.mark.parametrize("capture", ["captures/ethernet-browsing.pcap", "captures/ppp-quic.pcap"])
def test_names_agree_with_tshark(shared, program, capture):
    fields = ["dns.qry.name", "tls.handshake.extensions_server_name", "http.host"]
    command = [program("tshark"), "-r", shared / capture, "-Tfields", *(f"-e{f}" for f in fields)]
    expected = set(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )
    names = {record["name"] for record in last_records((shared / capture).read_bytes())}
    assert expected and names - {None} == {name.lower() for name in expected}


def test_damaged_openings_are_read_within_bounds():
    """In a process of its own, because numba reads NUMBA_BOUNDSCHECK once."""
    command = [sys.executable, "-m", "tests.traffic.fuzz_openings"]
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    run = subprocess.run(command, cwd=ROOT, env=checked, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 500  # so most damage leaves a message that the parsers go into
