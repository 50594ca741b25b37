"""The detectors on generated records: python -m benchmarks.hosts [PART]... [--seed N].

`detection` shows how small an attack is still found. It cannot show how many false alerts a real
network gives: benchmarks/sites.py does. `flood` shows peak memory, so it comes first.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.office import SERVER, office
from oddflow.hunting import HuntOptions, hunt
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP
from tests.behaviour.flows import DAY, HOUR, beats, evenly, flows, hunted, learn, observe

SEED = 2027
TRIALS = 3
FLOOD_FLOWS, FLOOD_BATCH = 3_000_000, 100_000


def spoofed(rng, times, dest):
    return flows(times, ("64.0.0.0", rng.integers(1 << 30, size=len(times))), dest, 443, TCP, False)


def scan(ports, seconds):
    def make(rng, source, target, start):
        tried = 1 + rng.permutation(ports)
        return flows(evenly(ports, seconds, start), source, target, tried, TCP, tried % 500 == 22)

    return make


def sweep(hosts, seconds, port, proto=TCP, alive=0.1, network="10.0.7.0", step=1):
    def make(rng, source, _, start):
        if ":" in network:
            source = "2001:db8:1::", rng.integers(1 << 62)
        targets, answered = (network, rng.permutation(hosts) * step), rng.random(hosts) < alive
        return flows(evenly(hosts, seconds, start), source, targets, port, proto, answered)

    return make


def hammer(count, seconds, port):
    return lambda rng, source, target, start: flows(
        start + rng.uniform(0, seconds, count), source, target, port
    )


def spoofed_flood(count, seconds):
    return lambda rng, _, target, start: spoofed(rng, evenly(count, seconds, start), target)


def beacon(count, period, jitter=0.0, missed=0.0, burst=1, on_grid=False):
    def make(rng, source, target, start):
        times = beats(rng, count, period, 0 if on_grid else jitter, start)
        times += on_grid * period * rng.uniform(-jitter, jitter, count)
        times = times[rng.random(count) >= missed].repeat(burst)
        return flows(times + (burst > 1) * rng.uniform(0, 2, len(times)), source, target, 443)

    return make


ATTACKS = {
    "10,000 ports in 10 s": scan(10_000, 10),
    "100 ports in 1 s": scan(100, 1),
    "60 ports in 1 h": scan(60, HOUR),
    "Port 445 of a /24 in 5 s": sweep(254, 5, 445),
    "Port 443 of a /24 in 1 h": sweep(254, HOUR, 443),
    "Ping of a /24, 80% alive": sweep(254, 5, 8, ICMP, 0.8),
    "Ping of 500 IPv6 hosts in 10 min": sweep(500, 600, 128, ICMPV6, network="2001:db8:7::"),
    "UDP to 200 scattered hosts in 10 min": sweep(200, 600, 5060, UDP, 0, "99.0.0.0", 70_001),
    "SSH guessing, 300 flows in 5 min": hammer(300, 300, 22),
    "Web flood, 20,000 flows in 1 min": hammer(20_000, 60, 443),
    "Spoofed flood, 20,000 flows in 10 s": spoofed_flood(20_000, 10),
    "12 beats of 0.5 s": beacon(12, 0.5),
    "12 beats of 60 s": beacon(12, 60),
    "12 beats of 1 h": beacon(12, HOUR),
    "12 beats of 60 s, 10% jitter": beacon(12, 60, 0.1),
    "12 beats of 60 s, 30% jitter": beacon(12, 60, 0.3),
    "24 beats of 60 s, 30% jitter": beacon(24, 60, 0.3),
    "24 beats, each up to 30% off a 60 s grid": beacon(24, 60, 0.3, on_grid=True),
    "16 beats of 60 s, 20% missed": beacon(16, 60, 0.02, missed=0.2),
    "12 beats of 60 s, 4 flows each": beacon(12, 60, 0.02, burst=4),
}


def detection(seed):
    """Each attack comes from another of the office's desktops, and has a target of its own."""
    rng, knowledge, day = np.random.default_rng(seed), learn(office(seed, 0)), office(seed, 1)
    quiet = hunted(knowledge, day)
    print(f"{len(day):,} flows a day: {len(quiet.incidents)} incidents, {len(quiet.alerts)} alerts")
    ranks = {name: [] for name in ATTACKS}
    for _ in range(TRIALS):
        attacks = {
            name: make(
                rng, ("10.0.1.1", at), ("198.18.0.1", 256 * at), DAY + rng.uniform(9, 11) * HOUR
            )
            for at, (name, make) in enumerate(ATTACKS.items())
        }
        found = hunted(knowledge, day, *attacks.values(), alerts_a_day=100).incidents
        for name, attack in attacks.items():
            ids = set(attack["flow_id"])
            own = [each for each in found if any(flow["flow_id"] in ids for flow in each.examples)]
            ranks[name] += [(each.severity_score, each.alerted) for each in own[:1]]
    print(f"\n| Attack | Found of {TRIALS} | Alerted | Rank |\n|---|---|---|---|")
    for name, found in ranks.items():
        scores, alerted = zip(*found or [(0, 0)], strict=True)
        print(f"| {name} | {len(found)} | {sum(alerted)} | {np.median(scores):.1f} |")


