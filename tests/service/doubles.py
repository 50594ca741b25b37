"""A model whose scores are known and whose speed and faults a test controls."""

import json
import socket
import struct
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from uuid import uuid4

import httpx
import numpy as np

from oddflow.models.card import ModelCard
from oddflow.models.results import DETECTORS, UNJUDGED, Results, Thresholds
from oddflow.service.bus.members import LoaderStatus
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, ScoredBatch
from oddflow.service.gateway.app import answering
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.limits import Limits
from oddflow.service.http import Listener
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.loop import Monitor, MonitorOptions
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.roles import working
from oddflow.service.worker.loop import ScoringWorker
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads
from oddflow.traffic.options import TrafficOptions
from tests.service.processes import wait_until

SNAP_BYTES = 128
CARD = ModelCard("first", "default", SNAP_BYTES, True, list(DETECTORS), {})


class PortModel:
    """A flow scores its source port's last two digits, over 10. FreeUp gives half of that."""

    device = "cpu"

    def __init__(self, seconds_a_flow=0.0, fails_on=None, **card):
        self.card = replace(CARD, **card)
        self.calls = []  # each call's source ports
        self.gate = threading.Event()  # cleared, it holds every call
        self.gate.set()
        self.seconds_a_flow = seconds_a_flow
        self._fails_on = fails_on

    def warm_up(self):
        pass

    def judge(self, heads, thresholds, network_budget=None):
        ports = heads.flows["src_port"]
        self.calls.append(ports.tolist())
        self.gate.wait(30)
        if self._fails_on in self.calls[-1]:
            raise ZeroDivisionError
        score = (ports % 100 / 10).astype(np.float32)
        scores = score[:, None] * np.float32([0.75, 0.5, 1])
        time.sleep(self.seconds_a_flow * len(heads))
        columns = {"score": score, **dict(zip(DETECTORS, scores.T, strict=True))}
        odd = np.any([columns[name] > cut for name, cut in thresholds.cutoffs().items()], axis=0)
        if not self.card.calibrated:
            return Results(heads.flows, score, scores, np.full(len(heads), UNJUDGED, np.int8), {})
        reasons = {
            row: [{"packet": 1, "field": "port", "text": f"port {ports[row]}"}]
            for row in np.flatnonzero(odd).tolist()
        }
        return Results(heads.flows, score, scores, odd.astype(np.int8), reasons)


class OneModel:
    """A loader whose model never changes."""

    ready = True
    device_lock = nullcontext()
    running = nullcontext
    status = LoaderStatus

    def __init__(self, model):
        self.model = model


def heads_from(ports):
    """One 28-byte UDP packet from each source port."""
    flows = np.zeros(len(ports), FLOW)
    flows["flow_id"] = flows["src_port"] = ports
    flows["ip_version"], flows["proto"], flows["packets"] = 4, 17, 1
    packets = np.zeros((len(ports), HEAD_PACKETS), PACKET)
    for name, value in {"length": 28, "stored": 28, "transport_at": 20, "payload_at": 28}.items():
        packets[name][:, 0] = value
    return Heads(flows, packets, np.arange(28 * len(ports)).astype(np.uint8))


def scored_from(heads, origin=Origin.TAP, model=None):
    """What a worker would send the monitor, with every flow's packets."""
    model = model or PortModel()
    results, rows = model.judge(heads, Thresholds()), np.arange(len(heads))
    return ScoredBatch(uuid4().hex, model.card.id, origin, 0.001, results, rows, heads)


@contextmanager
def worker_on(bus, model=None, rate=0.001):
    """Yields the worker's metrics."""
    metrics = Metrics(bus)
    with working(
        ScoringWorker(bus, OneModel(model or PortModel()), rate, metrics), threading.Event()
    ):
        yield metrics


def sample(metrics, name, **labels):
    """The sum over the labels that are not given."""
    return sum(
        series.value
        for family in metrics.registry.collect()
        for series in family.samples
        if series.name == f"oddflow_{name}" and labels.items() <= series.labels.items()
    )


def capture_from(ports, seconds_apart=0):
    """A pcap with one UDP packet from each source port. 200 s apart, each ends the flow before."""
    parts = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)]
    for number, port in enumerate(ports):
        parts.append(struct.pack("<IIII", 1_800_000_000 + number * seconds_apart, number, 28, 28))
        parts.append(bytes.fromhex("4500001c 00000000 40110000 c0000201 c0000202"))
        parts.append(struct.pack("!HHHH", port, 53, 8, 0))
    return b"".join(parts)


@dataclass
class Front:
    http: httpx.Client
    url: str
    metrics: Metrics
    gateway: Gateway


@contextmanager
def gateway_on(bus, state, token=None, alerting=None, learning=None, before_running=None, **limits):
    """A gateway on a real port. `before_running` is called where `serve` starts its worker."""
    listener = Listener.bind("127.0.0.1", 0, token)
    url, metrics = listener.url, Metrics(bus)
    options = MonitorOptions(alerting or AlertOptions(), learning=learning or LearningOptions())
    redis = None if isinstance(bus, MemoryBus) else "redis://tests"
    monitor = Monitor(bus, redis, state, metrics, options)
    gateway = Gateway(bus, metrics, TrafficOptions(), Limits(**limits), monitor)
    gateway.warm_up()
    if before_running:
        before_running(monitor)
    with answering(gateway, listener), httpx.Client(base_url=url, timeout=30) as http:
        yield Front(http, url, metrics, gateway)


def leave_early(front, model, path, body):
    """Posts, and hangs up once the model has been called. The model is held until released."""
    model.gate.clear()
    calls = len(model.calls)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(front.url).port)) as client:
        client.sendall(head.encode() + body)
        wait_until(lambda: len(model.calls) > calls)


def alerts_in(state):
    path = state / "eve.json"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
