"""The flow log: how fast it is written, how large it is, and how long a search takes.

python -m benchmarks.flow_log                     2 million flows
python -m benchmarks.flow_log --flows 50000000    the published figures

Each flow comes as a score and a record, and three in ten have a second record in the next flush.
The figures include compaction.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from oddflow.addresses import subnet
from oddflow.models.results import DETECTORS, Results
from oddflow.records import complete
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.flow_log.log import FLUSH_SECONDS, FlowLog
from oddflow.service.monitor.flow_log.options import FlowLogOptions
from oddflow.service.monitor.flow_log.search import Filter, search
from oddflow.traffic.heads import FLOW, Heads

FLOWS_A_SECOND = 50_000  # of packet time; they are written as fast as they can be
CLIENTS, SITES = 5000, 200_000
START = 1_800_000_000
REPEATS = 3
SEARCHES = {
    "A workstation": Filter(ip=subnet("10.0.7.7")),
    "The resolver, with a third of all flows": Filter(ip=subnet("10.0.255.53")),
    "A rare outside address": Filter(ip=subnet("100.0.195.80")),
    "An address that is not there": Filter(ip=subnet("100.200.0.1")),
    "A subnet": Filter(ip=subnet("10.0.8.0/21")),
    "The commonest domain": Filter(name="site1.example"),
    "A rare domain": Filter(name="site50000.example"),
    "A domain that is not there": Filter(name="absent.example"),
    "A port": Filter(port=3389),
    "No filter": Filter(),
}


def traffic(rng: np.random.Generator, first: int, count: int) -> tuple[Results, pl.DataFrame]:
    """Lookups and TLS connections of an office, to sites whose popularity follows Zipf's law."""
    flows = np.zeros(count, FLOW)
    serial = first + np.arange(count)
    site = (SITES ** rng.random(count)).astype(np.uint32)
    lookup = rng.random(count) < 1 / 3
    flows["flow_id"] = rng.integers(1 << 21, size=count) << 32 | serial
    flows["start_ns"] = START * 10**9 + (serial + rng.random(count)) * (10**9 / FLOWS_A_SECOND)
    flows["ip_version"], flows["proto"] = 4, np.where(lookup, 17, 6)
    flows["src_port"] = rng.integers(32_768, 61_000, count)
    flows["dest_port"] = np.where(lookup, 53, 443)
    addresses = {
        "src_ip": 10 << 24 | rng.integers(CLIENTS, size=count),
        "dest_ip": np.where(lookup, 10 << 24 | 255 << 8 | 53, 100 << 24 | site),
    }
    texts = {}
    for name, numbers in addresses.items():
        flows[name][:, :4] = octets = numbers.astype(">u4").view(np.uint8).reshape(-1, 4)
        texts[name] = pl.format("{}.{}.{}.{}", *map(pl.Series, octets.T.copy()))
    sent, received = (
        np.where(lookup, rng.integers(60, 200, count), rng.lognormal(mean, 1.5, count))
        for mean in (8, 10)
    )
    copied = ("flow_id", "start_ns", "proto", "src_port", "dest_port")
    records = pl.DataFrame({name: flows[name].copy() for name in copied}).with_columns(
        end_ns=flows["start_ns"] + rng.lognormal(19, 2, count).astype(np.int64),
        part=0,
        state=pl.lit("closed"),
        answered=True,
        midstream=False,
        pkts_toserver=sent // 700 + 1,
        pkts_toclient=received // 1400 + 1,
        bytes_toserver=sent,
        bytes_toclient=received,
        bursts=rng.geometric(0.6, count),
        app_proto=pl.Series(["tls", "dns"]).gather(lookup.astype(np.uint32)),
        name=pl.format("www.site{}.example", pl.Series(site)),
        ja4=pl.when(pl.Series(~lookup)).then(
            pl.format("t13d1516h2_8daaf6152771_{}", pl.Series(addresses["src_ip"] % 20))
        ),
        **texts,
    )
    flows["name"] = records["name"].to_numpy().astype(bytes)
    scores = rng.exponential(0.43, (count, 1 + len(DETECTORS))).astype(np.float32)
    odd = (scores[:, 0] > 3).astype(np.int8)
    return Results(flows, scores[:, 0], scores[:, 1:], odd, {}), complete(records)


def write(log: FlowLog, clock: list[float], flows: int) -> None:
    rng, step = np.random.default_rng(0), int(FLOWS_A_SECOND * FLUSH_SECONDS)
    wall = cpu = 0.0
    later = complete(pl.DataFrame())
    for first in range(0, flows, step):
        results, records = traffic(rng, first, min(step, flows - first))
        before = time.perf_counter(), time.process_time()
        no_rows = np.zeros(0, np.intp)
        log.add_scores(ScoredBatch("", "", Origin.TAP, None, results, no_rows, Heads.empty()))
        for frame in (records, later):
            log.add_records(RecordBatch("", Origin.TAP, "tap", frame))
        log.flush()
        clock[0] += FLUSH_SECONDS if first + step < flows else 3600
        log.compact()
        wall, cpu = wall + time.perf_counter() - before[0], cpu + time.process_time() - before[1]
        later = records.sample(fraction=0.3, seed=0).with_columns(pl.col("part") + 1)
    size = sum(path.stat().st_size for path in log.folder.iterdir())
    print(f"Written and compacted: {flows / wall:,.0f} flows/s, {flows / cpu:,.0f} a CPU second")
    print(f"Size: {size / flows:.1f} bytes a flow\n")


def time_searches(log: FlowLog) -> None:
    print("| Search | Matches | First, s | Later, s | CPU, s |\n|---|---|---|---|---|")
    for title, wanted in SEARCHES.items():
        seconds = []
        for _ in range(REPEATS + 1):
            before, cpu = time.perf_counter(), time.process_time()
            total = log.read(partial(search, wanted=wanted, limit=100))[1]
            seconds.append(time.perf_counter() - before)
        figures = seconds[0], statistics.median(seconds[1:]), time.process_time() - cpu
        print(
            f"| {title} | {total:,} | {' | '.join(f'{one:.2f}' for one in figures)} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--flows", type=int, default=2_000_000)
    flows, clock = parser.parse_args().flows, [float(START)]
    with tempfile.TemporaryDirectory() as folder:
        log = FlowLog(Path(folder), Metrics(MemoryBus()), FlowLogOptions(), lambda: clock[0])
        write(log, clock, flows)
        time_searches(log)


if __name__ == "__main__":
    main()
