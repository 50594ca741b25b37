"""What hosts sent and received, from one record of each flow: in all, by peer and over time."""

from __future__ import annotations

import numpy as np
import polars as pl

from oddflow.addresses import ON_THE_LINK, HomeNet
from oddflow.behaviour.domains import registered_domains
from oddflow.subnets import at_home, in_networks
from oddflow.traffic.protocols import WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

COUNTS = ("flows", "bytes_sent", "bytes_received")
MAX_NAMES = 5
MAX_SERVICES = 3  # named for each peer
# Multicast, broadcast and "no address yet".
_NO_HOSTS = [network for network in ON_THE_LINK if not network.is_link_local]

c = pl.col


def host_totals(flows: pl.DataFrame, home: HomeNet) -> pl.DataFrame:
    """Each host at home, as `ip` and COUNTS. An address that never sent anything is no host."""
    ends = pl.concat([_seen_by(flows, pl.lit(is_client)) for is_client in (True, False)])
    totals = ends.group_by("ip").agg(c(COUNTS).sum(), spoke=(c("opened") | c("answered")).any())
    hosts = totals.filter("spoke", at_home(c("ip"), home), ~in_networks(c("ip"), _NO_HOSTS))
    return hosts.drop("spoke")


def server_names(flows: pl.DataFrame) -> dict[str, list[str]]:
    """The names under which clients reached each address, the most used first."""
    named = flows.filter(c("name").is_not_null(), c("app_proto").ne_missing("dns"), "answered")
    uses = named.group_by("dest_ip", "name").len().sort("len", "name", descending=[True, False])
    return dict(uses.group_by("dest_ip").agg(c("name").head(MAX_NAMES)).iter_rows())


def peers_of(ip: str, flows: pl.DataFrame) -> pl.DataFrame:
    """Whom the host talked to, the most bytes first. A server with a name counts by its domain."""
    rows = _seen_by(flows, c("src_ip") == ip).with_columns(domain=registered_domains(flows["name"]))
    protocol = pl.lit(pl.Series(PROTOCOL_NAMES.tolist())).gather("proto")
    port = pl.when(c("proto").is_in(WITH_PORTS)).then("dest_port")
    rows = rows.with_columns(
        name=pl.when("opened", c("app_proto").ne_missing("dns")).then("domain"),
        service=pl.concat_str(protocol, port, separator=" ", ignore_nulls=True),
    )
    services = c("service").value_counts(sort=True).struct.field("service")
    return (
        rows.group_by("name", "opened", ip=pl.when(c("name").is_null()).then("other_ip"))
        .agg(
            c(COUNTS).sum(),
            c("start_ns").min(),
            c("end_ns").max(),
            services=services.head(MAX_SERVICES),
            service_count=c("service").n_unique(),
        )
        .sort(c("bytes_sent") + c("bytes_received"), "ip", "name", descending=[True, False, False])
    )


def over_time(
    ip: str, flows: pl.DataFrame, since_ns: int, step_ns: int, steps: int
) -> pl.DataFrame:
    """`time_ns` and COUNTS of each step. A flow's bytes are spread evenly over its steps."""
    rows = _seen_by(flows, c("src_ip") == ip)
    first, last = ((rows[end].to_numpy() - since_ns) // step_ns for end in ("start_ns", "end_ns"))

    def spread(values: pl.Series, stop: np.ndarray) -> np.ndarray:
        each = values.to_numpy() / np.maximum(stop - first, 1)
        rises, falls = (np.bincount(at.clip(0, steps), each, steps + 1) for at in (first, stop))
        return (rises - falls).cumsum()[:steps].round().clip(0).astype(np.int64)

    counts = {name: spread(rows[name], (first if name == "flows" else last) + 1) for name in COUNTS}
    return pl.DataFrame({"time_ns": since_ns + step_ns * np.arange(steps), **counts})


def _seen_by(flows: pl.DataFrame, is_client: pl.Expr) -> pl.DataFrame:
    def by_end(of_client: str, of_server: str) -> pl.Expr:
        return pl.when(is_client).then(of_client).otherwise(of_server)

    return flows.with_columns(
        opened=is_client,
        ip=by_end("src_ip", "dest_ip"),
        other_ip=by_end("dest_ip", "src_ip"),
        flows=pl.lit(1, pl.Int64),
        bytes_sent=by_end("bytes_toserver", "bytes_toclient").fill_null(0),
        bytes_received=by_end("bytes_toclient", "bytes_toserver").fill_null(0),
    )
