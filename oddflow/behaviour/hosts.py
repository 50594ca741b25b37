"""One host's profile, for people."""

from __future__ import annotations

from typing import Any

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import DYNAMIC_PORTS, INBOUND, INTERNAL, OUTBOUND, Activity, locate
from oddflow.behaviour.devices import Devices
from oddflow.behaviour.pairs import PAIRS
from oddflow.behaviour.profiles import Profiles
from oddflow.records import complete

MAX_LISTED = 8
c = pl.col


def describe(profiles: Profiles, ip: str) -> dict[str, Any]:
    """`usual` and `serves` are sentences. `peers` are the hosts that use the same services."""
    device = Devices(profiles.leases).at(ip)
    leases = profiles.leases.filter(c("device") == device)
    contacts = profiles.contacts.filter(~c("background"))
    own = contacts.filter(c("client") == device)
    served = contacts.filter(c("server") == device, "served", INTERNAL | INBOUND)
    by_service = served.group_by("service").agg(c("client").n_unique())
    return {
        "known": len(own) + len(served) > 0,
        "names": leases["name"].drop_nulls().to_list(),
        "mac": leases["mac"].first(),
        "usual": [*_services(own), *_peaks(profiles, device)],
        "serves": [
            f"{_port(service)}, to {wording.counted(clients, 'host')}"
            for service, clients in by_service.sort("client", descending=True)
            .head(MAX_LISTED)
            .rows()
        ],
        "peers": _most_alike(contacts.filter(~INBOUND), device),
    }


def is_known(profiles: Profiles, flows: pl.DataFrame) -> pl.Series:
    """For each flow, whether its host had that peer and service in the baseline."""
    rows = Activity(profiles).identify(complete(flows))
    return rows.select(profiles.knows("host", "peer", "service")).to_series()


def _port(service: int) -> str:
    proto, port = divmod(service, 65536)
    text = wording.port({"proto": proto, "dest_port": port})
    return f"{text} and up" if port == DYNAMIC_PORTS else text


def _services(contacts: pl.DataFrame) -> list[str]:
    peers = c("peer").value_counts(sort=True).struct.field("peer")
    used = contacts.group_by("service").agg(peers=peers.head(3), count=c("peer").n_unique())
    used = used.sort("count", "service", descending=[True, False]).head(MAX_LISTED)
    return [
        f"Uses {_port(service)} of {', '.join(peers)}"
        + (f" and {count - len(peers):,} more" if count > len(peers) else "")
        for service, peers, count in used.rows()
    ]


def _peaks(profiles: Profiles, device: str) -> list[str]:
    pairs = profiles.observed.totals.get(PAIRS.name)
    if pairs is None or "upload" not in profiles.observed.kinds:
        return []
    own = locate(pairs.filter(c("client") == device), profiles.home).filter(OUTBOUND)
    if own.is_empty():
        return []
    sent, longest = own.select(c("sent", "longest").max()).row(0)
    return [
        f"Sends at most {wording.size(sent)} a day to one outside peer",
        f"Keeps a connection to the outside open for at most {wording.duration(max(longest, 1))}",
    ]


def _most_alike(contacts: pl.DataFrame, device: str) -> list[str]:
    """By the share of their peers and services that they have in common."""
    uses = contacts.unique(["client", "peer", "service"]).with_columns(size=pl.len().over("client"))
    own = uses.filter(c("client") == device)
    common = uses.filter(c("client") != device).join(own, on=["peer", "service"], how="semi")
    share = pl.len() / (c("size").first() + len(own) - pl.len())
    alike = common.group_by("client").agg(c("src_ip").last(), share=share)
    return alike.sort("share", "src_ip", descending=[True, False])["src_ip"].head(5).to_list()
