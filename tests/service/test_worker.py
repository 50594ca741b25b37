"""Producers and workers together, on both buses."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from oddflow.captures import CaptureReader
from oddflow.errors import CaptureError, ModelError
from oddflow.models.model import load
from oddflow.prefetch import Prefetch
from oddflow.rows import concat_results
from oddflow.service.bus import MAX_ATTEMPTS, WORKER_QUEUES, Message, Queue, UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import HeadBatch, Origin, Reply, decode, encode
from oddflow.service.bus.producer import Producer, segments
from oddflow.service.bus.redis import RedisBus
from oddflow.service.metrics import Metrics
from oddflow.service.worker.loop import ScoringWorker
from oddflow.service.worker.pacing import MAX_SPEED_ON_A_GPU, MIN_SLICE_FLOWS, SLICE_SECONDS, Pace
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests.conftest import ROOT
from tests.service.doubles import OneModel, PortModel, heads_from, sample, worker_on
from tests.service.processes import wait_until


def producer(bus, source, patience=10, metrics=None):
    feed, metrics = Prefetch(segments(source)), metrics or Metrics(bus)
    return Producer(bus, metrics, feed, Queue.UPLOAD, Origin.UPLOAD, patience=patience)


def results_of(sending):
    return concat_results([reply.results for reply in sending.replies(lambda: False)])


def score(bus, ports, **options):
    return results_of(producer(bus, [heads_from(ports)], **options))


def put(bus, ports, queue=Queue.FILE, heads=None):
    batch = HeadBatch(heads or heads_from(ports), Origin.FILE, time.time())
    bus.put(queue, Message(str(ports[0]), "inbox", encode(batch)))


def replies(bus, count):
    """By batch ID: its reply, or why it became a dead letter."""
    acks = []
    wait_until(lambda: acks.extend(bus.acks("inbox")) or len(acks) >= count)
    return {
        ack.batch_id: ack.reply.decode()
        if ack.forwarded_to is Queue.DEAD_LETTER
        else decode(ack.reply, Reply)
        for ack in acks
    }


def test_two_workers_share_an_upload_and_the_order_is_kept(bus):
    ports = np.arange(3000)
    with worker_on(bus, PortModel(1e-4)) as one, worker_on(bus, PortModel(2e-4)) as two:
        results = results_of(producer(bus, map(heads_from, np.array_split(ports, 7))))
    assert results.flows["src_port"].tolist() == ports.tolist()
    assert np.allclose(results.score, ports % 100 / 10)
    assert {row: reasons[0]["text"] for row, reasons in results.reasons.items()} == {
        port: f"port {port}" for port in range(3000) if port % 100 > 30
    }
    shares = [sample(metrics, "flows_scored_total") for metrics in (one, two)]
    assert sum(shares) == 3000 and min(shares) > 0
    assert set(bus.depths().values()) == {0}


def test_small_batches_are_scored_in_one_call_and_answered_apart(bus):
    for port in (10, 20, 90):
        put(bus, [port, port + 1], Queue.QUICK)
    model = PortModel()
    with worker_on(bus, model):
        answers = replies(bus, 3)
    assert model.calls == [[10, 11, 20, 21, 90, 91]]
    assert answers["20"].results.reasons == {}
    assert answers["90"].results.reasons[1][0]["text"] == "port 91"


def test_a_small_request_goes_ahead_in_the_middle_of_a_large_batch(bus):
    model = PortModel()
    model.gate.clear()
    put(bus, range(1000, 3000), Queue.UPLOAD)
    with worker_on(bus, model), ThreadPoolExecutor() as threads:
        wait_until(lambda: model.calls)
        small = threads.submit(score, bus, range(10))
        wait_until(lambda: bus.depths()[Queue.QUICK])
        model.gate.set()
        assert len(small.result()) == 10
    assert len(model.calls[0]) < 100
    assert model.calls[1] == list(range(10))


def test_a_slow_upload_outlasts_its_patience_and_its_leases(make_bus):
    bus = make_bus(lease=2)  # so that a busy machine does not make a heartbeat late
    with worker_on(bus, PortModel(0.02)) as one, worker_on(bus, PortModel(0.02)) as two:
        assert len(score(bus, range(128), patience=0.1)) == 128
    assert sample(one, "batches_reclaimed_total") + sample(two, "batches_reclaimed_total") == 0


def test_a_dead_workers_batch_is_reclaimed(bus):
    put(bus, [99])
    assert bus.take(WORKER_QUEUES)  # and never heard of again
    with worker_on(bus) as metrics:
        assert replies(bus, 1)["99"].results.anomalous.tolist() == [1]
    assert sample(metrics, "batches_reclaimed_total") == 1
    assert bus.depths()[Queue.MONITOR] == 1


def test_a_failing_batch_is_set_aside_and_its_neighbours_are_scored(bus):
    for port in (1, 2, 3):
        put(bus, [port])
    model = PortModel(fails_on=2)
    with worker_on(bus, model) as metrics:
        answers = replies(bus, 3)
    assert [len(answers[batch].results) for batch in "13"] == [1, 1]
    assert "failed 3 times" in answers["2"]
    assert sum(2 in call for call in model.calls) == MAX_ATTEMPTS
    assert sample(metrics, "batches_set_aside_total", reason="failing") == 1
    assert bus.depths()[Queue.DEAD_LETTER] == 1


def test_a_broken_worker_ends_and_leaves_the_batch_to_others(bus):
    class Broken(PortModel):
        def warm_up(self):
            raise ModelError("the GPU is gone")

    put(bus, [5])
    with pytest.raises(ModelError):
        ScoringWorker(bus, OneModel(Broken(fails_on=5)), 0.001, Metrics(bus)).run(threading.Event())
    assert bus.members() == []
    with worker_on(bus):
        assert len(replies(bus, 1)["5"].results) == 1


def test_an_unreadable_batch_never_reaches_the_model(bus):
    bus.put(Queue.FILE, Message("junk", "inbox", b"junk"))
    model = PortModel()
    with worker_on(bus, model) as metrics:
        assert "message" in replies(bus, 1)["junk"]
    assert model.calls == []
    assert sample(metrics, "batches_set_aside_total", reason="unreadable") == 1


@pytest.mark.parametrize("trained", [False, True], ids=["first day", "trained"])
def test_only_a_tap_that_outruns_the_networks_is_degraded(trained, trained_model, monkeypatch):
    """With the real networks, held to a speed of 400 flows a second."""
    monkeypatch.setattr("oddflow.service.worker.loop.TAP_SECONDS", 2 * SLICE_SECONDS)
    monkeypatch.setattr(Pace, "record", lambda *_: None)
    model, bus = load(trained_model if trained else None, "cpu"), MemoryBus()
    heads = Heads.concat(
        list(CaptureReader([ROOT / "samples" / "normal.pcap.gz"], TrafficOptions()))
    )
    heads = heads.where(heads.flows["window"] == 0)

    def scored_by_networks(queue, heads):
        put(bus, [0], queue, heads)
        return np.isfinite(replies(bus, 1)["0"].results.scores[:, 0]).sum()

    with worker_on(bus, model) as metrics:
        assert scored_by_networks(Queue.TAP, heads.slice(0, 20)) == 20
        assert scored_by_networks(Queue.FILE, heads.slice(20, 220)) == 200
        networks, seen = model.engines.networks, []
        monkeypatch.setattr(
            model.raw_scores,
            "_engines",
            replace(
                model.engines, networks=lambda tokens: seen.append(len(tokens)) or networks(tokens)
            ),
        )
        scored = scored_by_networks(Queue.TAP, heads)
    assert 0 < sum(seen) <= 2 * Pace("cpu").slice_flows
    assert sample(metrics, "flows_without_networks_total") == len(heads) - scored > 0


def test_an_outage_raises_and_the_work_goes_on_afterwards(bus):
    sending = producer(bus, [heads_from(range(1000))], patience=0)
    with pytest.raises(UnavailableError, match="no scoring worker"):
        results_of(sending)
    with worker_on(bus):
        assert results_of(sending).flows["src_port"].tolist() == list(range(1000))


def test_a_batch_that_is_answered_twice_counts_once(bus):
    put_once = bus.put
    bus.put = lambda *args: put_once(*args) and put_once(*args)
    with worker_on(bus):
        assert score(bus, range(1000)).flows["src_port"].tolist() == list(range(1000))


def test_flows_before_an_error_are_scored(bus):
    def source():
        yield heads_from([1, 2])
        raise CaptureError("damaged")

    with worker_on(bus):
        answers = producer(bus, source()).replies(lambda: False)
        assert len(next(answers).results) == 2
        with pytest.raises(CaptureError):
            next(answers)


def test_a_redis_restart_under_an_upload_loses_no_flow(own_redis):
    bus = RedisBus(own_redis.url, lease=1)
    model, metrics = PortModel(), Metrics(bus)
    model.gate.clear()
    with worker_on(bus, model), ThreadPoolExecutor() as threads:
        upload = threads.submit(score, bus, range(2000), metrics=metrics)
        wait_until(lambda: model.calls)
        own_redis.stop()
        own_redis.start()
        model.gate.set()
        assert upload.result().flows["src_port"].tolist() == list(range(2000))
    assert sample(metrics, "batches_resent_total") > 0


@pytest.mark.parametrize(
    ("speed", "flows"),
    [
        (20, MIN_SLICE_FLOWS),
        (1000, 1000 * SLICE_SECONDS),
        (1e7, MAX_SPEED_ON_A_GPU * SLICE_SECONDS),
    ],
)
def test_calls_are_sized_from_measured_speed(speed, flows):
    pace = Pace("cuda")
    for _ in range(40):
        pace.record(pace.slice_flows, pace.slice_flows / speed)
    assert pace.slice_flows == pytest.approx(flows, abs=1)
    pace.record(1, SLICE_SECONDS / 2)  # mostly fixed cost
    assert pace.slice_flows == pytest.approx(flows, abs=1)
