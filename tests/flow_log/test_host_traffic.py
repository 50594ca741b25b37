from oddflow.addresses import HomeNet
from oddflow.host_traffic import host_totals, over_time, peers_of
from tests.flow_log.traffic import START, records

HOST = "10.0.0.1"
FLOWS = [
    (HOST, "198.51.100.1", 443, "a.example.com", "tls", True, 100, 1000, 0, 1),
    (HOST, "198.51.100.2", 443, "b.example.com", "tls", True, 300, 3000, 10, 25),
    (HOST, "10.0.0.53", 53, "example.com", "dns", True, 60, 90, -10, 10),
    (HOST, "10.0.0.99", 22, None, None, False, 40, 0, 35, 0),
    (HOST, "224.0.0.251", 5353, None, None, False, 20, 0, 35, 0),
    ("10.0.0.2", HOST, 80, "intranet.example.com", "http", True, 7, 700, 35, 0),
]
NAMES = "src_ip dest_ip dest_port name app_proto answered bytes_toserver bytes_toclient at lasts"
flows = records(
    **dict(zip(NAMES.split(), map(list, zip(*FLOWS, strict=True)), strict=True))
).records


def test_a_host_is_an_address_at_home_that_has_spoken():
    assert host_totals(flows, HomeNet()).sort("ip").rows() == [
        (HOST, 6, 1220, 4097),
        ("10.0.0.2", 1, 7, 700),
        ("10.0.0.53", 1, 90, 60),
    ]


def test_a_server_counts_by_its_domain_but_a_resolver_or_a_client_does_not():
    peers = peers_of(HOST, flows).select("ip", "name", "opened", "services", "bytes_sent")
    assert peers.head(3).rows() == [
        (None, "example.com", True, ["TCP 443"], 400),
        ("10.0.0.2", None, False, ["TCP 80"], 700),
        ("10.0.0.53", None, True, ["TCP 53"], 60),
    ]


def test_a_long_flows_bytes_are_spread_over_its_time():
    steps = over_time(HOST, flows, START * 10**9, 10**10, 4)
    assert steps["flows"].to_list() == [1, 1, 0, 3]
    assert steps["bytes_sent"].to_list() == [130, 100, 100, 860]
