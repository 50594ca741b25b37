"""What roles announce of themselves: workers and taps their status, and every role the connections
that are oddflow's own, which taps leave out.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from typing import Annotated
from uuid import uuid4

import orjson
from pydantic import BaseModel, Field, IPvAnyAddress, TypeAdapter, ValidationError

from oddflow.models.card import ModelCard
from oddflow.service.bus import Bus, Connection, Group, UnavailableError
from oddflow.service.bus.control import ControlReader, GivenModel, Quota, Rate
from oddflow.service.runtime import repeating

RESOLVE_SECONDS = 60.0
# A connection outlives the address's place in the DNS, and a role's place on the bus.
REMEMBERED_SECONDS = 900.0

Endpoints = Callable[[], Iterable[tuple[str, int]]]  # hosts and ports


class LoaderStatus(BaseModel):
    given: GivenModel | None = None
    refused: list[str] = []  # why models were refused, since the last good one
    unfit: str | None = None  # the ID of a whole model that does not run on this worker


class WorkerStatus(BaseModel):
    """The heartbeat of a ready worker."""

    name: str
    started_at: float  # Unix time
    device: str
    card: ModelCard
    false_alarm_rate: Rate  # from its settings
    flows_per_second: float
    loader: LoaderStatus = LoaderStatus()

    @property
    def model(self) -> str:
        return self.card.id


def ready_workers(bus: Bus) -> list[WorkerStatus]:
    """Oldest first. One whose status cannot be read, as from another version, is left out."""
    workers = []
    for status in bus.members():
        with suppress(ValidationError):
            workers.append(WorkerStatus.model_validate_json(status))
    return sorted(workers, key=lambda worker: worker.started_at)


def backlog_quota(bus: Bus) -> Quota | None:
    """How much a followed folder may send now. None, for no limit, once its flows are judged."""
    workers = ready_workers(bus)
    if workers and all(worker.card.calibrated for worker in workers):
        return None
    return ControlReader(bus).read().quota


@dataclass(frozen=True)
class Workers:
    all: list[WorkerStatus]  # never empty

    @staticmethod
    def on(bus: Bus) -> Workers:
        """Raises UnavailableError when no worker is ready."""
        if workers := ready_workers(bus):
            return Workers(workers)
        why = ": one runs another version of oddflow" if bus.members() else ""
        raise UnavailableError(f"no scoring worker is ready{why}")

    @property
    def newest(self) -> WorkerStatus:
        """While workers are being replaced, this one has the settings that will stay."""
        return self.all[-1]


class TapStatus(BaseModel):
    name: str = Field(description="The interface, pipe or folder.")
    host: str
    sensor: str = Field(description="Its --sensor-name.")
    up: bool
    packets: int = Field(description="Read since the tap started.")
    last_packet_at: float | None = Field(description="When it last read a packet, in Unix time.")
    idle_seconds: float = Field(description="Since it last read a packet, or since it started.")
    packets_dropped: dict[str, int] = Field(description="Lost before they were read, by reason.")
    flows_shed: int
    warnings: dict[str, str] = Field(description="What is wrong now, by kind.")


def taps_on(bus: Bus) -> list[TapStatus]:
    taps = []
    for status in bus.members(Group.TAPS):
        with suppress(ValidationError):  # from another version
            taps.append(TapStatus.model_validate_json(status))
    return sorted(taps, key=lambda tap: (tap.host, tap.name))


_Port = Annotated[int, Field(gt=0, lt=1 << 16)]
_ANNOUNCED = TypeAdapter(list[tuple[IPvAnyAddress, IPvAnyAddress, _Port]])


class _RecentConnections:
    """A set that forgets. One thread adds, and any may read `items`."""

    def __init__(self) -> None:
        self.items: dict[Connection, float] = {}

    def add(self, connections: Iterable[Connection]) -> None:
        now = time.monotonic()
        kept = {item: at for item, at in self.items.items() if now - at < REMEMBERED_SECONDS}
        self.items = kept | dict.fromkeys(connections, now)


class OwnConnections:
    def __init__(self, bus: Bus, endpoints: Endpoints) -> None:
        self._bus = bus
        self._endpoints = endpoints
        self._name = uuid4().hex
        self._ours, self._announced = _RecentConnections(), _RecentConnections()
        self._resolved: set[tuple[str, int]] = set()
        self._resolve_due = 0.0

    @contextmanager
    def announcing(self) -> Iterator[None]:
        """In two threads, so that a slow name server does not let the announcement lapse."""
        self._resolve()
        pause = self._bus.lease / 6
        with (
            repeating("resolving oddflow's own peers", self._resolve, pause),
            repeating("announcing oddflow's own connections", self._announce, pause),
        ):
            yield

    def known(self) -> set[Connection]:
        """Those of every role. It asks the bus nothing, so a tap may call it for each block."""
        return {*self._ours.items, *self._bus.connections, *self._announced.items}

    def read_announced(self) -> None:
        with suppress(UnavailableError):
            for status in self._bus.members(Group.CONNECTIONS):
                with suppress(ValidationError):
                    rows = _ANNOUNCED.validate_json(status)
                    self._announced.add(Connection(str(a), str(b), port) for a, b, port in rows)

    def _resolve(self) -> None:
        endpoints = {*self._bus.addresses(), *self._endpoints()}
        if endpoints != self._resolved or time.monotonic() > self._resolve_due:
            self._ours.add([found for host, port in endpoints for found in _routes(host, port)])
            self._resolved, self._resolve_due = endpoints, time.monotonic() + RESOLVE_SECONDS

    def _announce(self) -> None:
        if ours := {*self._ours.items, *self._bus.connections}:
            with suppress(UnavailableError):  # the role's own work reports that
                status = orjson.dumps([list(connection) for connection in ours])
                self._bus.announce(self._name, status, Group.CONNECTIONS)


def _routes(host: str, port: int) -> Iterator[Connection]:
    """Connecting a UDP socket sends nothing, and shows which of our addresses would be used."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):  # whatever connects there reports it
        return
    for family, kind, _, _, address in found:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            ends = probe.getsockname()[0], probe.getpeername()[0]
            yield Connection(plain_address(ends[0]), plain_address(ends[1]), port)


def plain_address(text: str) -> str:
    """As on the wire: with no zone, and IPv4 as itself."""
    address = ip_address(text.partition("%")[0])
    return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
