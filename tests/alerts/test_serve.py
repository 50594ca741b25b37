"""`oddflow serve` with a tap, as a real process: a full disk, hostile text, rules and restarts."""

import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import httpx
import pytest

from tests.packets import RAW, connection, ip, pcap, udp
from tests.service.deployment import PCAP_HEADER, eventually, metric, odd_packets
from tests.service.doubles import alerts_in
from tests.service.processes import Role, own_token
from tests.service.redis_server import RedisServer

HOSTILE = b'S3CRET\x1b[2J\r\n<img src=x>"{0}%n'


class Sidecar(Role):
    """It follows the folder `tap`."""

    def __init__(self, model, state, tap, *options):
        tap.mkdir(exist_ok=True)
        options = "--model", model, "--state", state, "--follow", tap, "--port", 0, *options
        super().__init__("serve", "--device", "cpu", *options)
        self._tap = tap

    def feed(self, capture):
        (self._tap / f"{len(list(self._tap.iterdir()))}.pcap").write_bytes(capture)

    def noise(self, pair, flows=5, first_port=2000):
        self.feed(PCAP_HEADER + odd_packets(range(first_port, first_port + flows), pair))

    def ask(self, method, route, **body):
        reply = httpx.request(
            method, self.url + route, json=body or None, auth=own_token, timeout=60
        )
        return reply.raise_for_status().json()

    def counts(self):
        return {each["src_ip"]: each["flows"] for each in self.ask("GET", "/alerts")["alerts"]}


@pytest.fixture
def disk(tmp_path):
    """A small file system."""
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting needs CAP_SYS_ADMIN")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    with suppress(OSError), (ballast := disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    yield
    ballast.unlink()


def hostile_capture():
    """The same text as a DNS name, a TLS server name, and an HTTP path, host and agent."""
    query = struct.pack("!6HB", 1, 0x0100, 1, 0, 0, 0, len(HOSTILE)) + HOSTILE + b"\0\0\x10\0\1"
    size = len(HOSTILE)
    name = struct.pack("!4HBH", size + 9, 0, size + 5, size + 3, 0, size) + HOSTILE
    hello = b"\3\3" + bytes(33) + b"\0\2\x13\1\1\0" + name
    hello = b"\x16\3\1" + struct.pack("!HHH", len(hello) + 4, 0x0100, len(hello)) + hello
    request = b"GET /%b HTTP/1.1\r\nHost: %b\r\nUser-Agent: %b\r\n\r\n" % ((HOSTILE,) * 3)
    packets = [ip("10.6.0.1", "10.7.0.1", udp(40_000, 53, query))] * 8
    packets += connection(40_000, 443, [hello, HOSTILE], client="10.6.0.2")
    packets += connection(40_000, 80, [request, HOSTILE], client="10.6.0.3")
    return pcap(packets, RAW)


def test_a_full_disk_is_reported_and_is_not_fatal(trained_model, disk, tmp_path):
    state, pairs = disk / "state", count(1)

    def outlasts_it():
        errors, pair = metric(serve.url, "write_errors_total", what="history"), next(pairs)
        serve.ask("POST", "/suppressions", dest_port=pair)
        serve.noise(pair)
        assert b'"src_ip":"192.0.2.%d"' % pair in syslog.recv(4096)
        eventually(lambda: metric(serve.url, "write_errors_total", what="history") > errors)
        assert httpx.get(f"{serve.url}/readyz", timeout=60).is_success

    with socket.socket(type=socket.SOCK_DGRAM) as syslog, ExitStack() as stack:
        syslog.bind(("127.0.0.1", 0))
        syslog.settimeout(120)
        options = "--syslog", f"127.0.0.1:{syslog.getsockname()[1]}", "--alerts-a-day", 1000
        with filled(disk):
            serve = stack.enter_context(Sidecar(trained_model, state, tmp_path / "tap", *options))
            outlasts_it()
        eventually(lambda: len(alerts_in(state)) == len(serve.counts()) == 1)
        with filled(disk):
            outlasts_it()
        eventually(lambda: len(alerts_in(state)) == len(serve.counts()) == 2)
        assert serve.terminate() == 0
        assert "No space left" in serve.log and "Traceback" not in serve.log
    assert len(json.loads((state / "suppressions.json").read_text())["rules"]) == 2


@pytest.mark.parametrize("with_redis", [False, True], ids=["alone", "redis"])
def test_rules_work_at_once_and_all_outlasts_a_kill(trained_model, program, tmp_path, with_redis):
    state, tap = tmp_path / "state", tmp_path / "tap"

    @contextmanager
    def started():
        """A Redis is new and empty each time."""
        with ExitStack() as stack:
            options = ["--alerts-a-day", 1000]
            if with_redis:
                redis = stack.enter_context(RedisServer(program("redis-server"), tmp_path))
                options += "--redis", redis.url
            yield stack.enter_context(Sidecar(trained_model, state, tap, *options))

    def suppressed():
        return metric(serve.url, "suppressed_total")

    with started() as serve:
        eventually(lambda: httpx.get(f"{serve.url}/readyz", timeout=60).is_success)
        thresholds = serve.ask("PUT", "/thresholds", thresholds={"score": -1})
        serve.ask("POST", "/suppressions", src_ip="192.0.2.2")
        serve.feed(hostile_capture())
        serve.noise(1)
        serve.noise(2, flows=7)
        eventually(lambda: len(serve.counts()) == 4 and suppressed() == 7)
        eventually(lambda: serve.ask("GET", "/alerts?ip=192.0.2.1")["alerts"][0]["alerted"])
        [rule] = serve.ask("GET", "/suppressions")["suppressions"]
        history, log = serve.ask("GET", "/alerts")["alerts"], serve.log
    assert rule["suppressed"] == 7 and all(incident["reasons"] for incident in history)
    told = (log + json.dumps(history) + (state / "eve.json").read_text()).lower()
    assert "s3cret" not in told and "<img" not in told

    with started() as serve:
        eventually(lambda: httpx.get(f"{serve.url}/readyz", timeout=60).is_success)
        assert serve.ask("GET", "/thresholds") == thresholds
        serve.noise(2, flows=9, first_port=3000)
        serve.noise(3)
        eventually(lambda: "192.0.2.3" in serve.counts() and suppressed() >= 9)
        hostile = {f"10.6.0.{host}": 1 for host in (1, 2, 3)}
        assert serve.counts() == {"192.0.2.1": 5, "192.0.2.3": 5, **hostile}
        assert serve.terminate() == 0
    assert [event["src_ip"] for event in alerts_in(state)].count("192.0.2.1") == 1
