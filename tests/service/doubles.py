"""A model whose scores are known and whose speed and faults a test controls."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.service.metrics import Metrics
from oddflow.service.roles import working
from oddflow.service.worker import ScoringWorker
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

SNAP_BYTES = 128


@dataclass(frozen=True)
class Card:
    id: str = "first"
    preset: str = "default"
    snap_bytes: int = SNAP_BYTES
    calibrated: bool = True
    detectors: list = field(default_factory=lambda: list(DETECTORS))
    trained_on: dict = field(default_factory=dict)


class PortModel:
    """A flow scores its source port's last two digits, over 10. FreeUp gives half of that."""

    device = "cpu"

    def __init__(self, seconds_a_flow=0.0, fails_on=None, **card):
        self.card = Card(**card)
        self.calls = []  # each call's source ports
        self.gate = threading.Event()  # cleared, it holds every call
        self.gate.set()
        self._seconds_a_flow = seconds_a_flow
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
        skipped = np.argsort(-score)[len(heads) if network_budget is None else network_budget :]
        scores[skipped, :2] = np.nan
        time.sleep(self._seconds_a_flow * (len(heads) - len(skipped)))
        columns = {"score": score, **dict(zip(DETECTORS, scores.T, strict=True))}
        odd = np.any([columns[name] > cut for name, cut in thresholds.cutoffs().items()], axis=0)
        if not self.card.calibrated:
            return Results(heads.flows, score, scores, np.full(len(heads), UNJUDGED, np.int8), {})
        reasons = {
            row: [{"packet": 1, "field": "port", "text": f"port {ports[row]}"}]
            for row in np.flatnonzero(odd).tolist()
        }
        return Results(heads.flows, score, scores, odd.astype(np.int8), reasons)


def heads_from(ports):
    """One 28-byte UDP packet from each source port."""
    flows = np.zeros(len(ports), FLOW)
    flows["flow_id"] = flows["src_port"] = ports
    flows["ip_version"], flows["proto"], flows["packets"] = 4, 17, 1
    packets = np.zeros((len(ports), HEAD_PACKETS), PACKET)
    for name, value in {"length": 28, "stored": 28, "transport_at": 20, "payload_at": 28}.items():
        packets[name][:, 0] = value
    return Heads(flows, packets, np.arange(28 * len(ports)).astype(np.uint8))


@contextmanager
def worker_on(bus, model=None, rate=0.001):
    """Yields the worker's metrics."""
    metrics = Metrics(bus)
    with working(ScoringWorker(bus, model or PortModel(), rate, metrics), threading.Event()):
        yield metrics


def sample(metrics, name, **labels):
    return metrics.registry.get_sample_value(f"oddflow_{name}", labels) or 0
