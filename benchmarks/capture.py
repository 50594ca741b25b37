"""Capture to heads and records on one core: python -m benchmarks.capture [--scale [FLOWS]].

By default oddflow and its peers read the same two files from the page cache. Rates are for each
second of CPU time, which takes in the system's share and that of child processes, and leaves out
imports. The peers come with the `bench` extra, and pyshark needs tshark.
NFStream dissects, as it does by default; dpkt and pyshark only find the flows.

With --scale, ever longer captures are piped from the generator, each into a new process.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

from benchmarks.traffic import KINDS
from oddflow.inputs import InputReader
from oddflow.traffic.options import TrafficOptions

OPTIONS = TrafficOptions(snap_bytes=512)  # what the default model reads
FLOWS = {"short": 100_000, "bulk": 2_048}
DPKT_PACKETS, PYSHARK_PACKETS = 200_000, 4_000  # the slow peers read only the start of a file
SCALE_FLOWS = 10_000_000


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def warm_up() -> None:
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(KINDS["short"](2))
        file.flush()
        with_oddflow(Path(file.name))


def with_oddflow(path):
    """Packets, flows, and flows with a name."""
    reader, named = InputReader([path], OPTIONS), 0
    for _, records in reader:
        if len(records):
            named += ((records["part"] == 0) & records["name"].is_not_null()).sum()
    return reader.summary().packets, reader.summary().flows, named


def with_nfstream(nfstream, path):
    flows = nfstream.NFStreamer(str(path), n_meters=1, idle_timeout=120)
    sizes, names = zip(
        *((f.bidirectional_packets, f.requested_server_name) for f in flows), strict=True
    )
    return sum(sizes), len(sizes), sum(map(bool, names))


def with_dpkt(dpkt, path):
    flows, packets = set(), 0
    with path.open("rb") as file:
        for _, frame in islice(dpkt.pcap.Reader(file), DPKT_PACKETS):
            ip = dpkt.ethernet.Ethernet(frame).data
            flows.add((ip.p, *sorted([(ip.src, ip.data.sport), (ip.dst, ip.data.dport)])))
            packets += 1
    return packets, len(flows), 0


def with_pyshark(pyshark, path):
    flows, packets = set(), 0
    first = ["-c", str(PYSHARK_PACKETS)]
    with pyshark.FileCapture(str(path), keep_packets=False, custom_parameters=first) as capture:
        for packet in capture:
            ip, ports = packet.ip, packet[packet.transport_layer]
            flows.add((ip.proto, *sorted([(ip.src, ports.srcport), (ip.dst, ports.dstport)])))
            packets += 1
    return packets, len(flows), 0


def compare() -> None:
    import dpkt
    import nfstream
    import pyshark

    readers = {  # and how many runs each gets, of which the median counts
        "oddflow": (with_oddflow, 7),
        "NFStream": (partial(with_nfstream, nfstream), 3),
        "dpkt": (partial(with_dpkt, dpkt), 1),
        "pyshark": (partial(with_pyshark, pyshark), 1),
    }
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    warm_up()
    print("traffic  reader      packets    flows    named    packets/s   flows/s  oddflow is")
    for kind, flows in FLOWS.items():
        with tempfile.NamedTemporaryFile(suffix=".pcap") as file:
            file.writelines(KINDS[kind](flows))
            file.flush()
            rates = {}
            for name, (reader, repeats) in readers.items():
                runs = []
                for _ in range(repeats):
                    started = cpu_seconds()
                    packets, found, named = reader(Path(file.name))
                    runs.append(cpu_seconds() - started)
                seconds = statistics.median(runs)
                rates[name] = packets / seconds
                print(
                    f"{kind:9}{name:9}{packets:10,}{found:9,}{named:9,}{rates[name]:13,.0f}"
                    f"{found / seconds:10,.0f}{rates['oddflow'] / rates[name]:10,.1f} x",
                    flush=True,
                )


def scale_row(kind: str, flows: int) -> str:
    warm_up()
    command = [sys.executable, "-m", "benchmarks.traffic", kind, str(flows)]
    # At this rate a flood has more flows open at once than the table holds.
    with subprocess.Popen([*command, "--per-second", "20000"], stdout=subprocess.PIPE) as source:
        reader = InputReader([f"/dev/fd/{source.stdout.fileno()}"], OPTIONS)
        started = time.process_time()
        for _ in reader:
            pass
        seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS: bytes; Linux: KiB
    peak *= 1 if sys.platform == "darwin" else 1024
    summary = reader.summary()
    return (
        f"{kind:7}{summary.flows:11,}{seconds:8.2f}{summary.packets / seconds:12,.0f}"
        f"{peak / 1e6:9.0f}{summary.early_heads:13,}{summary.evicted_flows:12,}"
    )


def scale(most: int) -> None:
    warm_up()  # compiling takes memory that a later start does not need
    print("traffic      flows   CPU s   packets/s  peak MB  early heads     evicted")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind in "short", "flood":
            for row in pool.map(partial(scale_row, kind), [most // 10, most // 3, most]):
                print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", nargs="?", type=int, const=SCALE_FLOWS, metavar="FLOWS")
    most = parser.parse_args().scale
    if most:
        scale(most)
    else:
        compare()


if __name__ == "__main__":
    main()
