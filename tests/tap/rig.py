"""A real tap in this process, with a scoring worker whose model a test controls."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl
from prometheus_client import generate_latest

from oddflow.records import SCHEMA
from oddflow.service.bus import MONITORED_QUEUES, Queue
from oddflow.service.bus.messages import RecordBatch, ScoredBatch, decode
from oddflow.service.capture.options import TapOptions
from oddflow.service.capture.tap import open_tap
from oddflow.service.metrics import Metrics
from oddflow.service.roles import own_connections
from oddflow.traffic.heads import FLOW
from oddflow.traffic.options import TrafficOptions
from tests.packets import CLIENT, SERVER, ethernet, ip, udp
from tests.service.processes import wait_until
from tests.tap.wire import Samples

PATIENCE = 60


def datagram(port, client=CLIENT, **link):
    """A flow of one packet."""
    return ethernet(ip(client, SERVER, udp(port, 53, b"query")), **link)


def finals(flows):
    """Without the later windows."""
    return flows[flows["window"] == 0]


def ports_of(flows):
    return sorted(flows["src_port"].tolist())


def assert_balanced(value, tap=True):
    """The equations of docs/tap.md."""
    placed = value("packets_in_flows_total") + value("packets_skipped_total")
    assert value("packets_total") == placed + (value("fragments_waiting") if tap else 0)
    settled = value("results_total") + value("flows_dropped_total")
    assert value("flows_total") == settled + value("flows_open") + value("flows_waiting")


class Collector:
    """Stands where the monitor does. Each look takes, keeps and acks what has reached it."""

    def __init__(self, bus):
        self._bus = bus
        self._by_id = {}

    @property
    def received(self):
        while taken := self._bus.take([Queue.MONITOR], 64):
            for delivery in taken:
                batch = decode(delivery.message.body, ScoredBatch, RecordBatch)
                self._by_id.setdefault(batch.batch_id, batch)
                self._bus.ack(delivery)
        return list(self._by_id.values())

    @property
    def batches(self):
        return [batch for batch in self.received if isinstance(batch, ScoredBatch)]

    @property
    def record_batches(self):
        return [batch for batch in self.received if isinstance(batch, RecordBatch)]

    @property
    def records(self):
        return pl.concat([pl.DataFrame(schema=SCHEMA), *(b.records for b in self.record_batches)])

    @property
    def flows(self):
        return np.concatenate([np.zeros(0, FLOW), *(batch.results.flows for batch in self.batches)])

    def wait_for(self, count, choose=lambda flows: flows):
        wait_until(lambda: len(choose(self.flows)) >= count, PATIENCE)
        return choose(self.flows)

    def at_rest(self):
        """Once the workers have nothing left."""
        wait_until(lambda: not any(map(self._bus.depths().get, MONITORED_QUEUES)), PATIENCE)
        return self.flows


@dataclass
class Running:
    metrics: Metrics
    stop: threading.Event
    result: object

    def samples(self):
        return Samples(generate_latest(self.metrics.registry).decode())

    def value(self, name, **labels):
        return self.samples()(name, **labels)

    def wait_for(self, name, value, **labels):
        def reached():
            if self.result.done():
                self.result.result()
            return self.value(name, **labels) == value

        wait_until(reached, PATIENCE)

    def end(self):
        self.stop.set()
        return self.result.result(PATIENCE)


@contextmanager
def tap_on(bus, *pipes, state=None, receivers=(), patience=math.inf, **options):
    """Its threads are in the network namespace of the thread that enters it."""
    metrics, stop, traffic = Metrics(bus), threading.Event(), TrafficOptions()
    own = own_connections(bus, receivers)
    tap = open_tap(bus, metrics, own, TapOptions(**options), pipes, state, traffic, patience)
    with own.announcing(), ThreadPoolExecutor(1) as thread:
        tap.open()
        try:
            yield Running(metrics, stop, thread.submit(tap.run, stop))
        finally:
            stop.set()
