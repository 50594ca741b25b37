"""A gateway, a worker and a live capture as real processes on a real Redis, seen from outside."""

import json
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from random import Random
from unittest.mock import patch

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from oddflow.traffic.heads import HEAD_PACKETS
from tests.conftest import ROOT
from tests.service import processes
from tests.service.doubles import capture_from
from tests.service.processes import HTTP, START_SECONDS, Role, free_port, own_token, run_oddflow

SUSPECT = ROOT / "samples" / "suspect.pcap.gz"
LEASE = 2.0
PCAP_HEADER = capture_from([])
MORTAL = [sys.executable, str(Path(__file__).with_name("mortal.py"))]
# Makes Python list every module that it imports, on standard error.
LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def score_suspect(*args):
    done = run_oddflow("score", SUSPECT, "--json", *args)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def post(url, capture):
    reply = HTTP.post(f"{url}/score", content=capture, timeout=START_SECONDS)
    return reply.raise_for_status().json()["flows"]


def assert_same(records, expected):
    """Scores may round the other way in their last digit, between batches of different sizes."""
    assert len(records) == len(expected)
    for pair in zip(records, expected, strict=True):
        ours, theirs = ([record["score"], *record["scores"].values()] for record in pair)
        assert ours == pytest.approx(theirs, abs=0.0011)
        ours, theirs = (record | {"score": 0, "scores": 0} for record in pair)
        assert ours == theirs


def odd_packets(ports, pair=1, packets=HEAD_PACKETS, size=64):
    """Pcap records of UDP noise from these ports of one host. A full head is final at once."""
    hosts, records = bytes([192, 0, 2, pair, 198, 51, 100, pair]), []
    for port in ports:
        noise = Random(port)
        for number in range(packets):
            packet = struct.pack("!HHHHBBH", 0x4500, 28 + size, number, 0, 3, 17, 0) + hosts
            packet += struct.pack("!HHHH", port, 999, 8 + size, 0) + noise.randbytes(size)
            now = divmod(time.time_ns() // 1000, 10**6)
            records.append(struct.pack("<IIII", *now, len(packet), len(packet)) + packet)
    return b"".join(records)


def metric(url, name, **labels):
    lines = HTTP.get(f"{url}/metrics").text.splitlines()
    ours = "\n".join(line for line in lines if line.startswith(f"oddflow_{name}"))
    return sum(
        sample.value
        for family in text_string_to_metric_families(ours)
        for sample in family.samples
        if sample.name == f"oddflow_{name}" and labels.items() <= sample.labels.items()
    )


def eventually(condition, seconds=120):
    """Slower than `wait_until`, since each look costs a role some work."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if condition():
                return
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


class Deployment(ExitStack):
    def __init__(self, redis, model, folder):
        super().__init__()
        self.redis = redis
        self.state = folder / "state"
        self.gateway = self.worker = self.capture = None
        self.roles = []  # the dead ones too
        self._model = model
        self._marks = folder / "marks"
        self._marks.mkdir()
        self._ports = count(1024)

    def start(self, *args, **options):
        variables = {
            "MARKS": str(self._marks),
            "LEASE": str(LEASE),
            "ODDFLOW_REDIS": self.redis.url,
        }
        with patch.object(processes, "ODDFLOW", MORTAL):
            self.roles.append(self.enter_context(Role(*args, **options, **variables)))
        return self.roles[-1]

    def start_gateway(self, state):
        return self.start("gateway", "--port", 0, "--state", state, **LIST_IMPORTS)

    def make_ready(self):
        """Start the roles that do not run, and wait until all are ready and idle."""
        if not _runs(self.gateway):
            self.gateway = self.start_gateway(self.state)
        if not _runs(self.worker):
            options = "--model", self._model, "--device", "cpu", "--metrics-port", free_port()
            self.worker = self.start("worker", *options)
        if not _runs(self.capture):
            options = "-", "--live", "--metrics-port", 0
            self.capture = self.start("capture", *options, stdin=subprocess.PIPE, **LIST_IMPORTS)
            self.capture.process.stdin.write(PCAP_HEADER)
        for url in [role.url for role in (self.gateway, self.worker, self.capture)]:
            eventually(lambda url=url: HTTP.get(f"{url}/readyz").is_success)
        eventually(lambda: metric(self.gateway.url, "monitor") and self.idle())

    def ports(self, flows):
        """Source ports that no other flow has."""
        return list(islice(self._ports, flows))

    def mark(self, role, effect, port):
        """`kill` works once and `poison` always. `hold` waits until the file is deleted."""
        (path := self._marks / f"{role}-{effect}-{port}").touch()
        return path

    def feed(self, ports, **options):
        self.capture.process.stdin.write(odd_packets(ports, **options))
        self.capture.process.stdin.flush()

    def tap(self, name, **labels):
        return metric(self.capture.url, name, **labels)

    def monitored(self):
        """How many of the tap's flows the present monitor has seen."""
        return sum(self.get("/recent")["series"]["flows"])

    def get(self, route, **query):
        reply = HTTP.get(f"{self.gateway.url}{route}", params=query, auth=own_token)
        return reply.raise_for_status().json()

    def idle(self):
        url = self.gateway.url
        queues = "tap", "upload", "findings"
        waiting = (metric(url, "queue_batches", queue=queue) for queue in queues)
        return not self.tap("flows_waiting") and metric(url, "bus_up") and not any(waiting)


def _runs(role):
    return role is not None and role.process.poll() is None
