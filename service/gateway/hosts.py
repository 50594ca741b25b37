"""The routes for hosts: their risk from the history, and their traffic from the flow log."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from oddflow.addresses import subnet
from oddflow.behaviour.hosts import describe, is_known
from oddflow.behaviour.tables import HOUR, SECOND
from oddflow.host_traffic import COUNTS, host_totals, over_time, peers_of, server_names
from oddflow.incidents.incident import Time
from oddflow.incidents.leads import time_of
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import problems
from oddflow.service.http import RequestError
from oddflow.service.monitor.flow_log.search import Filter, sample
from oddflow.service.monitor.flow_log.segments import Segment
from oddflow.service.monitor.loop import Monitor
from oddflow.service.monitor.schemas import IncidentReply
from oddflow.service.monitor.search import Search
from oddflow.settings import SettingsError
from oddflow.subnets import in_networks

MAX_FLOWS_READ = 500_000
MAX_PEERS, MAX_INCIDENTS, STEPS = 50, 20, 120
_FOR_TOTALS = ("src_ip", "dest_ip", "answered", "bytes_toserver", "bytes_toclient")
_FOR_NAMES = ("app_proto", "name")
_FOR_PEERS = ("start_ns", "end_ns", "proto", "src_port", "dest_port", "pkts_toserver")
_RISK = {"risk": pl.Float64(), "incidents": pl.Int64(), "alerts": pl.Int64()}

Hours = Annotated[
    int, Query(ge=1, le=24 * 366, description="How much traffic counts, up to the latest flow.")
]


class Counts(BaseModel):
    flows: int
    bytes_sent: int
    bytes_received: int


class Host(Counts):
    ip: str
    name: str | None = Field(
        description="What it calls itself in DHCP, or else what clients call it."
    )
    risk: float = Field(
        description="The highest severity score of its last week's incidents, but for those "
        "that are marked normal or suppressed."
    )
    incidents: int
    alerts: int


class Period(BaseModel):
    since: Time | None = Field(description="Where the traffic begins. Null while there is none.")
    sampled: bool = Field(description=f"Only about the latest {MAX_FLOWS_READ:,} flows count.")


class Hosts(Period):
    hosts: list[Host]
    total: int


class Profile(BaseModel):
    known: bool = Field(description="The baseline of the model in use saw this host.")
    usual: list[str]
    serves: list[str]
    similar: list[str] = Field(description="The hosts that use much the same services.")


class Peer(Counts):
    ip: str | None = Field(description="Null for a domain, which may have many.")
    name: str | None
    opened: bool = Field(description="The host opened these flows, and not the peer.")
    services: list[str] = Field(description="The most used.")
    service_count: int
    first_seen: Time
    last_seen: Time


class Step(Counts):
    time: Time


class HostReply(Period, Counts):
    ip: str
    names: list[str]
    mac: str | None
    risk: float
    profile: Profile | None = Field(description="Null until a model has been trained.")
    peers: list[Peer] = Field(description="Whom it talked to, the most bytes first.")
    peer_count: int
    new: list[Peer] = Field(description="The same, for the flows that its baseline lacks.")
    new_count: int
    traffic: list[Step]
    incidents: list[IncidentReply] = Field(description="Those that involve it, the highest first.")
    incident_count: int


def host_routes(gateway: Gateway) -> APIRouter:
    router, monitor = APIRouter(), gateway.monitor

    @router.get("/hosts", responses=problems(422, 503))
    def list_hosts(
        q: Annotated[
            str, Query(max_length=300, description="An address, a subnet or a part of a name.")
        ] = "",
        hours: Hours = 24,
        limit: Annotated[int, Query(ge=0, le=10_000)] = 100,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    ) -> Hosts:
        """The hosts at home and those of incidents, by risk and then by traffic."""
        monitor.require()
        recent = monitor.flow_log.read(partial(_recent, Filter(), hours, _FOR_TOTALS + _FOR_NAMES))
        hosts = _matching(_ranked(monitor, recent.flows), q.strip())
        page = hosts.slice(offset, limit).to_dicts()
        return Hosts.model_validate({"hosts": page, "total": len(hosts), **recent.period})

    @router.get("/hosts/{ip}", responses=problems(422, 503))
    def read_host(ip: Annotated[str, Path(max_length=100)], hours: Hours = 24) -> HostReply:
        """One address, at home or outside: its names, profile, peers, traffic and incidents."""
        monitor.require()
        try:
            address = subnet(ip)[0]
        except SettingsError:
            raise RequestError(422, f"{ip!r} is not an address") from None
        return _host(monitor, str(address), hours)

    return router


@dataclass(frozen=True)
class _Recent:
    flows: pl.DataFrame
    period: dict[str, Any]
    since_ns: int
    until_ns: int


def _recent(wanted: Filter, hours: int, columns: Sequence[str], segments: list[Segment]) -> _Recent:
    """On packet time, so that a replayed capture has hosts too."""
    until_ns = segments[0].newest_ns if segments else 0
    since_ns = max(until_ns - hours * HOUR, 0)
    flows, sampled = sample(segments, replace(wanted, since_ns=since_ns), columns, MAX_FLOWS_READ)
    since = time_of(since_ns) if segments else None
    return _Recent(flows, {"since": since, "sampled": sampled}, since_ns, until_ns)


def _ranked(monitor: Monitor, flows: pl.DataFrame) -> pl.DataFrame:
    incidents = monitor.incidents
    risks = pl.DataFrame(list(map(dict, incidents.host_risks())), {"ip": pl.String(), **_RISK})
    hosts = host_totals(flows, incidents.home_net).join(risks, on="ip", how="full", coalesce=True)
    called = {ip: names[0] for ip, names in server_names(flows).items()}
    names = pl.Series(
        [incidents.name_of(ip) or called.get(ip) for ip in hosts["ip"]], dtype=pl.String
    )
    hosts = hosts.with_columns(pl.col(*COUNTS, *_RISK).fill_null(0), name=names)
    traffic = pl.col("bytes_sent") + pl.col("bytes_received")
    return hosts.sort("risk", traffic, "ip", descending=[True, True, False])


def _matching(hosts: pl.DataFrame, text: str) -> pl.DataFrame:
    """A whole address matches only itself, so that 10.0.0.1 does not find 10.0.0.10."""
    with suppress(SettingsError):
        return hosts.filter(in_networks(pl.col("ip"), [subnet(text)]))
    has_name = pl.col("name").str.to_lowercase().str.contains(text.lower(), literal=True)
    return hosts.filter(has_name | pl.col("ip").str.starts_with(text.lower()))


def _host(monitor: Monitor, ip: str, hours: int) -> HostReply:
    columns = _FOR_TOTALS + _FOR_NAMES + _FOR_PEERS
    recent = monitor.flow_log.read(partial(_recent, Filter(ip=subnet(ip)), hours, columns))
    incidents, flows = monitor.incidents, recent.flows
    found = incidents.search(Search(ip=ip, order="severity", limit=MAX_INCIDENTS))
    profiles = incidents.knowledge.profiles
    about, has_baseline = describe(profiles, ip), len(profiles.contacts) > 0
    peers = peers_of(ip, flows)
    new = peers_of(ip, flows.filter(~is_known(profiles, flows))) if has_baseline else peers.clear()
    names = [incidents.name_of(ip), *about["names"], *server_names(flows).get(ip, [])]
    return HostReply(
        ip=ip,
        names=list(dict.fromkeys(filter(None, names))),
        mac=about["mac"],
        risk=next((host.risk for host in incidents.host_risks() if host.ip == ip), 0),
        profile=Profile(**about, similar=about["peers"]) if has_baseline else None,
        peers=_peers(peers),
        peer_count=len(peers),
        new=_peers(new),
        new_count=len(new),
        traffic=_traffic(ip, recent) if len(flows) else [],
        incidents=found.alerts,
        incident_count=found.total,
        **peers.select(COUNTS).sum().row(0, named=True),
        **recent.period,
    )


def _traffic(ip: str, recent: _Recent) -> list[Step]:
    """From the host's first flow in the period on, in steps of whole seconds."""
    since_ns = (
        max(recent.since_ns, recent.flows.select(pl.min("start_ns")).item()) // SECOND * SECOND
    )
    step_ns = (max(recent.until_ns - since_ns, 0) // (STEPS * SECOND) + 1) * SECOND
    steps = over_time(ip, recent.flows, since_ns, step_ns, STEPS).to_dicts()
    return [Step(**row, time=time_of(row["time_ns"])) for row in steps]


def _peers(peers: pl.DataFrame) -> list[Peer]:
    return [
        Peer(**row, first_seen=time_of(row["start_ns"]), last_seen=time_of(row["end_ns"]))
        for row in peers.head(MAX_PEERS).to_dicts()
    ]
