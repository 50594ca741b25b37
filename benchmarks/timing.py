"""Timing a piece of work, and printing it beside its peer's."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

REPEATS = 5


class Rate(NamedTuple):
    flows_per_second: float
    setting: str


Row = tuple[str, Rate, Rate | None]


def measure(work: Callable[[], object], flows: int, device: str, setting: str = "") -> Rate:
    """The median of REPEATS runs, after one to warm up."""
    seconds = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return Rate(flows / statistics.median(seconds[1:]), f"batch {flows} {setting}".strip())


def describe(rate: Rate) -> str:
    if rate.setting.startswith("batch 1 "):
        return f"{1e3 / rate.flows_per_second:.3f} ms ({rate.setting})"
    return f"{rate.flows_per_second:,.1f} flows/s ({rate.setting})"


def print_table(rows: Iterable[Row], device: str) -> None:
    print(torch.cuda.get_device_name() if device == "cuda" else "One CPU core", end="\n\n")
    print("| Work | oddflow | Peer | Ratio |\n|---|---|---|---|")
    for work, ours, peer in rows:
        ratio = f"{ours.flows_per_second / peer.flows_per_second:.1f}" if peer else ""
        theirs = describe(peer) if peer else ""
        print(f"| {work} | {describe(ours)} | {theirs} | {ratio} |", flush=True)
