"""The producer of uploads, files and taps: order, sizes, checkpoints and counters."""

import numpy as np
import polars as pl
from prometheus_client import generate_latest

from oddflow.models.results import Thresholds
from oddflow.output import ResultSummary
from oddflow.prefetch import Prefetch
from oddflow.records import complete
from oddflow.service.bus import Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, RecordBatch
from oddflow.service.bus.producer import Checkpoint, Producer, Segment
from oddflow.service.bus.redis import RedisBus
from oddflow.service.metrics import Metrics
from oddflow.traffic.stream import Summary
from tests.service.doubles import PortModel, heads_from, sample, worker_on
from tests.tap.rig import Collector, assert_balanced
from tests.tap.wire import Samples


def segment(ports, **options):
    records = complete(pl.DataFrame({"time_ns": ports, "flow_id": ports}))
    return Segment(heads_from(ports), records, ports[-1], **options)


def producer_of(bus, segments, metrics=None, queue=Queue.FILE):
    feed = Prefetch(segments)
    return Producer(bus, metrics or Metrics(bus), feed, queue, Origin.FILE, patience=30)


def run(producer, until=lambda: False):
    return [port for reply in producer.replies(until) for port in reply.results.flows["src_port"]]


def test_replies_come_in_order_and_records_follow_the_scores_of_their_flows(bus):
    starts = range(1, 3000, 300)
    segments = [segment(list(range(start, start + 300))) for start in starts]
    with worker_on(bus, PortModel(seconds_a_flow=1e-4)), worker_on(bus):
        assert run(producer_of(bus, segments)) == list(range(1, 3001))
    scored, recorded = set(), []
    for batch in Collector(bus).received:
        if isinstance(batch, RecordBatch):
            recorded += batch.records["flow_id"].to_list()
            assert scored >= set(recorded)
        else:
            scored.update(batch.results.flows["flow_id"].tolist())
    assert recorded == list(range(1, 3001))


def test_a_checkpoint_waits_for_the_monitor_and_outlasts_an_emptied_redis(own_redis):
    bus, stored = RedisBus(own_redis.url, lease=1), []
    checkpoint = Checkpoint("folder-1", lambda: stored.append(len(monitor.flows)))
    metrics, monitor = Metrics(bus), Collector(bus)
    producer = producer_of(bus, [segment([1, 2, 3], checkpoint=checkpoint)], metrics)
    with worker_on(bus):
        run(producer, until=lambda: bus.depths()[Queue.MONITOR] == 2)
        own_redis.run("FLUSHALL")
        assert not stored
        run(producer, until=lambda: monitor.received and stored)
    assert stored == [3]
    assert [batch.batch_id for batch in monitor.received] == ["folder-1.0", "folder-1.r0"]
    assert (sample(metrics, "results_total"), sample(metrics, "results_lost_total")) == (3, 0)


def test_every_flow_is_counted_however_its_batch_ends():
    metrics, model = Metrics(bus := MemoryBus(lease=1)), PortModel(fails_on=13)

    def upload(ports):
        return producer_of(bus, [Segment(heads_from(ports))], metrics, Queue.UPLOAD)

    with worker_on(bus, model):
        run(upload([1, 2, 3]))
        run(upload([12, 13]))
        model.gate.clear()
        run(left := upload([20]), until=lambda: [20] in model.calls)
        left.abandon()
        model.gate.set()
    assert_balanced(value := Samples(generate_latest(metrics.registry).decode()), tap=False)
    assert (value("flows_total"), value("results_total"), value("flows_waiting")) == (6, 3, 0)
    dropped = [value("flows_dropped_total", reason=why) for why in ("set_aside", "abandoned")]
    assert dropped == [2, 1]


def judged(*rows):
    """Each row is a flow ID, a window and a verdict."""
    ids, windows, verdicts = np.array(rows).T
    heads = heads_from(ids)
    heads.flows["window"] = windows
    results = PortModel().judge(heads, Thresholds())
    results.anomalous[:] = verdicts
    return results


BATCHES = [
    judged((1, 0, 1), (2, 0, 0), (3, 0, 0), (1, 1, 1), (3, 1, 1)),
    judged((3, 2, 1), (2, 1, 0)),
    judged((2, 2, -1)),
]


def test_a_summary_counts_each_odd_flow_once():
    results = ResultSummary("first", calibrated=True)
    for batch in BATCHES:
        results.add(batch, "first")
    summary = results.summary(Summary())
    assert (summary["anomalous"], summary["notes"]) == (2, [])


def test_a_worker_counts_flows_and_their_later_windows_apart():
    metrics = Metrics(MemoryBus())
    for batch in BATCHES:
        metrics.count_scored(batch)
    assert sample(metrics, "flows_scored_total", protocol="UDP") == 3
    assert (sample(metrics, "score_count"), sample(metrics, "anomalies_total")) == (3, 1)
    assert sample(metrics, "windows_scored_total") == 5
    assert sample(metrics, "window_anomalies_total") == 3
