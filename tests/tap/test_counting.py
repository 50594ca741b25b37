"""Windows and provisional results do not inflate the counts of flows."""

import numpy as np
from prometheus_client import generate_latest

from oddflow.models.results import Thresholds
from oddflow.service.bus import Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.producer import Pipeline
from oddflow.service.bus.summary import Tally
from oddflow.service.metrics import Metrics
from oddflow.traffic.heads import FINAL, PROVISIONAL, REVISED
from oddflow.traffic.stream import Summary
from tests.service.doubles import SNAP_BYTES, PortModel, heads_from, worker_on
from tests.tap.wire import Samples


def judged(*rows):
    """Each row is a flow ID, a window, a stage and a verdict."""
    ids, windows, stages, verdicts = np.array(rows).T
    heads = heads_from(ids)
    heads.flows["window"], heads.flows["stage"] = windows, stages
    results = PortModel().judge(heads, Thresholds())
    results.anomalous[:] = verdicts
    return results


def samples(metrics):
    return Samples(generate_latest(metrics.registry).decode())


BATCHES = [
    judged((1, 0, PROVISIONAL, 1), (2, 0, PROVISIONAL, 1), (3, 0, FINAL, 0)),
    judged((1, 0, REVISED, 1), (2, 0, REVISED, 0), (1, 1, FINAL, 1), (3, 1, FINAL, 1)),
    judged((3, 2, FINAL, 1), (2, 1, PROVISIONAL, 1)),
    judged((2, 1, REVISED, 0)),
]


def test_a_summary_counts_each_odd_flow_once():
    tally = Tally("first", calibrated=True)
    for results in BATCHES:
        tally.add(results, "first")
    summary = tally.summary(Summary())
    assert (summary["anomalous"], summary["notes"]) == (2, [])


def test_a_worker_counts_final_heads_and_the_others_apart():
    metrics = Metrics(MemoryBus())
    for results in BATCHES:
        metrics.count_scored(results)
    value = samples(metrics)
    assert value("flows_scored_total", protocol="UDP") == value("score_count") == 3
    assert value("anomalies_total") == 1
    assert value("provisional_scored_total") == 3
    assert (value("windows_scored_total"), value("window_anomalies_total")) == (4, 3)


def test_uploads_keep_the_books_too():
    metrics = Metrics(bus := MemoryBus(lease=1))

    def upload(ports):
        options = {"lane": Queue.UPLOAD, "snap_bytes": SNAP_BYTES, "patience": 30}
        list(Pipeline(bus, metrics, [heads_from(ports)], **options).replies(lambda: False))

    with worker_on(bus, PortModel(fails_on=13)):
        upload([1, 2, 3])
        upload([12, 13])
    value = samples(metrics)
    assert (value("flows_total"), value("results_total")) == (5, 3)
    assert value("flows_dropped_total", reason="set_aside") == 2
    assert value("flows_waiting") == value("flows_open") == 0
