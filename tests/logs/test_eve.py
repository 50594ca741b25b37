import pytest

from tests.logs.writing import CLIENT, RESOLVER, SERVER, conn, event, flow, json_log, read, tsv

ASKED = {"dest_ip": RESOLVER, "dest_port": 53, "proto": "UDP"}


def test_a_flow_event_gives_the_record_that_zeeks_line_gives():
    others = [event("alert", body={"signature": "x"}, flow={"start": "soon"}), event("stats")]
    records = read(json_log([*others, flow(2**52 + 1, app_proto="tls", vlan=[7, 8])]))
    assert records["flow_id"].to_list() == [2**52 + 1]
    zeeks = read(tsv([conn(service="ssl", vlan=7, inner_vlan=8)]))
    assert records.drop("flow_id").equals(zeeks.drop("flow_id"))


def test_how_a_flow_began_and_ended():
    flows = [
        flow(flags=("02", "00"), replies=0, app_proto="failed"),
        flow(flags=("02", "14"), replies=1),
        flow(flags=("1a", "1e")),
        flow(flags=("00", "00"), reason="shutdown"),
        flow(flags=None, proto="UDP", reason="forced"),
    ]
    assert read(json_log(flows)).select("state", "answered", "midstream", "app_proto").rows() == [
        ("timeout", False, False, None),
        ("reset", False, False, None),
        ("reset", True, False, None),
        ("end_of_input", True, True, None),
        ("evicted", True, False, None),
    ]


def test_icmp_and_addresses_written_in_full():
    ends = {
        "src_ip": "fe80:0000:0000:0000:0000:0000:0000:0001",
        "src_port": None,
        "dest_port": None,
    }
    ping = flow(flags=None, proto="IPv6-ICMP", icmp_type=1, icmp_code=4, **ends)
    got = read(json_log([ping])).select("proto", "src_ip", "src_port", "dest_port")
    assert got.rows() == [(58, "fe80::1", 1, 4)]


NAME, ANSWER = {"rrname": "A.example"}, {"rrname": "cdn.example", "rdata": SERVER}


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ({"type": "query", **NAME}, {"type": "answer", **NAME, "rdata": SERVER}),
        ({"type": "query", **NAME}, {"type": "answer", **NAME, "answers": [{"ttl": 1}, ANSWER]}),
        ({"type": "query", **NAME}, {"type": "answer", **NAME, "grouped": {"A": [SERVER]}}),
        (
            {"type": "request", "queries": [NAME], "rcode": "NOERROR"},
            {"type": "response", "queries": [NAME], "answers": [ANSWER]},
        ),
    ],
)
def test_every_version_of_the_dns_event(question, reply):
    reply = reply | {"rcode": "REFUSED"}
    events = [event("dns", 1, 0, question, **ASKED), event("dns", 1, 0.1, reply, **ASKED)]
    records = read(json_log([*events, flow(2, 1), flow(1, flags=None, app_proto="dns", **ASKED)]))
    assert records.select("name", "dns_rcode").rows() == [("a.example", 5), ("a.example", None)]


def test_names_and_leases():
    lease = {"assigned_ip": CLIENT, "client_ip": "0.0.0.0", "client_mac": "aa:00:00:00:00:01"}
    events = [
        event("tls", 1, body={"sni": "tls.example", "ja4": "t13d"}),
        event("quic", 2, body={"sni": "quic.example"}),
        event("http", 3, body={"hostname": "[2001:db8::1]:80"}),
        event("dhcp", 4, body=lease),
    ]
    records = read(json_log([*events, *(flow(number, number) for number in range(1, 5))]))
    assert records.select("name", "ja4", "lease_ip").rows() == [
        ("tls.example", "t13d", None),
        ("quic.example", None, None),
        ("2001:db8::1", None, None),
        (None, None, CLIENT),
    ]


@pytest.mark.parametrize("tags", [[10], ["10"], [10.0]])
def test_a_vlan_in_any_spelling(tags):
    assert read(json_log([flow(vlan=tags)]))["vlan"].to_list() == [10]
