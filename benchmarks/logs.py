"""How fast logs are read, and in how much memory: python -m benchmarks.logs [ROWS...].

Each made-up log is read by a process of its own, on one core and then on all. A third of its
lines give names, and flows are logged out of order, as they end. The logs take up to 5 GB.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from oddflow.inputs import InputReader
from oddflow.traffic.options import TrafficOptions

BLOCK_FLOWS = 100_000
FLOWS_A_SECOND = 1000


def connections(first: int) -> pl.DataFrame:
    """With all the columns of Zeek's conn log."""
    chance, col = np.random.default_rng(first), pl.col
    duration = chance.exponential(5, BLOCK_FLOWS).round(6)
    drawn = {name: chance.integers(1, 250, BLOCK_FLOWS) for name in "abcd"}
    numbers = np.arange(first, first + BLOCK_FLOWS)
    return pl.DataFrame({"n": numbers, "duration": duration, **drawn}).select(
        ts=(1.7e9 + col("n") / FLOWS_A_SECOND - col("duration")).round(6),
        uid=pl.format("C{}", col("n").hash() // 256),
        **{
            "id.orig_h": pl.format("10.0.{}.{}", col("a") % 8, "b"),
            "id.orig_p": 32768 + col("n") % 28000,
            "id.resp_h": pl.format("198.18.{}.{}", "c", "d"),
            "id.resp_p": pl.lit(443),
        },
        proto=pl.lit("tcp"),
        service=pl.lit("ssl"),
        duration="duration",
        orig_bytes=col("a") * 90,
        resp_bytes=col("b") * 900,
        conn_state=pl.lit("SF"),
        local_orig=True,
        local_resp=False,
        missed_bytes=0,
        history=pl.lit("ShADadFf"),
        orig_pkts="a",
        orig_ip_bytes=col("a") * 142,
        resp_pkts="b",
        resp_ip_bytes=col("b") * 952,
    )


def hellos(flows: pl.DataFrame) -> pl.DataFrame:
    name = pl.format("host{}.example.com", pl.col("id.orig_p"))
    ends = "ts", "uid", "^id.*$"
    return flows.gather_every(2).select(*ends, version=pl.lit("TLSv13"), server_name=name)


def zeek_tsv(flows: pl.DataFrame) -> Iterator[tuple[str, str]]:
    for name, rows in ("conn", flows), ("ssl", hellos(flows)):
        yield name, f"#path\t{name}\n#fields\t" + rows.write_csv(separator="\t")


def zeek_json(flows: pl.DataFrame) -> Iterator[tuple[str, str]]:
    yield "conn", flows.write_ndjson()
    yield "ssl", hellos(flows).write_ndjson()


def eve(flows: pl.DataFrame) -> Iterator[tuple[str, str]]:
    def iso(seconds: pl.Expr) -> pl.Expr:
        micros = (seconds * 1e6).cast(pl.Int64)
        return pl.from_epoch(micros, "us").dt.to_string("%Y-%m-%dT%H:%M:%S%.6f+0000")

    def events(rows: pl.DataFrame, kind: str, **fields: pl.Expr) -> str:
        ends = {"src_ip": "id.orig_h", "src_port": "id.orig_p"}
        ends |= {"dest_ip": "id.resp_h", "dest_port": "id.resp_p"}
        top = {"timestamp": iso(col("ts")), "flow_id": col("uid").hash() // 4096}
        top |= {"event_type": pl.lit(kind), "proto": pl.lit("TCP")}
        return rows.select(**top, **ends, **fields).write_ndjson()

    col = pl.col
    flow = pl.struct(
        pkts_toserver="orig_pkts",
        pkts_toclient="resp_pkts",
        bytes_toserver="orig_ip_bytes",
        bytes_toclient="resp_ip_bytes",
        start=iso(col("ts")),
        end=iso(col("ts") + col("duration")),
        state=pl.lit("closed"),
        reason=pl.lit("timeout"),
    )
    tcp = pl.struct(**{f"tcp_flags{side}": pl.lit("1b") for side in ("", "_ts", "_tc")})
    yield "eve", events(hellos(flows), "tls", tls=pl.struct("version", sni="server_name"))
    yield "eve", events(flows, "flow", app_proto=pl.lit("tls"), flow=flow, tcp=tcp)


FORMATS: dict[str, Callable[[pl.DataFrame], Iterator[tuple[str, str]]]] = {
    "Zeek TSV": zeek_tsv,
    "Zeek JSON": zeek_json,
    "eve.json": eve,
}


def read(folder: str) -> None:
    started, started_at, flows, named = time.process_time(), time.perf_counter(), 0, 0
    for _, records in InputReader([folder], TrafficOptions()):
        flows, named = flows + len(records), named + records["name"].count()
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    assert flows == 2 * named
    print(flows + named, time.process_time() - started, time.perf_counter() - started_at, peak_mib)


def measure(folder: str, threads: int) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.logs", "--read", folder]
    said = subprocess.check_output(command, env=os.environ | {"POLARS_MAX_THREADS": str(threads)})
    return list(map(float, said.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_500_000, 10_500_000])
    parser.add_argument("--format", choices=FORMATS, action="append")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return read(options.read)
    print(
        "| Log | Rows | Rows/s, one core | Rows/s, all cores | Peak memory |\n" + "|---" * 5 + "|"
    )
    for name in options.format or FORMATS:
        for rows in options.rows:
            firsts = range(0, rows * 2 // 3, BLOCK_FLOWS)
            with TemporaryDirectory() as folder:
                for first in firsts:
                    for file, text in FORMATS[name](connections(first)):
                        with Path(folder, f"{file}.log").open("a") as log:
                            log.write(text)
                lines, cpu_seconds, _, peak_mib = measure(folder, 1)
                seconds = measure(folder, os.cpu_count() or 1)[2]
            figures = lines, lines / cpu_seconds, lines / seconds, peak_mib
            print("| {} | {:,.0f} | {:,.0f} | {:,.0f} | {:,.0f} MiB |".format(name, *figures))
    return None


if __name__ == "__main__":
    main()
