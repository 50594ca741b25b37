"""Each attack alerts under its own name, and each harmless change does not."""

import numpy as np
import polars as pl
import pytest

from oddflow.behaviour.domains import registered_domains
from oddflow.incidents.engine import Knowledge
from oddflow.traffic.protocols import ICMP, TCP, UDP
from tests.behaviour.flows import HOUR, beats, evenly, flows, hunted, learn, together
from tests.behaviour.site import (
    ADMIN,
    BACKUP,
    FILES,
    NOON,
    OUTSIDE,
    SITES,
    WS,
    baseline,
    known,
    lease,
    lookups,
    scan,
    tls,
    tunnel,
    upload,
    work,
)

HOST, RNG = WS[4], np.random.default_rng(0)
GENERATED = ["".join(RNG.choice(list("bcdfgkpqxz"), 12)) + ".com" for _ in range(60)]
EIGHT = "203.0.113.0", RNG.integers(8, size=60)
STRANGERS = "64.0.0.0", RNG.integers(1 << 28, size=2000)


def pings(number, size):
    counts = {"pkts_toserver": number, "pkts_toclient": number}
    sizes = {"bytes_toserver": number * size, "bytes_toclient": number * size}
    return flows([NOON], HOST, OUTSIDE, 8, ICMP, seconds=6 * HOUR, **counts, **sizes)


