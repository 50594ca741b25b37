"""Capture to flow heads on one core: python -m benchmarks.capture [--scale [FLOWS]].

By default oddflow and its peers read the same two files from the page cache. Rates are for each
second of CPU time, which takes in the system's share and that of child processes, and leaves out
imports. The peers come with the `bench` extra, and pyshark needs tshark.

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
from oddflow.captures import CaptureReader
from oddflow.traffic.options import TrafficOptions
from tests.packets import read

OPTIONS = TrafficOptions(snap_bytes=512)  # what the default model reads
FLOWS = {"short": 100_000, "bulk": 2_048}
DPKT_PACKETS, PYSHARK_PACKETS = 200_000, 4_000  # the slow peers read only the start of a file
SCALE_FLOWS = 10_000_000


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def warm_up() -> None:
    read(*KINDS["short"](2))


def with_oddflow(path):
    reader = CaptureReader([path], OPTIONS)
    for _ in reader:
        pass
    return reader.summary().packets, reader.summary().flows


def with_nfstream(nfstream, path):
    flows = nfstream.NFStreamer(str(path), n_dissections=0, n_meters=1, idle_timeout=120)
    sizes = [flow.bidirectional_packets for flow in flows]
    return sum(sizes), len(sizes)


def with_dpkt(dpkt, path):
    flows, packets = set(), 0
    with path.open("rb") as file:
        for _, frame in islice(dpkt.pcap.Reader(file), DPKT_PACKETS):
            ip = dpkt.ethernet.Ethernet(frame).data
            flows.add((ip.p, *sorted([(ip.src, ip.data.sport), (ip.dst, ip.data.dport)])))
            packets += 1
    return packets, len(flows)


def with_pyshark(pyshark, path):
    flows, packets = set(), 0
    first = ["-c", str(PYSHARK_PACKETS)]
    with pyshark.FileCapture(str(path), keep_packets=False, custom_parameters=first) as capture:
        for packet in capture:
            ip, ports = packet.ip, packet[packet.transport_layer]
            flows.add((ip.proto, *sorted([(ip.src, ports.srcport), (ip.dst, ports.dstport)])))
            packets += 1
    return packets, len(flows)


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
    print("traffic  reader      packets    flows    packets/s   flows/s  oddflow is")
    for kind, flows in FLOWS.items():
        with tempfile.NamedTemporaryFile(suffix=".pcap") as file:
            file.writelines(KINDS[kind](flows))
            file.flush()
            rates = {}
            for name, (reader, repeats) in readers.items():
                runs = []
                for _ in range(repeats):
                    started = cpu_seconds()
                    packets, found = reader(Path(file.name))
                    runs.append(cpu_seconds() - started)
                seconds = statistics.median(runs)
                rates[name] = packets / seconds
                print(
                    f"{kind:9}{name:9}{packets:10,}{found:9,}{rates[name]:13,.0f}"
                    f"{found / seconds:10,.0f}{rates['oddflow'] / rates[name]:10,.1f} x",
                    flush=True,
                )


def scale_row(flows: int) -> str:
    warm_up()
    command = [sys.executable, "-m", "benchmarks.traffic", "short", str(flows)]
    # At this rate more flows are open at once than the table holds.
    with subprocess.Popen([*command, "--per-second", "20000"], stdout=subprocess.PIPE) as source:
        reader, size = CaptureReader([f"/dev/fd/{source.stdout.fileno()}"], OPTIONS), 0
        started = time.process_time()
        for heads in reader:
            size += int(heads.packets["length"].sum())
        seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS: bytes; Linux: KiB
    peak *= 1 if sys.platform == "darwin" else 1024
    summary = reader.summary()
    return (
        f"{summary.flows:11,}{size / 1e9:10.2f}{seconds:8.2f}{summary.packets / seconds:12,.0f}"
        f"{peak / 1e6:9.0f}{summary.early_heads:13,}{summary.evicted_flows:12,}"
    )


def scale(most: int) -> None:
    warm_up()  # compiling takes memory that a later start does not need
    print("      flows  GB of IP   CPU s   packets/s  peak MB  early heads     evicted")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in pool.map(scale_row, [most // 100, most // 10, most // 3, most]):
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
