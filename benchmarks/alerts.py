"""The incident manager, in CPU time: python -m benchmarks.alerts [--incidents N].

It times a live tap of made-up flows, then searches of a history of made-up incidents.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from oddflow.incidents.incident import Evidence, Incident
from oddflow.models.results import DETECTORS, Results
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.incidents import IncidentManager
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.search import Search
from oddflow.service.monitor.store import MAX_INCIDENTS, Changes, IncidentStore
from oddflow.traffic.frames import from_flows
from oddflow.traffic.heads import FLOW, Heads

TAP_SECONDS, BATCH_SECONDS = 30, 0.5
SEARCHES = [
    {},
    {"order": "severity"},
    {"alerted": True},
    {"offset": 10_000},
    {"ip": "10.1.0.77"},
    {"ip": "10.0.0.0/8"},
    {"port": 22},
    {"name": "site77.example"},
    {"q": "site77 minute"},
]
RANDOM = random.Random(0)
START = datetime(2027, 1, 1, tzinfo=UTC)


def made_up(number: int) -> Incident:
    host, name = (
        f"10.1.{RANDOM.randrange(80)}.{RANDOM.randrange(250)}",
        f"site{number % 5000}.example",
    )
    seen, rank = START + timedelta(seconds=10 * number), RANDOM.uniform(2, 6.04)
    text = f"connected to {name} every minute"
    shared = {
        "first_seen": seen,
        "last_seen": seen,
        "score": rank,
        "flows": 60,
        "proto": "TCP",
        "src_ip": host,
        "dest_ip": f"198.18.0.{number % 250}",
        "direction": "outbound",
        "dest_port": RANDOM.choice([22, 53, 80, *[443] * 7]),
    }
    return Incident(
        **shared,
        id=number,
        severity=3,
        severity_score=rank,
        scores={"beacon": rank},
        detectors=["beacon"],
        signature="ODDFLOW beacon",
        signature_id=1_900_006,
        summary=f"{host} {text}",
        reasons=[text],
        hosts=[host],
        names=[name],
        origin="tap",
        alerted=rank > 6,
        model="",
        examples=[],
        evidence=[Evidence(detector="beacon", text=text, name=name, **shared)],
    )


def milliseconds(step: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        started = time.process_time()
        step()
        times.append(1000 * (time.process_time() - started))
    return statistics.median(times)


def manager_in(state: Path) -> IncidentManager:
    options = AlertOptions(), OutputOptions()
    return IncidentManager(state, Metrics(MemoryBus()), *options, lambda: None)


def tap_batches(number: int, count: int) -> tuple[ScoredBatch, RecordBatch]:
    """Web connections of 250 clients, of which one in a thousand is flagged."""
    draw, flows = np.random.default_rng(number), np.zeros(count, FLOW)
    end_ns = int((START.timestamp() + (number + 1) * BATCH_SECONDS) * 1e9)
    flows["start_ns"] = end_ns - np.sort(draw.integers(1, BATCH_SECONDS * 1e9, count))[::-1]
    flows["flow_id"], flows["src_port"] = (
        draw.integers(1 << 53, size=count),
        draw.integers(1 << 16, size=count),
    )
    flows["ip_version"], flows["proto"], flows["dest_port"], flows["answered"] = 4, 6, 443, 1
    for end, first in (("src_ip", 10), ("dest_ip", 198)):
        flows[end][:, 0], flows[end][:, 3] = first, draw.integers(1, 251, count)
    score = -np.log10(draw.random(count, np.float32) + 1e-9)
    scores = np.repeat(score[:, None], len(DETECTORS), 1)
    results = Results(flows, score, scores, (score > 3).astype(np.int8), {})
    sizes = pl.Series(draw.integers(500, 50_000, count))
    counts = {
        "pkts_toserver": 9,
        "pkts_toclient": 9,
        "bytes_toserver": sizes,
        "bytes_toclient": sizes,
    }
    records = from_flows(flows)
    records = records.with_columns(**counts).cast(records.schema)
    rows, name = np.zeros(0, np.intp), f"tap-{number}"
    return (
        ScoredBatch(name, "", Origin.TAP, 0.001, results, rows, Heads.empty()),
        RecordBatch(name, Origin.TAP, "", records, end_ns),
    )


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split()[3])


def time_a_tap(flows_a_second: int, state: Path) -> None:
    def run() -> None:
        for scored, records in batches:
            manager.add_scores(scored)
            manager.commit()
            manager.add_records(records)
            manager.commit()

    size = int(flows_a_second * BATCH_SECONDS)
    batches = [tap_batches(number, size) for number in range(int(TAP_SECONDS / BATCH_SECONDS))]
    with (manager := manager_in(state)).running():
        before = bytes_written()
        share = milliseconds(run, 1) / 1000 / TAP_SECONDS
        written = (bytes_written() - before) / TAP_SECONDS
    print(f"| {flows_a_second:,} | {share:.1%} | {written / 1000:,.0f} kB |")


def time_searches(incidents: int, state: Path) -> None:
    spent = 0.0
    with (store := IncidentStore(state, Metrics(MemoryBus()))).opened():
        for first in range(0, incidents, 1000):
            changes = Changes({number: made_up(number) for number in range(first, first + 1000)})
            spent += milliseconds(partial(store.save_now, changes), 1)
    size = (state / "alerts.sqlite").stat().st_size >> 20
    print(f"\n{incidents:,} incidents, saved at {1000 * incidents / spent:,.0f}/s: {size} MiB\n")
    manager = manager_in(state)
    steps = {str(query): partial(manager.search, Search(**query)) for query in SEARCHES} | {
        "Hosts by risk": manager.host_risks,
        "A rule's preview": partial(manager.preview, {"dest_port": 22}),
        "Pruning": manager.tidy,
    }
    print("| Request | Time |\n|---|---|")
    with manager.running():
        for name, step in steps.items():
            print(f"| {name} | {milliseconds(step):.0f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=MAX_INCIDENTS // 5)
    incidents = parser.parse_args().incidents
    print("| Flows a second | Of one core | Written a second |\n|---|---|---|")
    for rate in (10, 1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            time_a_tap(rate, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        time_searches(incidents, Path(folder))