def speed(seed):
    first, second = (office(seed, day, desktops=115) for day in (0, 1))
    knowledge = learn(first)
    for name, work, records in (
        ("Learning", observe, first),
        ("Detecting", lambda day: hunt(day.iter_slices(50_000), knowledge, HuntOptions()), second),
    ):
        started, used = time.perf_counter(), time.process_time()
        work(records)
        rates = (
            len(records) / t for t in (time.perf_counter() - started, time.process_time() - used)
        )
        print("{}: {:,.0f} flows a second, {:,.0f} a CPU second".format(name, *rates))
    with tempfile.TemporaryDirectory() as folder:
        monday, tuesday, model = (Path(folder, name) for name in ("1.log", "2.log", "model"))
        _write_log(first, monday)
        _write_log(second, tuesday)
        for name, words in (
            ("train", ["train", monday, "--out", model]),
            ("hunt with that model", ["hunt", tuesday, "--model", model]),
            ("hunt with no model", ["hunt", tuesday]),
        ):
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "oddflow", *words], check=True, capture_output=True
            )
            print(f"{name}, {len(second):,} log rows: {time.perf_counter() - started:.1f} s")


def _write_log(records, path):
    c = pl.col
    columns = {
        "ts": c("start_ns") / 1e9,
        "uid": c("flow_id"),
        "id.orig_h": c("src_ip"),
        "id.orig_p": c("src_port"),
        "id.resp_h": c("dest_ip"),
        "id.resp_p": c("dest_port"),
        "proto": c("proto").replace_strict({TCP: "tcp", UDP: "udp", ICMP: "icmp"}),
        "service": c("app_proto"),
        "duration": (c("end_ns") - c("start_ns")) / 1e9,
        "conn_state": c("answered").replace_strict({True: "SF", False: "S0"}),
        "orig_pkts": c("pkts_toserver"),
        "orig_ip_bytes": c("bytes_toserver"),
        "resp_pkts": c("pkts_toclient"),
        "resp_ip_bytes": c("bytes_toclient"),
    }
    with path.open("wb") as log:
        log.write("\t".join(["#separator \\x09\n#fields", *columns]).encode() + b"\n")
        log.flush()
        rows = records.select(**columns)
        rows.write_csv(log, include_header=False, separator="\t", null_value="-", float_precision=6)


def flood(seed):
    """Every flow comes from another address, and a third of them from hosts at home."""
    rng, knowledge = np.random.default_rng(seed), learn(office(seed, 0, desktops=5))

    def batches():
        for sent in range(0, FLOOD_FLOWS, FLOOD_BATCH):
            times = evenly(FLOOD_BATCH, 10, DAY + 10 * sent / FLOOD_BATCH)
            at_home = "10.0.0.0", rng.integers(1 << 24, size=len(times[::3]))
            outside = spoofed(rng, np.delete(times, np.s_[::3]), SERVER)
            yield pl.concat([flows(times[::3], at_home, SERVER, 443), outside]).sort("time_ns")
            if (sent + FLOOD_BATCH) % 1_000_000 == 0:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                print(f"{sent + FLOOD_BATCH:,} flows: {peak:,} MiB, {time.process_time():.0f} s")

    found = hunt(batches(), knowledge, HuntOptions())
    print(f"{len(found.alerts)} alerts. The first incident: {found.incidents[0].summary}")


def main():
    parts = {part.__name__: part for part in (flood, detection, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    parser.add_argument("--seed", type=int, default=SEED)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.seed)


if __name__ == "__main__":
    main()
