"""An incident manager on a clock that the test moves, and traffic for it."""

import resource
import shutil
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import numpy as np

from oddflow.incidents.incident import Evidence, Incident
from oddflow.models.results import DETECTORS, Results
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.incidents import QUIET_SECONDS, IncidentManager
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.search import Search
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.packets import RAW, START, connection, ip, pcap, tcp
from tests.service.doubles import alerts_in, sample
from tests.service.processes import wait_until

HOST, SERVER, OUTSIDER = "10.0.0.66", "10.0.0.20", "203.0.113.9"
SITE, PASSWORD = "files.odd.example", b"S3CRET"
DAY = 86_400


def probes(ports=range(3000, 3500), targets=(SERVER,), src=HOST, at=0):
    """Unanswered SYNs, which alert with no baseline."""
    packets = [ip(src, dest, tcp(40_000, port, "S")) for dest in targets for port in ports]
    return [(at + number / 1000, packet) for number, packet in enumerate(packets)]


def requests(count=200, src=HOST, at=0):
    """To a named site, with a password."""
    text = b"GET /?password=%b HTTP/1.1\r\nHost: %b\r\n\r\n" % (PASSWORD, SITE.encode())
    ends = {"client": src, "server": OUTSIDER}
    talks = (
        connection(41_000 + n, 80, [text, b"HTTP/1.1 200 OK\r\n\r\n"], **ends) for n in range(count)
    )
    return [(at + n / 1000, packet) for n, packet in enumerate(p for talk in talks for p in talk)]


def batches_of(packets, score=1.0, origin=Origin.TAP, sensor="hall", ended=False):
    """What a worker and a producer would send the monitor, if every flow had this score."""
    stream = FlowStream(TrafficOptions(records=True))
    heads = Heads.concat([*stream.feed(pcap(packets, RAW)), *stream.finish()])
    rows, odd = np.arange(len(heads)), score > 3
    scores = np.full((len(heads), len(DETECTORS)), score, np.float32) * np.float32([0.5, 0.25, 1])
    reason = [{"packet": 1, "field": "ttl", "text": "packet 1, odd ttl"}]
    reasons = dict.fromkeys(rows.tolist(), reason) if odd else {}
    results = Results(
        heads.flows, scores[:, -1], scores, np.full(len(heads), odd, np.int8), reasons
    )
    return [
        ScoredBatch(uuid4().hex, "first", origin, 0.001, results, rows, heads, sensor),
        RecordBatch(uuid4().hex, origin, sensor, stream.take_records(), ended=ended),
    ]


def feed(manager, batches):
    for batch in batches:
        (manager.add_scores if isinstance(batch, ScoredBatch) else manager.add_records)(batch)
    manager.commit()


def stored_incident(number, **fields):
    """One with made-up fields, for a store."""
    time = datetime.fromtimestamp(START, UTC) + timedelta(seconds=number)
    shared = {"first_seen": time, "last_seen": time, "score": 4, "flows": 1, "proto": "TCP"}
    shared |= {"src_ip": HOST, "dest_ip": SERVER, "dest_port": 443}
    shared |= {name: fields[name] for name in shared.keys() & fields}
    own = {
        "id": number,
        "severity": 3,
        "severity_score": 4,
        "scores": {"beacon": 4},
        "detectors": ["beacon"],
        "signature": "ODDFLOW beacon",
        "signature_id": 1_900_006,
        "summary": "it calls home",
        "direction": "internal",
        "origin": "tap",
        "reasons": [],
        "alerted": False,
        "model": "first",
        "examples": [],
        "hosts": [shared["src_ip"]],
        "evidence": [Evidence(detector="beacon", text="it calls home", **shared)],
    }
    return Incident(**shared | own | fields)


@contextmanager
def full_disk():
    """No write to any file succeeds. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Scene:
    def __init__(self, state, now=START, outputs=None, model=lambda: None, **options):
        self.state, self.now = state, now
        self._settings = AlertOptions(**options), outputs or OutputOptions(), model
        self._running = ExitStack()

    def __enter__(self):
        self.metrics = Metrics(MemoryBus())
        self.manager = IncidentManager(self.state, self.metrics, *self._settings, lambda: self.now)
        self._running.enter_context(self.manager.running())
        return self

    def __exit__(self, *_):
        self._running.close()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def crash(self):
        """The files of a process that is still running are what kill -9 leaves."""
        left = shutil.copytree(self.state, self.state.with_name(uuid4().hex))
        self.__exit__()
        self.state = left
        self.__enter__()

    def see(self, packets, **options):
        feed(self.manager, batches_of(packets, **options))
        self.rest()

    def rest(self, seconds=QUIET_SECONDS):
        self.now += seconds
        self.manager.commit()

    def incidents(self, **search):
        return self.manager.search(Search(**search)).alerts

    def sent(self):
        wait_until(lambda: not sample(self.metrics, "alerts_waiting", output="eve"))
        return alerts_in(self.state)

    def said(self, name):
        return [event["alert"]["metadata"][name][0] for event in self.sent()]
