"""Flow records in bulk, and hunts through them. Times are seconds after EPOCH."""

from ipaddress import ip_address
from itertools import count

import numpy as np
import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import Baseline
from oddflow.hunting import HuntOptions, hunt
from oddflow.incidents.engine import Knowledge
from oddflow.records import complete
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP

DAY, HOUR = 86_400, 3600
EPOCH = 20_000 * DAY
_batches = count(1)


def _addresses(address):
    """Takes an address, or an address and offsets from it."""
    if isinstance(address, str):
        return address
    base = ip_address(address[0])
    distinct, places = np.unique(np.atleast_1d(address[1]), return_inverse=True)
    texts = pl.Series([str(base + offset) for offset in distinct.tolist()], dtype=pl.String)
    return texts[places] if np.ndim(address[1]) else texts.item()


def flows(times, source, dest, port, proto=TCP, answered=True, seconds=0.1, **columns):
    """One whole flow at each of the times. ICMP's port is its type."""
    start = EPOCH * 10**9 + (np.asarray(times) * 1e9).astype(np.int64)
    rows, answered = np.arange(len(start)), np.broadcast_to(answered, len(start))
    packets, end = np.where(answered, 8 if proto == TCP else 1, 1), start + int(seconds * 1e9)
    is_icmp = proto in (ICMP, ICMPV6)
    values = {
        "time_ns": end,
        "flow_id": (next(_batches) << 24) + rows,
        "part": 0,
        "state": "closed",
        "start_ns": start,
        "end_ns": end,
        "proto": proto,
        "src_ip": _addresses(source),
        "src_port": port if is_icmp else 40_000 + rows % 20_000,
        "dest_ip": _addresses(dest),
        "dest_port": 0 if is_icmp else port,
        "answered": answered.copy(),
        "midstream": False,
        "pkts_toserver": packets,
        "pkts_toclient": packets * answered,
        "bytes_toserver": 100 * packets,
        "bytes_toclient": 300 * packets * answered,
    }
    made = pl.DataFrame({"start_ns": start}).with_columns(
        pl.lit(pl.Series(value) if isinstance(value, list) else value).alias(name)
        for name, value in (values | columns).items()
    )
    return complete(made)


def together(*parts):
    return pl.concat(parts).sort("time_ns", maintain_order=True)


def evenly(number, seconds, start=0.0):
    return start + np.arange(number) * seconds / number


def beats(rng, number, period, jitter=0.0, start=0.0):
    """Each sleep is the period, give or take a share of it."""
    return start + np.cumsum(period * rng.uniform(1 - jitter, 1 + jitter, number))


def between(records, start, stop):
    return records.filter((pl.col("start_ns") / 1e9 - EPOCH).is_between(start, stop, "left"))


def observe(records, home_net=None):
    baseline = Baseline(HomeNet(home_net))
    baseline.add(records)
    return baseline.observed()


def learn(records):
    return Knowledge.of(observe(records), None)


def hunted(knowledge, *parts, **options):
    return hunt([together(*parts)], knowledge, HuntOptions(**options))
