"""Sizes, times and ends of a flow, as an analyst would say them."""

from __future__ import annotations

from oddflow.behaviour.detector import Row
from oddflow.traffic.protocols import TCP, WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

_SIZES = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes"))
_TIMES = ((86_400, "days"), (3600, "h"), (60, "min"), (1, "s"))


def size(count: float) -> str:
    unit, name = next((pair for pair in _SIZES if count >= pair[0]), _SIZES[-1])
    return f"{_figure(count / unit)} {name}"


def duration(seconds: float) -> str:
    unit, name = next((pair for pair in _TIMES if seconds >= 2 * pair[0]), _TIMES[-1])
    return f"{_figure(seconds / unit)} {name}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def span(row: Row) -> str:
    return duration(max((row["last_ns"] - row["first_ns"]) / 1e9, 1))


def protocol(row: Row) -> str:
    return str(PROTOCOL_NAMES[row["proto"]])


def port(row: Row) -> str:
    return protocol(row) + (f" port {row['dest_port']}" if row["proto"] in WITH_PORTS else "")


def service(row: Row) -> str:
    return f"{row['app_proto'].upper()} ({port(row)})" if row["app_proto"] else port(row)


def peer(row: Row) -> str:
    """The other side, by name where it has one."""
    if row["direction"] == "inbound":
        return str(row["src_ip"])
    if row["lookup"] or row["name"] in (None, row["dest_ip"]):
        return str(row["dest_ip"])
    return f"{row['name']} ({row['dest_ip']})" if row["direction"] == "internal" else row["name"]


def to_peer(row: Row) -> str:
    return f"{'from' if row['direction'] == 'inbound' else 'to'} {peer(row)}"


def flow(row: Row) -> str:
    return "connection" if row["proto"] == TCP else "flow"


def nobody(row: Row) -> str:
    return "no other host here had" if row["is_own_baseline"] else "no host here had"


def usually(row: Row, amount: str) -> str | None:
    """Nothing, where the baseline had no such activity to compare with."""
    return f"usually at most {amount}" if row["compared"] else None
