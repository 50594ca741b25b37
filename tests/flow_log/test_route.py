import pytest

from oddflow.service.bus import Message, Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import encode
from tests.flow_log.test_log import scored
from tests.flow_log.traffic import records
from tests.service.doubles import gateway_on
from tests.service.processes import wait_until

HOSTILE = "'; drop table x; --%_\\<b>.test"
FLOWS = [
    (1, "10.0.0.1", 40_001, "198.51.100.1", 443, 6, "example.com", 0, 1),
    (2, "10.0.0.10", 40_002, "10.0.0.1", 53, 17, "www.example.com", 10, 1),
    (3, "10.0.1.1", 53, "198.51.100.1", 80, 6, "notexample.com", 20, 3600),
    (4, "2001:db8::1", 40_004, "2001:db8::2", 443, 6, "xn--bcher-kva.example", 30, 1),
    (5, "10.0.0.2", 8, "10.0.0.2", 0, 1, None, 40, 1),
    (1066, "a00:1::", 40_006, "::ffff:10.0.0.1", 22, 6, HOSTILE, 50, 1),
]
COLUMNS = "flow_id src_ip src_port dest_ip dest_port proto name at lasts"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    bus = MemoryBus()
    with gateway_on(bus, tmp_path_factory.mktemp("state")) as front:
        columns = dict(zip(COLUMNS.split(), map(list, zip(*FLOWS, strict=True)), strict=True))
        for batch in (scored(1066), records(**columns)):
            bus.put(Queue.MONITOR, Message(batch.batch_id, "", encode(batch)))
        wait_until(lambda: front.http.get("/flows").json()["total"] == len(FLOWS), 60)
        yield front.http


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ({}, [1066, 5, 4, 3, 2, 1]),
        ({"ip": "", "name": " ", "since": ""}, [1066, 5, 4, 3, 2, 1]),
        ({"ip": "10.0.0.1"}, [2, 1]),
        ({"ip": "10.0.0.2"}, [5]),
        ({"ip": " 10.0.0.77/24 "}, [5, 2, 1]),
        ({"ip": "2001:DB8:0::2"}, [4]),
        ({"ip": "10.0.0.1", "peer": "10.0.0.0/8"}, [2]),
        ({"peer": "198.51.100.1"}, [3, 1]),
        ({"name": "example.com"}, [2, 1]),
        ({"name": "*.WWW.Example[.]com."}, [2]),
        ({"name": "bücher.example"}, [4]),
        ({"name": "%"}, []),
        ({"name": HOSTILE}, [1066]),
        ({"port": 53}, [3, 2]),
        ({"port": 8}, []),
        ({"since": "2027-01-15 08:30"}, [3]),
        ({"since": "2027-01-15T09:00:11+01:00", "until": "2027-01-15T08:00:30Z"}, [4, 3, 2]),
        ({"until": "1900-01-01"}, []),
        ({"ip": "10.0.0.1", "port": 443, "name": "com"}, [1]),
    ],
)
def test_a_search_finds_exactly_its_flows(http, query, ids):
    found = http.get("/flows", params=query).raise_for_status().json()
    assert ([flow["flow_id"] for flow in found["flows"]], found["total"]) == (ids, len(ids))


def test_a_flow_has_its_name_sizes_and_scores(http):
    found = http.get("/flows?limit=1").json()
    [flow] = found["flows"]
    assert found["total"] == len(FLOWS) == http.get("/flows?limit=0").json()["total"]
    wanted = {"name": HOSTILE, "duration": 1, "bytes_toclient": 4000, "score": 6.6}
    wanted |= {"anomalous": True, "sensor": "eth1"}
    assert {name: flow[name] for name in wanted} == wanted
    assert flow["scores"]["freeup"] == 3.3


@pytest.mark.parametrize(
    "query", ["src_ip=10.0.0.1", "ip=10.0.0", "port=65536", "since=soon", "name=.", "limit=100001"]
)
def test_a_bad_search_is_refused_by_name(http, query):
    reply = http.get(f"/flows?{query}")
    assert reply.status_code == 422 and query.split("=")[0] in reply.json()["detail"]
