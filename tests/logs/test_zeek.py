import pytest

from tests.logs.writing import CLIENT, RESOLVER, SERVER, START, conn, json_log, line, read, tsv

both_forms = pytest.mark.parametrize("write", [tsv, json_log])


@both_forms
def test_a_connection_is_one_record(write):
    (record,) = read(write([conn("CcH8zVkCER7UopU1j", 0.000123, service="ssl", vlan=7)])).to_dicts()
    start = START * 10**9 + 123_000
    assert {name: value for name, value in record.items() if value is not None} == {
        "time_ns": start + 1_500_000_000, "flow_id": 1288868086306285, "part": 0,
        "state": "closed", "start_ns": start, "end_ns": start + 1_500_000_000, "proto": 6,
        "src_ip": CLIENT, "src_port": 40000, "dest_ip": SERVER, "dest_port": 443,
        "answered": True, "midstream": False, "pkts_toserver": 6, "pkts_toclient": 5,
        "bytes_toserver": 700, "bytes_toclient": 4000, "vlan": 7, "app_proto": "tls",
    }  # fmt: skip


def test_flow_ids_differ_and_depend_on_the_uid_alone():
    uids = [f"C{number}" for number in range(3000)] + [f"{'C' * 30}{n}" for n in range(3000)]
    ids = read(tsv([conn(uid) for uid in uids]))["flow_id"]
    assert ids.n_unique() == len(uids) and ids.max() < 2**53
    assert read(json_log([conn("C0")]))["flow_id"][0] == ids[0]


def test_how_a_connection_began_and_ended():
    cases = [  # state, history, replies -> state, answered, midstream
        ("S0", "S", 0, "timeout", False, False),
        ("REJ", "Sr", 1, "reset", False, False),
        ("RSTR", "ShADr", 2, "reset", True, False),
        ("OTH", "DadA", 2, "timeout", True, True),
        ("SF", "DdFf", 2, "closed", True, True),
        ("SHR", "^hf", 2, "timeout", True, False),
        ("REJ", None, 1, "reset", False, False),
        ("OTH", None, 1, "timeout", True, True),
    ]
    rows = [conn(conn_state=case[0], history=case[1], resp_pkts=case[2]) for case in cases]
    got = read(tsv(rows)).select("state", "answered", "midstream").rows()
    assert got == [case[3:] for case in cases]


def test_icmp_and_other_protocols():
    icmp = {"proto": "icmp", "conn_state": "OTH", "history": None}
    rows = [
        conn(**icmp, port=3) | {"id.orig_p": 3},
        conn(**icmp, port=129, client="FE80:0::1", server="ff02::1") | {"id.orig_p": 128},
        conn(proto="unknown_transport", ip_proto=50),
    ]
    assert read(tsv(rows)).select("proto", "src_ip", "src_port", "dest_port").rows() == [
        (1, CLIENT, 3, 3), (58, "fe80::1", 128, 0), (50, CLIENT, 0, 0),
    ]  # fmt: skip


def test_services_are_in_suricatas_words():
    words = {"ssl,smtp": "smtp", "quic,ssl": "quic", "gssapi,smb,dce_rpc,krb": "smb"}
    words |= {"krb_tcp": "krb5", "-http,ssl": "tls", "-ssl": None, "ntlm,dce_rpc": "dcerpc"}
    rows = [conn(service=service) for service in words]
    rows += [conn(service="dns", port=port) for port in (53, 137, 5353)]
    assert read(tsv(rows))["app_proto"].to_list() == [*words.values(), "dns", None, "mdns"]


def lookup(uid, at, name, answers, client=CLIENT, rcode=0):
    return line(uid, at, client, RESOLVER, 53, query=name, rcode=rcode, answers=answers)


@both_forms
def test_names_come_from_the_other_logs_in_any_order_or_in_one_stream(write):
    dns = {"server": RESOLVER, "port": 53, "proto": "udp", "service": "dns"}
    flows = [conn("early", -9), conn("ask", 0, **dns), conn("gone", 1, **dns), conn("tls", 2)]
    flows += [
        conn("quic", 3),
        conn("web", 4),
        conn("own", 20),
        conn("other", 21, client="10.0.0.6"),
    ]
    flows += [conn("lease", 22, server=RESOLVER), conn("unlogged", 23, **dns)]
    lookups = [
        lookup("ask", 0, "WWW.Example.com", ["cdn.example.net", SERVER]),
        lookup("gone", 1, "gone.example", None, rcode=3),
        lookup("x", 10, "shared.example", [SERVER], client="10.0.0.7"),
        lookup("y", 11, "resolver.example", [RESOLVER]),
    ]
    lease = {"mac": "AA:00:00:00:00:01", "host_name": "Laptop", "assigned_addr": CLIENT}
    logs = [
        write(flows),
        write(lookups, "dns"),
        write([line("tls", 2, server_name="Tls.example", ja4="t13d")], "ssl"),
        write([line("quic", 3, server_name="quic.example", history="Ii")], "quic"),
        write([line("web", 4 + n, host=f"web{n}.example:8080", uri="/") for n in (0, 1)], "http"),
        write([{"ts": START + 22, "uids": ["z", "lease"], **lease}], "dhcp"),
        write([line("tls", 2, name="bad_TCP_checksum")], "weird"),
    ]
    records = read(*logs)
    assert records["name"].to_list() == [
        None, "www.example.com", "gone.example", "tls.example", "quic.example", "web0.example",
        "www.example.com", "shared.example", "resolver.example", None,
    ]  # fmt: skip
    assert records["dns_rcode"].to_list()[:4] == [None, 0, 3, None]
    assert records["ja4"][3] == "t13d"
    leases = records.select("lease_ip", "lease_mac", "lease_name")
    assert (
        leases.drop_nulls().rows() == [leases.row(8)] == [(CLIENT, lease["mac"].lower(), "laptop")]
    )
    assert read(b"".join(logs[::-1])).equals(records)
