"""The sidecar from end to end: it learns a wire, and then finds what does not belong on it."""

import base64
import gzip
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from random import Random

import pytest

from tests.conftest import ROOT
from tests.packets import connection, ethernet, ip, pcap, tcp, udp
from tests.service.doubles import alerts_in
from tests.service.processes import wait_until
from tests.tap.wire import TAP, Wire

SPEED = 2  # times that of the recording
LEARNED_SHARE = 0.62
LEARNED_FLOWS = 1400
# All three are among the recording's ordinary clients.
SCANNER, TUNNELLER, BEACON = "192.0.2.101", "192.0.2.102", "192.0.2.103"
WEB, RESOLVER, CONTROLLER = "192.0.2.10", "192.0.2.53", "203.0.113.7"
PORTS, QUERIES, BEATS, BEAT_SECONDS = 10_000, 40, 24, 0.6


def conversations():
    """The recording's frames, as pairs of seconds and frame, for each pair of sockets in turn."""
    data, at, found = gzip.decompress((ROOT / "samples/normal.pcap.gz").read_bytes()), 24, {}
    first = struct.unpack_from("<I", data, at)[0]
    while at < len(data):
        seconds, micros, size, _ = struct.unpack_from("<4I", data, at)
        frame, at = data[at + 16 : at + 16 + size], at + 16 + size
        start, width, proto = (26, 4, frame[23]) if frame[12] == 0x08 else (22, 16, frame[20])
        ports = frame[start + 2 * width :][:4] if proto in (6, 17) else b""
        ends = frame[start:][:width] + ports[:2], frame[start + width :][:width] + ports[2:]
        timed = (seconds - first + micros / 1e6) / SPEED, frame
        # Pings have no ports, so those of one pair of hosts are told apart by their identifier.
        ping = b"" if ports else frame[start + 2 * width + 4 :][:2]
        found.setdefault((frozenset(ends), ping), []).append(timed)
    return list(found.values())


def scan(rng):
    for number, port in enumerate(rng.sample(range(1, 65536), PORTS)):
        seconds = number / 2500
        yield seconds, ethernet(ip(SCANNER, WEB, tcp(45_000, port, "S", window=1024)))
        yield seconds + 1e-4, ethernet(ip(WEB, SCANNER, tcp(port, 45_000, "RA", ack=1001)))


def dns_tunnel(rng):
    for number in range(QUERIES):
        labels = [base64.b32encode(rng.randbytes(35)).lower() for _ in range(2)] + [
            b"t",
            b"example",
        ]
        question = b"".join(bytes([len(label)]) + label for label in labels) + b"\0\0\x10\0\1"
        answer = b"\xc0\x0c\0\x10\0\1" + struct.pack("!IHB", 0, 121, 120) + rng.randbytes(120)
        query = struct.pack("!6H", number, 0x0100, 1, 0, 0, 0) + question
        reply = struct.pack("!6H", number, 0x8180, 1, 1, 0, 0) + question + answer
        seconds, port = rng.uniform(0, 6), 40_000 + number
        yield seconds, ethernet(ip(TUNNELLER, RESOLVER, udp(port, 53, query)))
        yield seconds + 0.001, ethernet(ip(RESOLVER, TUNNELLER, udp(53, port, reply)))


def beacon(rng):
    request = b"GET / HTTP/1.1\r\nHost: api.controller.test\r\n\r\n"
    data = request, b"HTTP/1.1 204 No Content\r\n\r\n"
    for beat in range(BEATS):
        start = (beat + rng.uniform(0, 0.05)) * BEAT_SECONDS
        packets = connection(50_000 + beat, 80, data, client=BEACON, server=CONTROLLER)
        yield from ((start + n / 1000, ethernet(packet)) for n, packet in enumerate(packets))


def test_the_sidecar_learns_a_tap_and_alerts_on_a_scan_a_tunnel_and_a_beacon(tmp_path):
    rng, recorded = Random(0), conversations()
    cut = round(LEARNED_SHARE * len(recorded))
    state = tmp_path / "state"

    def replay(name, frames, pace=("--multiplier=1", "--timer=nano")):
        (path := tmp_path / name).write_bytes(pcap(sorted(frames, key=lambda pair: pair[0])))
        wire.replay(path, *pace)

    def alerts_of(source, dest, word):
        """The metadata of each alert that has this word among its reasons."""
        return [
            event["alert"]["metadata"]
            for event in alerts_in(state)
            if (event["src_ip"], event["dest_ip"]) == (source, dest)
            and word in " ".join(event["alert"]["metadata"]["reason"])
        ]

    wanted = (
        (SCANNER, WEB, "ports"),
        (TUNNELLER, RESOLVER, "DNS tunnel"),
        (BEACON, CONTROLLER, "beaconed"),
    )
    options = ["--state", state, "--port", 0, "--learn-flows", LEARNED_FLOWS, "--learn-effort", 0.1]
    with Wire() as wire, wire.role("serve", "--interface", TAP, *options) as sidecar:
        url = sidecar.url
        assert not wire.get(f"{url}/model").json()["calibrated"]
        replay("first", chain(*recorded[:cut]))
        wait_until(lambda: wire.get(f"{url}/model").json()["calibrated"], 240, pause=0.5)

        # Apart, because on a busy machine tcpreplay falls behind by a little with every packet.
        with ThreadPoolExecutor(4) as threads:
            replays = [
                threads.submit(replay, "normal", chain(*recorded[cut:])),
                threads.submit(
                    replay, "scan", scan(rng), ["--pps=5000", "--pps-multi=500", "--timer=nano"]
                ),
                threads.submit(replay, "tunnel", dns_tunnel(Random(1))),
                threads.submit(replay, "beacon", beacon(Random(2))),
            ]
        assert not any(each.exception() for each in replays)
        wait_until(lambda: all(alerts_of(*each) for each in wanted), 60, pause=0.5)
        incidents = {str(each["id"]): each for each in wire.get(f"{url}/alerts").json()["alerts"]}
        assert wire.metrics(sidecar)("packets_dropped_total") == 0
        assert sidecar.terminate() == 0, sidecar.log

    scanned, tunnelled, beaconed = (alerts_of(*each)[-1] for each in wanted)
    assert "fan_out" in scanned["detector"] and len(scanned["example"]) > 1
    assert incidents[scanned["incident"][0]]["flows"] == pytest.approx(PORTS, rel=0.01)
    assert incidents[tunnelled["incident"][0]]["flows"] == pytest.approx(QUERIES, abs=3)
    assert "beacon" in beaconed["detector"]
    assert sum(each["alerted"] for each in incidents.values()) == len(wanted), incidents
