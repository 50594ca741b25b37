"""The history of incidents on one core: python -m benchmarks.alerts [--incidents N].

It fills a history with made-up incidents, and times saving, searching and pruning in CPU time.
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

from oddflow.incidents.incident import Evidence, Incident
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.incidents import IncidentManager
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.search import Search
from oddflow.service.monitor.store import MAX_INCIDENTS, Changes, IncidentStore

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


def main(incidents: int, state: Path) -> None:
    spent = 0.0
    with (store := IncidentStore(state, Metrics(MemoryBus()))).opened():
        for first in range(0, incidents, 1000):
            changes = Changes({number: made_up(number) for number in range(first, first + 1000)})
            spent += milliseconds(partial(store.save_now, changes), 1)
    size = (state / "alerts.sqlite").stat().st_size >> 20
    print(
        f"{incidents:,} incidents, saved at {1000 * incidents / spent:,.0f} a second: {size} MiB\n"
    )
    options = AlertOptions(), OutputOptions()
    manager = IncidentManager(state, Metrics(MemoryBus()), *options, lambda: None)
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
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().incidents, Path(folder))
