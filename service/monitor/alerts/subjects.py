"""What the flows of an incident share, and the shapes that scans and floods have."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oddflow.addresses import address_key
from oddflow.output import Record
from oddflow.traffic.protocols import WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

NO_PORT = -1  # of a protocol that has none
PROTOCOL_NUMBERS: dict[str, int] = {name: number for number, name in enumerate(PROTOCOL_NAMES)}
_HAS_PORTS = np.isin(np.arange(256), WITH_PORTS)

# Kinds of flows. A wide incident takes one kind, so a scan cannot swallow the session after it.
PROBE = "probe"  # nothing was exchanged
TALK = "talk"  # anything else
ALIKE = "talk, odd in "  # talk whose first reason is about one field, whose name follows
OVERFLOW = "overflow"  # what was left when too many incidents began at once

# A scan tries a port a few times. This many flows to one service are an event of their own.
DENSE_FLOWS = 16
BURST_NS = 10 * 10**9


class Subject(NamedTuple):
    """None where the flows differ. One with no None is narrow, and any other is wide."""

    src_ip: str | None
    dest_ip: str | None
    proto: int | None
    dest_port: int | None

    @staticmethod
    def of(record: Record) -> Subject:
        proto, port = PROTOCOL_NUMBERS[record["proto"]], record.get("dest_port", NO_PORT)
        return Subject(record["src_ip"], record["dest_ip"], proto, port)

    @property
    def wide(self) -> bool:
        return None in self

    def covers(self, other: Subject) -> bool:
        return all(own is None or own == its for own, its in zip(self, other, strict=True))

    def mask(self, columns: Columns) -> NDArray[np.bool_]:
        matches = np.ones(len(columns.proto), bool)
        for column, value in zip(columns, self, strict=True):
            if value is not None:
                matches &= column == (address_key(value) if isinstance(value, str) else value)
        return matches


class Columns(NamedTuple):
    """The subjects of many flows. Addresses are as `address_key` makes them."""

    src_ip: NDArray[np.bytes_]
    dest_ip: NDArray[np.bytes_]
    proto: NDArray[np.uint8]
    dest_port: NDArray[np.int32]

    @staticmethod
    def of(flows: NDArray[Any]) -> Columns:
        src_ip, dest_ip = (
            np.hstack([flows["ip_version"][:, None], flows[end]]).view("S17")[:, 0]
            for end in ("src_ip", "dest_ip")
        )
        return Columns(src_ip, dest_ip, flows["proto"], service_ports(flows))


def service_ports(flows: NDArray[Any]) -> NDArray[np.int32]:
    return np.where(_HAS_PORTS[flows["proto"]], flows["dest_port"].astype(np.int32), NO_PORT)


@dataclass(frozen=True)
class Shape:
    """A way in which narrower incidents are really one."""

    shared: frozenset[str]  # the fields of Subject that its flows share
    kind: str
    members: int  # this many narrower incidents become one of this shape
    heavy_members: int | None  # or this many wide or dense ones; None leaves those alone
    # Many hosts use one server, so their false alarms must not add up to a flood over an hour.
    burst: bool = False

    def key(self, subject: Subject, kind: str) -> tuple[Subject, str] | None:
        """The subject and kind of the incident of this shape that such flows would be in."""
        if self.kind == ALIKE:
            if not kind.startswith(ALIKE):
                return None
        elif (self.kind == PROBE) == (kind == PROBE):
            kind = self.kind
        else:
            return None
        wider = self.widen(subject)
        return (wider, kind) if wider.count(None) + len(self.shared) == len(wider) else None

    def widen(self, subject: Subject) -> Subject:
        pairs = zip(Subject._fields, subject, strict=True)
        return Subject._make([value if name in self.shared else None for name, value in pairs])

    def takes(self, wide: bool, flows: int) -> bool:
        """Whether an incident of this shape takes in such a group of flows that it covers."""
        if not wide and flows < DENSE_FLOWS:
            return True
        return self.heavy_members is not None and (wide or "dest_port" in self.shared)


def _shape(shared: str, kind: str, members: int, heavy: int | None, burst: bool = False) -> Shape:
    return Shape(frozenset(shared.split()), kind, members, heavy, burst)


# The narrower come first.
SHAPES = (
    _shape("src_ip dest_ip proto", PROBE, 3, 3),  # a port scan
    _shape("src_ip proto dest_port", PROBE, 3, 3),  # a sweep
    _shape("dest_ip proto dest_port", PROBE, 30, 5, burst=True),  # a flood from many sources
    _shape("src_ip dest_ip", PROBE, 8, None),  # a scan of IP protocols
    _shape("src_ip proto", PROBE, 12, 3),  # a scan of many ports on many hosts
    _shape("dest_ip proto", PROBE, 30, 5, burst=True),  # a flood at random ports
    _shape("proto dest_port", PROBE, 200, None, burst=True),  # a flood at a whole subnet
    _shape("proto", PROBE, 200, None, burst=True),
    _shape("src_ip dest_ip proto", ALIKE, 4, 4),  # a version scan
    _shape("src_ip proto dest_port", ALIKE, 4, 4),  # one odd client and its many servers
    _shape("src_ip dest_ip proto", TALK, 30, 3, burst=True),
    _shape("src_ip proto dest_port", TALK, 30, 3, burst=True),
    _shape("dest_ip proto dest_port", TALK, 30, 5, burst=True),  # a flood of requests
    _shape("src_ip proto", ALIKE, 20, None),  # peer to peer
    _shape("dest_ip proto", TALK, 30, 5, burst=True),
)


@lru_cache(maxsize=64)  # an incident asks several times in a row
def wider_keys(subject: Subject, kind: str) -> list[tuple[Shape, tuple[Subject, str]]]:
    """Of every incident that could hold these flows, other than their own."""
    keys = ((shape, shape.key(subject, kind)) for shape in SHAPES)
    return [(shape, key) for shape, key in keys if key and key != (subject, kind)]