ATTACKS = {
    "data in pings": (pings(40_000, 1400), "upload", "sent 56 MB over ICMP"),
    "scan": (scan(HOST, range(1, 301)), "fan_out", "ws4 (10.0.1.4) scanned 300 TCP ports of"),
    "slow scan": (scan(HOST, range(1, 81), seconds=3000), "fan_out", "scanned 80 TCP ports"),
    "block scan": (
        scan(HOST, np.arange(200) // 10 + 1, dest=("10.0.7.0", np.arange(200) % 10)),
        "fan_out",
        "several ports of several hosts",
    ),
    "spraying": (
        flows(evenly(120, 600, NOON), HOST, ("10.0.7.0", np.arange(120) % 40), 22),
        "guessing",
        "sessions with 40 hosts",
    ),
    "a server logs in to its client": (
        flows([NOON], FILES, HOST, 445, app_proto="smb"),
        "relationship",
        "that host had never served anything",
    ),
    "a file server is emptied": (
        flows([NOON], HOST, FILES, 445, app_proto="smb", seconds=50, bytes_toclient=5 * 10**9),
        "download",
        "fetched 5 GB over SMB",
    ),
    "a tunnel with short names": (
        lookups(NOON + RNG.uniform(0, 300, 1500), HOST, [f"{n:x}.c2.test" for n in range(1500)]),
        "dns_tunnel",
        "ever new names below c2.test",
    ),
    "sweep": (
        flows(evenly(254, 5, NOON), HOST, ("10.0.7.0", np.arange(254)), 8, ICMP, False),
        "fan_out",
        "swept 254 hosts on ICMP",
    ),
    "guessing": (
        flows(evenly(60, 90, NOON), HOST, FILES, 2222, app_proto="ssh"),
        "guessing",
        "is guessing passwords: it opened 60 short SSH",
    ),
    "flood": (
        flows(evenly(5000, 20, NOON), HOST, OUTSIDE, 80, answered=False),
        "rate",
        "flood of 5,000 connections",
    ),
    "flood in one flow": (
        flows([NOON], HOST, OUTSIDE, 80, UDP, False, seconds=100, pkts_toserver=10**6),
        "rate",
        "flood of 1,000,000 unanswered packets",
    ),
    "spoofed flood": (
        flows(evenly(2000, 4, NOON), STRANGERS, FILES, 445, answered=False),
        "rate",
        "10.0.0.3 was flooded from 2,000 sources",
    ),
    "the admin's server": (
        flows([NOON], HOST, BACKUP, 22, app_proto="ssh"),
        "relationship",
        "used SSH (TCP port 22) for the first time on 10.0.0.4; only 10.0.0.9 used that",
    ),
    "a stranger on the admin's server": (
        flows([NOON], "10.0.7.7", BACKUP, 22),
        "relationship",
        "10.0.7.7 used TCP port 22 for the first time",
    ),
    "guessing from outside": (
        flows(evenly(100, 300, NOON), OUTSIDE, BACKUP, 22),
        "guessing",
        "10.0.0.4 is a target of password guessing",
    ),
    "a flood of echo replies": (
        flows([NOON], OUTSIDE, FILES, 0, ICMP, False, seconds=60, pkts_toserver=3 * 10**6),
        "rate",
        "10.0.0.3 got a flood of 3,000,000",
    ),
    "three hosts beacon to one new domain": (
        together(*(tls(beats(RNG, 100, 60, 0.2, NOON), h, OUTSIDE, "c2.test") for h in WS[:3])),
        "beacon",
        "So did",
    ),
    "a workstation serves": (
        flows([NOON], HOST, WS[5], 5985),
        "relationship",
        "that host had never served anything",
    ),
    "a shell that was open already": (
        flows([NOON], HOST, WS[5], 4444, seconds=20, midstream=True),
        "relationship",
        "TCP port 4444",
    ),
    "upload": (
        upload(HOST),
        "upload",
        "sent 200 MB over TLS (TCP port 443) to up.example.net, which no host here had used",
    ),
    "upload in many flows": (
        tls(NOON + RNG.uniform(0, HOUR, 8), HOST, OUTSIDE, "up.example.net", bytes_toserver=3e7),
        "upload",
        "sent 240 MB",
    ),
    "long connection": (
        tls([NOON], HOST, OUTSIDE, "c2.test", seconds=3 * HOUR, pkts_toserver=900),
        "long_connection",
        "kept a long connection open for 3 h",
    ),
    "jittered beacon on eight addresses": (
        tls(beats(RNG, 60, 60, 0.3, NOON), HOST, EIGHT, "api.c2.test"),
        "beacon",
        "to api.c2.test, which no host here had used",
    ),
    "beacon inside a connection": (
        tls([NOON], HOST, OUTSIDE, "c2.test", seconds=900, bursts=180, burst_jitter=0.05),
        "beacon",
        "beaconed inside one connection about every 5 s",
    ),
    "chatty connection": (
        tls([NOON], HOST, OUTSIDE, "c2.test", seconds=400, bursts=200, burst_jitter=1.0),
        "beacon",
        "spoke 200 times",
    ),
    "calls to a dead server": (
        flows(NOON + RNG.uniform(0, 4 * HOUR, 600), HOST, OUTSIDE, 50, answered=False),
        "beacon",
        "100% unanswered",
    ),
    "a timer behind SYNs that are sent again": (
        together(
            *(
                flows(evenly(100, 8000, NOON + retry), HOST, OUTSIDE, 443, answered=False)
                for retry in (0, 7, 15, 32)
            )
        ),
        "beacon",
        "beaconed about every 80 s",
    ),
    "tunnel": (tunnel(HOST), "dns_tunnel", "150 lookups of ever new names below example.org"),
    "generated names": (
        lookups(NOON + RNG.uniform(0, 600, 60), HOST, GENERATED, dns_rcode=3),
        "dga",
        "looked up 60 domains",
    ),
}


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_is_one_alerted_incident_that_says_what_happened(name):
    records, detector, words = ATTACKS[name]
    [incident] = [each for each in hunted(known(), records).incidents if each.alerted]
    assert incident.detectors[0] == detector and words in incident.summary
    assert incident.technique and incident.next_steps
    assert {each["flow_id"] for each in incident.examples} <= set(records["flow_id"])


def retries(host):
    return flows(evenly(60, 300, NOON), host, FILES, 445, answered=False)


HARMLESS = {
    "another day": lambda: [work(host, NOON) for host in WS],
    "a poll moves to another address": lambda: [work(h, NOON, mail="192.0.2.7") for h in WS],
    "a new lease": lambda: [
        lease(NOON, "10.0.1.77", "02:00:00:00:00:04", "ws4"),
        work("10.0.1.77", NOON + 1),
    ],
    "hosts hammer a resolver that is down": lambda: [
        lookups(evenly(1500, 100, NOON), host, "mail.example", answered=False) for host in WS[:3]
    ],
    "a new device": lambda: [work("10.0.1.200", NOON)],
    "a new site": lambda: [tls(NOON + RNG.uniform(0, HOUR, 9), HOST, OUTSIDE, "www.new.test")],
    "all begin a new poll": lambda: [
        tls(beats(RNG, 100, 30, 0.01, NOON), host, OUTSIDE, "agent.test") for host in WS
    ],
    "a download": lambda: [
        tls([NOON], HOST, OUTSIDE, "get.test", bytes_toserver=3e7, bytes_toclient=2e9)
    ],
    "a video call": lambda: [
        flows(
            [NOON],
            HOST,
            OUTSIDE,
            443,
            seconds=HOUR,
            pkts_toserver=10**6,
            bytes_toserver=3e8,
            bytes_toclient=3e8,
        )
    ],
    "a CDN's generated names": lambda: [
        lookups(
            NOON + RNG.uniform(0, 600, 60), HOST, [n[:12] + ".cloudfront.net" for n in GENERATED]
        )
    ],
    "an idle connection with keep-alives": lambda: [
        tls([NOON], HOST, "198.51.100.0", next(iter(SITES)), seconds=HOUR, pkts_toserver=26)
    ],
    "a stream": lambda: [
        tls(
            [NOON], HOST, OUTSIDE, "tv.test", seconds=240, bursts=120, burst_jitter=0.01
        ).with_columns(bytes_toclient=pl.lit(10**8, pl.Int64))
    ],
    "a regular poll of a known site": lambda: [
        tls(beats(RNG, 40, 60, 0, NOON), HOST, "198.51.100.0", next(iter(SITES)))
    ],
    "connections that were open at the start": lambda: [
        flows([NOON], host, OUTSIDE, 443, seconds=300, midstream=True) for host in WS[:2]
    ],
    "a ping that was left running": lambda: [pings(100_000, 84)],
    "a first look at a clock": lambda: [flows([NOON], HOST, OUTSIDE, 123, UDP, app_proto="ntp")],
    "a server calls its client back": lambda: [flows([NOON], FILES, HOST, 40_123)],
    "a traceroute": lambda: [scan(HOST, range(33434, 33500), dest=OUTSIDE, proto=UDP)],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_gives_no_alert(name):
    assert not hunted(known(), *HARMLESS[name]()).alerts


@pytest.mark.parametrize("masters", [["10.1.0.100"], ["10.1.0.100", "10.1.0.101"]])
@pytest.mark.parametrize("port", [502, 4444])
def test_on_a_plant_network_a_controller_that_calls_another_alerts(port, masters):
    units = [f"10.1.0.{number}" for number in range(1, 7)]
    polls = (flows(evenly(80, 800), master, unit, 502) for master in masters for unit in units)
    plant = learn(together(*polls))
    [incident] = hunted(plant, flows([NOON], units[0], units[1], port)).incidents
    assert incident.alerted and "new_device" not in incident.detectors


@pytest.mark.parametrize("proto", [TCP, UDP])
def test_a_renumbered_poller_is_no_sweep(proto):
    def polls(start, poller):
        return flows(
            evenly(800, 600, start), poller, ("10.1.0.1", np.arange(800) % 100), 161, proto
        )

    assert not hunted(learn(polls(0, "10.0.0.4")), polls(NOON, "10.0.0.44")).alerts


def test_a_scan_of_all_ports_is_no_flood():
    [incident] = hunted(known(), scan(HOST, range(1, 65536, 3))).incidents
    assert incident.detectors[0] == "fan_out" and "rate" not in incident.detectors
    assert "block_scan" not in {each.kind for each in incident.evidence}


def test_a_service_that_is_down_is_one_low_incident():
    found = hunted(known(), *map(retries, WS))
    [incident] = found.incidents
    assert "TCP port 445 of 10.0.0.3 seems to be down" in incident.summary
    assert set(WS) <= set(incident.hosts) and incident.severity == 3 and not found.alerts


def test_the_internets_probing_is_one_low_incident():
    probes = flows(evenly(2000, 4 * HOUR, NOON), STRANGERS, FILES, 23, answered=False)
    [incident] = hunted(known(), probes).incidents
    assert incident.detectors == ["internet_probing"] and not incident.alerted


def test_with_no_baseline_only_what_is_blatant_alerts():
    attacks = scan(WS[1], range(1, 1000)), upload(WS[2]), flows([NOON], WS[3], BACKUP, 22)
    found = hunted(Knowledge.of(None, None), work(HOST, NOON), *attacks)
    assert [(each.host, each.detectors) for each in found.incidents if each.alerted] == [
        (WS[1], ["fan_out"])
    ]


def test_a_server_with_many_visitors_is_not_flooded():
    visits = flows(evenly(2000, 60, NOON), STRANGERS, FILES, 443)
    assert not hunted(Knowledge.of(None, None), visits).alerts


@pytest.mark.parametrize("name", ["upload", "tunnel", "jittered beacon on eight addresses"])
def test_with_no_model_the_input_is_its_own_baseline(name):
    found = hunted(None, together(baseline(), ATTACKS[name][0])).incidents
    firsts = {(each.host, each.detectors[0]) for each in found[:2]}
    assert firsts == {(HOST, ATTACKS[name][1]), (ADMIN, "relationship")}


def test_with_no_model_a_poller_of_many_devices_is_no_lateral_movement():
    devices = "10.1.0.1", np.arange(2000) % 40
    polls = flows(evenly(2000, 4 * HOUR, 8 * HOUR), "10.0.0.44", devices, 502)
    found = hunted(None, baseline(), polls).incidents
    assert not any(
        {"relationship", "beacon"} & set(i.detectors) for i in found if i.host == "10.0.0.44"
    )


def test_registered_domains_follow_the_public_suffix_list():
    expected = {
        "a.b.example.co.uk": "example.co.uk",
        "x.y.github.io": "y.github.io",
        "a.b.c.kawasaki.jp": "b.c.kawasaki.jp",
        "a.city.kawasaki.jp": "city.kawasaki.jp",
        "files.corp.internal": "corp.internal",
        "4.3.2.1.in-addr.arpa": None,
        "printer": None,
        "10.0.0.1": None,
        None: None,
    }
    assert registered_domains(pl.Series(list(expected))).to_list() == list(expected.values())
