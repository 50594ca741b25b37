"""The host habits of format 1, as a baseline.

They tell who used which service of which address, what was polled, and each host's peaks. They know
no names, sizes or durations, nor every user of a service, so the detectors that need those wait.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from oddflow.behaviour.activity import DYNAMIC_PORTS
from oddflow.behaviour.detectors import BY_KIND
from oddflow.behaviour.periodicity import BURSTS, CALLS, FLOWS, PARTS, SUMS
from oddflow.behaviour.profiles import CONTACTS, Observed
from oddflow.traffic.protocols import WITH_PORTS

_NOTE = np.dtype(
    [
        *((name, "u1") for name in ("kind", "ip_version", "shared", "rank")),
        ("service", "<i4"),  # the protocol in the high half, and the port or ICMP type in the low
        ("address", "u1", 16),  # of the host that a peak is about, or of the server
        ("source", "u1", 16),  # of a poll; of a service's only user, or zero
        ("peaks", "<f4", (2, 2)),  # of all flows, and of the unanswered; in 2 minutes, and an hour
        ("margins", "<f4", 2),
        ("period", "<f4"),
        ("baseline_seconds", "<f4"),
    ]
)
_PORTS, _SUBNET, _HOSTS, _SCATTER, _REPEATS, _OPENED, _RECEIVED, _USED, _POLL = range(9)
_TICK_SECONDS, _MAX_PAUSE_TICKS = 2, 450
_OUTSIDE = "240.0.0.1"  # reserved, so on no home network
_FED = (
    *("port_scan", "sweep", "flood", "distributed_flood", "guessing", "service_down"),
    *("beacon", "beacon_in_groups", "new_peer", "new_service", "internet_probing"),
)
c = pl.col


def migrate(arrays: Mapping[str, Any]) -> Observed:
    """Takes a model's habits, or those that a learner had saved."""
    notes = np.ascontiguousarray(arrays["notes"]).view(_NOTE).ravel()
    if "seconds" in arrays:
        seconds = float(arrays["seconds"].item())
    else:
        pauses = np.diff(arrays["ticks"])
        seconds = float(_TICK_SECONDS * (1 + pauses[pauses <= _MAX_PAUSE_TICKS].sum()))
    rows = _frame(notes[notes["ip_version"] != 0])

    def of(*kinds: int, **totals: pl.Expr | int) -> pl.DataFrame:
        chosen = rows.filter(c("kind").is_in(kinds))
        values = {name: pl.lit(0) + value for name, value in totals.items()}
        return chosen.with_columns(**values).select(*CONTACTS, c(*totals).cast(pl.Int64))

    beats = (seconds / c("period").clip(0.1)).ceil()
    polls: dict[str, pl.Expr | int] = dict.fromkeys([*SUMS, "flows", "sent", "received"], 0)
    for name in (timing.name for timing in (FLOWS, CALLS, BURSTS)):
        log_gaps = beats * c("period").clip(0.1).log() * PARTS
        polls |= {f"{name}_odds": PARTS, f"{name}_beats": beats, f"{name}_log_gaps": log_gaps}
    totals = {
        "port_scan": of(_PORTS, failed=c("failed_long")),
        "sweep": of(_SUBNET, _HOSTS, flows=c("all_long"), failed=c("all_long"), at_home=0),
        "flood": of(_REPEATS, flows=c("all_short"), lookups=0, retries=0, unanswered=0),
        "guessing": of(_REPEATS, flows=pl.min_horizontal(5 * c("all_short"), "all_long")),
        "distributed_flood": of(_RECEIVED, flows=c("failed_short"), sessions=0),
        "beacon": of(_POLL, **polls),
    }
    return Observed(
        contacts=rows.filter(c("kind") >= _USED).select(CONTACTS.names()),
        totals={BY_KIND[kind].window.name: table for kind, table in totals.items()},
        seconds=seconds,
        kinds=frozenset(_FED),
    )


def _frame(notes: Any) -> pl.DataFrame:
    def texts(field: str) -> list[str]:
        sizes = np.where(notes["ip_version"] == 4, 4, 16)
        ends = zip(notes[field], sizes, strict=True)
        return [str(ipaddress.ip_address(octets[:size].tobytes())) for octets, size in ends]

    names = "all_short", "all_long", "failed_short", "failed_long"
    rows = pl.DataFrame(
        {
            **{name: np.ascontiguousarray(notes[name]) for name in ("kind", "service", "period")},
            **{name: pl.Series(texts(name), dtype=pl.String) for name in ("address", "source")},
            **dict(zip(names, notes["peaks"].reshape(-1, 4).T.copy(), strict=True)),
        }
    )
    proto = c("service") // 65536
    port = pl.when(proto.is_in(WITH_PORTS)).then((c("service") % 65536).clip(0, DYNAMIC_PORTS))
    is_peak = c("kind") < _RECEIVED
    client = pl.when(is_peak).then("address").otherwise("source")
    # A peak does not say where its flows went, nor a shared service who used it. So the missing end
    # is taken to be at home, and once more to be outside.
    is_shared = ~is_peak & c("source").is_in(["0.0.0.0", "::"])
    elsewhere = rows.filter(is_peak | is_shared).with_columns(outside=True)
    client = pl.when(c("outside") & is_shared).then(pl.lit(_OUTSIDE)).otherwise(client)
    server = pl.when(c("outside") & is_peak).then(pl.lit(_OUTSIDE)).otherwise("address")
    return pl.concat([rows.with_columns(outside=False), elsewhere]).with_columns(
        client=client,
        src_ip=client,
        server=server,
        dest_ip=server,
        domain=pl.lit(None, pl.String),
        service=(proto * 65536 + port.fill_null(0)).cast(pl.UInt32),
        lookup=False,
        served=proto.is_in(WITH_PORTS),
        background=False,
        first_ns=pl.lit(0, pl.Int64),
        last_ns=pl.lit(0, pl.Int64),
    )
