"""What Zeek's and Suricata's logs share: how a kind of line is described, and checked values."""

import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from oddflow.records import SCHEMA
from oddflow.traffic.records import PROTOCOL_NAMES

MAX_TIME_NS = 1 << 62
MAX_DURATION_NS = 10**18
MAX_NAME = 255
# fmt: off
RCODES = {
    "NOERROR": 0, "FORMERR": 1, "SERVFAIL": 2, "NXDOMAIN": 3, "NOTIMP": 4, "REFUSED": 5,
    "YXDOMAIN": 6, "YXRRSET": 7, "NXRRSET": 8, "NOTAUTH": 9, "NOTZONE": 10,
}
# fmt: on

# What another line says about a flow. `answers` are those that a DNS server gave to `client`.
_SHARED = "time_ns", "flow_id", "name", "ja4", "dns_rcode", "lease_ip", "lease_mac", "lease_name"
DETAILS = pl.Schema({name: SCHEMA[name] for name in _SHARED})
DETAILS.update(client=pl.String(), answers=pl.List(pl.String))

_PROTOCOLS = {name.lower(): number for number, name in enumerate(PROTOCOL_NAMES)}
_PROTOCOLS |= dict.fromkeys(["icmp6", "icmpv6"], _PROTOCOLS["ipv6-icmp"])
_UNIT_LIMITS, _TO_MICROS = np.array([1e11, 1e14, 1e17]), np.array([1e6, 1e3, 1, 1e-3])
_TIME_LAYOUTS = [f"%Y-%m-%d{gap}%H:%M:%S%.f{zone}" for zone in ("%#z", "") for gap in "T "]
_RFC_3339 = "%+"  # the commonest, which is parsed twice as fast
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"^(?:{_OCTET}\.){{3}}{_OCTET}$"


class Field(NamedTuple):
    """`parse` gives null for a value that is wrong, which makes its line a bad one."""

    parse: Callable[[pl.Expr], pl.Expr] | None = None
    dtype: Any = pl.String  # in JSON
    required: bool = False


class Kind(NamedTuple):
    """A kind of line, such as one of Zeek's conn log."""

    marker: str  # a pattern that tells a JSON line of this kind from those of later kinds
    fields: Mapping[str, Field]  # a dot may also lead into a nested object
    convert: Callable[[pl.DataFrame], pl.DataFrame]  # parsed fields -> records or DETAILS
    gives_flows: bool = False


def _times(texts: pl.Series) -> pl.Series:
    """From seconds, milliseconds or finer units since 1970, or ISO 8601, which may lack a zone."""
    numbers = texts.cast(pl.Float64, strict=False).to_numpy()
    to_micros = _TO_MICROS[np.searchsorted(_UNIT_LIMITS, numbers, "right")]
    with np.errstate(over="ignore"):
        micros = pl.Series(np.rint(numbers * to_micros)).cast(pl.Int64, strict=False)
    for layout in _RFC_3339, *_TIME_LAYOUTS:
        if micros.null_count() > texts.null_count():
            dated = texts.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
            micros = micros.fill_null(dated.to_physical())
    return _within(micros, MAX_TIME_NS // 1000) * 1000


def _within(numbers: pl.Series, most: int) -> pl.Series:
    sound = numbers.is_between(0, most)
    return numbers if sound.all() else numbers.set(~sound.fill_null(False), None)


def time_ns(text: pl.Expr) -> pl.Expr:
    return text.map_batches(_times, pl.Int64)


def _seconds_ns(texts: pl.Series) -> pl.Series:
    """A clock that was set back can make a duration negative."""
    micros = (texts.cast(pl.Float64, strict=False) * 1e6).round().cast(pl.Int64, strict=False)
    return _within(micros.clip(0), MAX_DURATION_NS // 1000) * 1000


def seconds_ns(text: pl.Expr) -> pl.Expr:
    return text.map_batches(_seconds_ns, pl.Int64)


def whole(most: int) -> Callable[[pl.Expr], pl.Expr]:
    def parse(texts: pl.Series) -> pl.Series:
        numbers = texts.cast(pl.Int64, strict=False)
        if texts.dtype != pl.String or numbers.null_count() > texts.null_count():
            floats = texts.cast(pl.Float64, strict=False)  # such as 443.0
            numbers = floats.cast(pl.Int64, strict=False)
            if not (exact := floats == numbers).all():
                numbers = numbers.set(~exact.fill_null(False), None)
        return _within(numbers, most)

    return lambda text: text.map_batches(parse, pl.Int64)


def _ipv6(text: str) -> str | None:
    try:
        return socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, text))
    except (OSError, ValueError):
        return None


def _addresses(texts: pl.Series) -> pl.Series:
    is_ipv4 = texts.str.contains(_IPV4)
    if is_ipv4.all():
        return texts
    others = texts.filter(texts.str.contains(":", literal=True)).unique()
    shortest = pl.Series([_ipv6(text) for text in others], dtype=pl.String)
    ipv6 = texts.replace_strict(others, shortest, default=None, return_dtype=pl.String)
    return texts.zip_with(is_ipv4.fill_null(False), ipv6)


def address(text: pl.Expr) -> pl.Expr:
    """Spelled as in a capture's records: Suricata writes IPv6 addresses in full."""
    return text.map_batches(_addresses, pl.String)


def by_value(text: pl.Expr, translate: Callable[[str], Any], dtype: Any) -> pl.Expr:
    """For a column that has few distinct values."""

    def apply(texts: pl.Series) -> pl.Series:
        values = texts.unique().drop_nulls()
        results = pl.Series([translate(value) for value in values], dtype=dtype)
        return texts.replace_strict(values, results, default=None, return_dtype=dtype)

    return text.map_batches(apply, dtype)


def protocol(text: pl.Expr) -> pl.Expr:
    """A name that we do not know gives 255, the reserved number."""

    def number(name: str) -> int | None:
        if name.isascii() and name.isdigit():
            return int(name) if len(name) <= 3 and int(name) < 256 else None
        return _PROTOCOLS.get(name.strip().lower(), 255)

    return by_value(text, number, pl.UInt8)


def domain(text: pl.Expr) -> pl.Expr:
    name = text.str.to_lowercase().str.strip_suffix(".").str.head(MAX_NAME)
    return pl.when(name != "").then(name)


def http_host(text: pl.Expr) -> pl.Expr:
    return domain(text.str.replace(r"^(?:\[(.*)\]|([^:]*))(?::[0-9]*)?$", "${1}${2}"))


def lease(ip: pl.Expr, mac: pl.Expr, name: pl.Expr) -> dict[str, pl.Expr]:
    return {"lease_ip": ip, "lease_mac": mac.str.to_lowercase(), "lease_name": domain(name)}


def first_address(*columns: str) -> pl.Expr:
    return pl.coalesce(pl.when(pl.col(name) != "0.0.0.0").then(name) for name in columns)


TEXT = Field()
TEXTS = Field(dtype=pl.List(pl.String))
TIME = Field(time_ns, required=True)
COUNT = Field(whole(1 << 53), pl.Float64)
PORT = Field(whole(0xFFFF), pl.Float64)
BYTE = Field(whole(0xFF), pl.Float64)
ADDRESS = Field(address)
ENDPOINT = Field(address, required=True)
PROTOCOL = Field(protocol, required=True)
