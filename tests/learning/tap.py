"""Scored batches as a tap's workers send them, at any time and volume."""

from itertools import count
from uuid import uuid4

import numpy as np

from oddflow.incidents.leads import time_of
from oddflow.models.results import DETECTORS, Results
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch, rows_with_packets
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.alerts.scenes import stored_incident
from tests.packets import RAW, START, connection, pcap
from tests.service.doubles import heads_from

EPOCH = 1_800_000_000
MINUTE, HOUR, DAY = 60, 3600, 86_400
_batches = count(1)


def flows_at(start, seconds, flows, **fields):
    """New flows, spread evenly over so many seconds."""
    heads = heads_from(np.zeros(flows, np.uint16))
    heads.flows["flow_id"] = (next(_batches) << 24) + np.arange(flows)
    times = ((start + np.arange(flows) * seconds / flows) * 1e9).astype(np.int64) + EPOCH * 10**9
    heads.flows["start_ns"] = heads.packets["time_ns"][:, 0] = times
    for name, value in fields.items():
        heads.flows[name] = value
    return heads


def judged(heads, anomalous=0, share=1.0, model="first", rate=0.001):
    verdicts = np.broadcast_to(anomalous, len(heads)).astype(np.int8)
    scores = np.zeros((len(heads), len(DETECTORS)), np.float32)
    results = Results(heads.flows, scores[:, 0], scores, verdicts, {})
    rows = rows_with_packets(results, share)
    return ScoredBatch(uuid4().hex, model, Origin.TAP, rate, results, rows, heads.take(rows))


def confirmed(port):
    """An incident of all flows to that port."""
    times = {"first_seen": time_of(0), "last_seen": time_of(2 * EPOCH * 10**9)}
    return stored_incident(
        1, src_ip=None, dest_ip=None, hosts=[], proto=None, dest_port=port, **times
    )


def recorded(seconds, client):
    """The flow record of one connection at that time."""
    packets = [(EPOCH - START + seconds, packet) for packet in connection(client=client)]
    stream = FlowStream(TrafficOptions(records=True))
    list(stream.feed(pcap(packets, RAW)))
    list(stream.finish())
    return RecordBatch(uuid4().hex, Origin.TAP, "", stream.take_records())


def seconds_of(heads):
    return heads.flows["start_ns"] / 1e9 - EPOCH


def damage(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
