"""Made-up findings, and a desk whose clock a test moves."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from ipaddress import ip_address
from itertools import count
from uuid import uuid4

import numpy as np

from oddflow.models.hosts.finding import HostFinding
from oddflow.models.results import Results
from oddflow.service.bus.findings import Findings, Origin
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.alerts.desk import AlertDesk
from oddflow.service.monitor.alerts.options import AlertOptions
from oddflow.service.monitor.alerts.search import Search
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

START = 1_800_000_000
TCP, UDP, ICMP = 6, 17, 1
HOST, SERVER, RESOLVER, OUTSIDER = "10.0.0.66", "10.0.0.10", "10.0.0.53", "203.0.113.9"
SECRET = b"s3cret-payload"
_serials = count(1)


@dataclass(frozen=True)
class Scored:
    """Flows and their scores. The neighbour detector leads unless `scores` says otherwise."""

    flows: np.ndarray
    score: np.ndarray
    scores: np.ndarray

    def __getitem__(self, rows):
        return Scored(self.flows[rows], self.score[rows], self.scores[rows])

    def __add__(self, other):
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scored(*(np.concatenate(pair, dtype=pair[0].dtype) for pair in pairs))

    def again(self, score=None, **fields):
        """The same flows at another stage or window."""
        flows = self.flows.copy()
        for name, value in fields.items():
            flows[name] = value
        return replace(self, flows=flows) if score is None else _scored(flows, score)


def hosts(first, number):
    return int(ip_address(first)) + np.arange(number)


def flows_at(time, src=HOST, dest=SERVER, port=443, score=6.0, n=1, scores=None, **fields):
    """Addresses are text, or IPv4 addresses as numbers. Any value may be one for each flow."""
    flows = np.zeros(max(n, *map(np.size, (src, dest, port, score))), FLOW)
    flows["flow_id"] = next(_serials) << 24 | np.arange(len(flows))
    flows["start_ns"] = round(time * 1000) * 10**6
    flows["src_port"], flows["dest_port"] = 32768 + np.arange(len(flows)) % 32768, port
    for end, value in (("src_ip", src), ("dest_ip", dest)):
        if isinstance(value, str):
            packed = np.frombuffer(ip_address(value).packed, np.uint8)
        else:
            packed = np.asarray(value).astype(">u4").reshape(-1, 1).view(np.uint8)
        flows[end][:, : packed.shape[-1]] = packed
        flows["ip_version"] = 4 if packed.shape[-1] == 4 else 6
    for name, value in ({"proto": TCP, "packets": 1, "answered": 1} | fields).items():
        flows[name] = value
    return _scored(flows, score, scores)


def _scored(flows, score, scores=None):
    score = np.broadcast_to(np.asarray(score, np.float32), len(flows))
    if scores is None:
        scores = np.stack([np.minimum(score, 2), np.minimum(score, 1), score], axis=1)
    return Scored(flows, score, np.broadcast_to(np.float32(scores), (len(flows), 3)))


def findings_of(scored, origin=Origin.TAP, field="ttl"):
    """Each flow has one IPv4 packet, which holds SECRET if the flow was answered."""
    flows, odd = scored.flows, scored.score > 3
    reason = [{"packet": 1, "field": field, "text": f"packet 1, odd {field}"}]
    reasons = dict.fromkeys(np.flatnonzero(odd).tolist(), reason)
    results = Results(flows, scored.score, scored.scores, odd.astype(np.int8), reasons)
    size = 40 + len(SECRET)
    data = np.zeros((len(flows), size), np.uint8)
    data[:, 0], data[:, 3], data[:, 9], data[:, 32] = 0x45, size, flows["proto"], 0x50
    data[:, 12:16], data[:, 16:20] = flows["src_ip"][:, :4], flows["dest_ip"][:, :4]
    ports = np.stack([flows["src_port"], flows["dest_port"]], axis=1)
    data[:, 20:24], data[:, 40:] = ports.astype(">u2").view(np.uint8), list(SECRET)
    packets = np.zeros((len(flows), HEAD_PACKETS), PACKET)
    first = packets[:, 0]
    first["time_ns"], first["length"], first["stored"] = flows["start_ns"], size, size
    first["payload"] = flows["answered"] * len(SECRET)
    heads = Heads(flows, packets, data.ravel())
    return Findings(uuid4().hex, "first", origin, 0.001, results, np.arange(len(flows)), heads)


def finding_of(detector, scored, score=10.0, shared="src_ip dest_ip proto", flows=None):
    last = scored.flows[-1]
    size = 4 if last["ip_version"] == 4 else 16
    subject = {
        **{end: str(ip_address(bytes(last[end][:size]))) for end in ("src_ip", "dest_ip")},
        **{name: int(last[name]) for name in ("proto", "dest_port")},
    }
    times = scored.flows["start_ns"]
    return HostFinding(
        detector,
        float(score),
        f"what {detector} saw",
        *(value if name in shared.split() else None for name, value in subject.items()),
        flows or len(times),
        int(times.min()),
        int(times.max()),
        scored.flows[-4:],
    )


def false_alarms(random, time, number, heavy_share=0.0):
    """Of 2,000 clients, half of them at one resolver. The heavy ones have a far longer tail."""
    stretch = np.where(random.random(number) < heavy_share, 8, 1)
    score = 3.001 + random.exponential(1 / np.log(10), number) * stretch
    dns = random.random(number) < 0.5
    servers = np.where(
        dns, int(ip_address(RESOLVER)), random.choice(hosts("198.18.0.0", 5000), number)
    )
    clients = random.choice(hosts("10.1.0.0", 2000), number)
    scored = flows_at(time, clients, servers, np.where(dns, 53, 443), score)
    return scored.again(proto=np.where(dns, UDP, TCP))


class Scene(ExitStack):
    """A running desk. `sent` holds its alerts."""

    def __init__(self, state, now=START, **options):
        super().__init__()
        self.now, self.sent, self.metrics = float(now), [], Metrics(MemoryBus())
        self.desk = AlertDesk(
            state, self.metrics, AlertOptions(**options), self.sent.append, lambda: self.now
        )
        self.enter_context(self.desk.running())

    def restart(self):
        self.close()
        self.enter_context(self.desk.running())

    def flows(self, **fields):
        return flows_at(self.now, **fields)

    def probes(self, **fields):
        return self.flows(answered=0, **fields)

    def see(self, scored, *of_hosts, **how):
        self.desk.observe(findings_of(scored, **how), of_hosts)
        return scored

    def wait(self, seconds=11):
        self.now += seconds
        self.desk.tick()

    def incidents(self, **search):
        return self.desk.search(Search(**search))["alerts"]

    def level(self):
        return self.desk.search(Search(limit=0))["level"]

    def outline(self):
        """Each incident's subject and count, the oldest first."""
        names = "src_ip", "dest_ip", "proto", "dest_port", "flows"
        incidents = sorted(self.incidents(), key=lambda incident: incident["id"])
        return [tuple(incident[name] for name in names) for incident in incidents]

    def said(self, name):
        return [event["alert"]["metadata"][name][0] for event in self.sent]
