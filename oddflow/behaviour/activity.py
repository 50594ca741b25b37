"""Flow records -> activity: the rows that every detector reads.

Beside a record's own columns, a row has:

    client, server  the devices that opened the flow and that it went to
    domain          the registered domain of its name; `lookup` if that is a DNS question
    service         its protocol and port, as one number
    direction       internal, outbound, inbound or external
    host, peer      the device at home, and the other side: its domain, where it is outside
    target          the server, by that domain where it is outside
    network         the /24 or /112 of a peer that is outside
    owner           the only host that used this service of this server in the baseline
    multicast       it went to a group
    background      multicast, broadcast, address configuration and ICMP's own messages
    conversed       it was more than an attempt
    flows, packets, sent, received, new_bursts
                    what this record adds. The host sends and receives.
    new_client, new_contact, new_name, new_domain
                    the client was not seen in the last hour, or not with this address and port,
                    question or domain
    stray           a first failed try of a port at home, or of a dynamic one: a scan's to count
    gap, last_gap   seconds since the pair's previous flow began, and the gap before that
    call_gap, last_call_gap
                    the same between calls: flows that come after a pause, and are no retry
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour.devices import Devices
from oddflow.behaviour.domains import registered_domains
from oddflow.behaviour.tables import DAY, HOUR, SECOND, Previous, hashed, in_row_order
from oddflow.subnets import at_home
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP

if TYPE_CHECKING:
    from oddflow.behaviour.profiles import Profiles

PAIR = ("host", "peer", "direction", "service")
DIRECTIONS = pl.Enum(["external", "inbound", "outbound", "internal"])
DYNAMIC_PORTS = 49152  # from here up, programs pick ports by chance, so they are one service
CALL_PAUSE_SECONDS = 2.5
# So many packets are a conversation even with no answer: a stream, or a tap that hears one side.
ONE_WAY_PACKETS = 8

_ICMP_REQUESTS = {ICMP: (8, 13, 15, 17), ICMPV6: (128,)}
_DIGITS = "0123456789abcdef"
_DHCP_PORTS = (67, 68, 546, 547)
_COUNTS = ("pkts_toserver", "bytes_toserver", "bytes_toclient", "bursts")

c = pl.col
INTERNAL, INBOUND = c("direction") == "internal", c("direction") == "inbound"
OUTBOUND = ~INTERNAL & ~INBOUND  # with no end at home, the client stands for the host


def locate(rows: pl.DataFrame, home: HomeNet) -> pl.DataFrame:
    """Adds the columns that depend on the home network."""
    ends = 2 * at_home(c("src_ip"), home).cast(pl.UInt8) + at_home(c("dest_ip"), home)
    rows = rows.with_columns(direction=pl.lit(DIRECTIONS.categories).gather(ends).cast(DIRECTIONS))
    return rows.with_columns(
        host=pl.when(INBOUND).then("server").otherwise("client"),
        peer=pl.when(INBOUND)
        .then("client")
        .when(INTERNAL | c("lookup"))
        .then("server")
        .otherwise(pl.coalesce("domain", "server")),
    ).with_columns(
        target=pl.when(INBOUND).then("server").otherwise("peer"),
        network=pl.when(INTERNAL)
        .then("server")
        .otherwise(
            pl.when(INBOUND).then("src_ip").otherwise("dest_ip").str.strip_chars_end(_DIGITS)
        ),
    )


class Activity:
    def __init__(self, profiles: Profiles) -> None:
        self.profiles, self.devices = profiles, Devices(profiles.leases)
        self.records = self.external_records = 0
        self._counts = Previous(["flow_id"], _COUNTS, DAY)
        self._clients = Previous(["client"], ["time_ns", "end_ns"], HOUR)
        self._contacts = Previous(["client", "dest_ip", "proto", "dest_port"], ["time_ns"], HOUR)
        self._names = Previous(["client", "name"], ["time_ns"], HOUR)
        self._domains = Previous(["client", "domain"], ["time_ns"], HOUR)
        self._topics = Previous(["client", "topic"], ["time_ns"], HOUR)
        self._traits = Previous(["client", "app_proto", "trait"], ["known"], DAY, depth=4)
        self._flows = Previous(PAIR, ["start_ns", "src_port"], DAY, depth=2)
        self._calls = Previous(PAIR, ["start_ns"], DAY, depth=2)

    def use(self, profiles: Profiles) -> None:
        """Leases that were seen since the baseline are newer than its own."""
        leases = pl.concat([profiles.leases, self.devices.to_frame()])
        named_before = c("device", "name").first(ignore_nulls=True).over("mac")
        self.profiles, self.devices = profiles, Devices(leases.with_columns(named_before))

    def of_scores(self, heads: pl.DataFrame) -> pl.DataFrame:
        """A head's `topic` is its peer, or the domain that it asks about. It is `new_topic` if the
        client had none like it in the last hour, and `known` if it had one in the baseline.

        `usual_trait` says that the client's flows to known peers are lately odd in the same way.
        """
        knows = self.profiles.knows
        rows = self.identify(heads).with_columns(
            flows=(c("window") == 0).cast(pl.Int64),
            sent=0,
            received=0,
            topic=pl.coalesce(pl.when("lookup").then("domain"), "peer"),
            known=pl.when("lookup")
            .then(knows("client", "domain"))
            .otherwise(knows("host", "peer", "service")),
        )
        earlier = self._traits(rows, c("trait").is_not_null())
        return rows.with_columns(
            new_topic=_is_new(self._topics, rows, pl.lit(True)),
            usual_trait=earlier.select(pl.any_horizontal(pl.all())).to_series().fill_null(False),
        )

    def of_records(self, records: pl.DataFrame) -> pl.DataFrame:
        records = records.with_columns(c("pkts_toserver").fill_null(1 + 2 * c("answered")))
        rows = self._with_increments(self.identify(records))
        self.records += len(rows)
        self.external_records += int((rows["direction"] == "external").sum())
        first = c("flows") == 1
        asks = c("lookup") & c("domain").is_not_null()
        rows = self._with_owners(rows).with_columns(
            new_client=_is_new(self._clients, rows, pl.lit(True)),
            new_contact=_is_new(self._contacts, rows, first),
            new_name=_is_new(self._names, rows, asks),
            new_domain=_is_new(self._domains, rows, asks),
        )
        may_be_scanned = INTERNAL | (c("dest_port") >= DYNAMIC_PORTS)
        rows = rows.with_columns(stray=c("new_contact") & may_be_scanned & ~c("conversed"))
        earlier = self._flows(rows, first)
        rows = _with_gaps(rows, earlier, "gap")
        # A SYN that is sent again after some seconds is recorded as another flow.
        is_retry = (c("proto") == TCP) & c("src_port").eq_missing(earlier["src_port_1"])
        is_call = first & (c("gap") > CALL_PAUSE_SECONDS).fill_null(True) & ~is_retry
        return _with_gaps(rows, self._calls(rows, is_call), "call_gap")

    def identify(self, flows: pl.DataFrame) -> pl.DataFrame:
        """The columns that a flow has on its own."""
        proto, port, dest_ip = c("proto"), c("dest_port"), c("dest_ip")
        has_no_ports = proto.is_in(list(_ICMP_REQUESTS))
        is_request = pl.any_horizontal(
            (proto == number) & c("src_port").is_in(kinds)
            for number, kinds in _ICMP_REQUESTS.items()
        )
        to_all = dest_ip.str.contains(r"^(22[4-9]\.|23\d\.|ff..:)")
        rows = self.devices.identify(flows).with_columns(
            domain=registered_domains(flows["name"]),
            lookup=c("app_proto").eq_missing("dns"),
            service=proto.cast(pl.UInt32) * 65536
            + pl.when(has_no_ports).then(0).otherwise(port.clip(0, DYNAMIC_PORTS)),
            conversed=(c("pkts_toserver") >= ONE_WAY_PACKETS)
            | c("answered") & (c("pkts_toserver") >= pl.when(proto == TCP).then(3).otherwise(1)),
        )
        rows = rows.with_columns(domain=self.profiles.known_domain())
        return locate(rows, self.profiles.home).with_columns(
            c("conversed").fill_null(c("answered")),  # a head has no counts
            multicast=to_all,
            background=to_all
            | (has_no_ports & ~is_request)
            | ((proto == UDP) & port.is_in(_DHCP_PORTS))
            | ((proto == UDP) & INTERNAL & dest_ip.str.ends_with(".255") & ~c("answered")),
        )

    def _with_owners(self, rows: pl.DataFrame) -> pl.DataFrame:
        """For a client that the baseline does not know, when the service's one user last spoke."""
        rows = rows.with_columns(owner=self.profiles.owner()).with_row_index("row")
        strangers = rows.filter(c("owner").is_not_null(), self.profiles.is_stranger())
        if strangers.is_empty():
            return rows.drop("row").with_columns(owner_heard_ns=pl.lit(None, pl.Int64))
        spoke = rows.select("row", "end_ns", key=hashed(["client"]))
        spoke = pl.concat([self._clients.table.rows, spoke], how="diagonal").fill_null(0)
        heard = strangers.select("row", key=hashed(["owner"])).join_asof(
            spoke, on="row", by="key", check_sortedness=False
        )
        heard = heard.select("row", owner_heard_ns=c("end_ns").fill_null(0))
        return rows.drop("row").with_columns(in_row_order(heard, len(rows)))

    def _with_increments(self, rows: pl.DataFrame) -> pl.DataFrame:
        before = self._counts(rows, (c("part") > 0) | (c("state") == "open"))
        is_first = c("part") == 0

        def added(name: str) -> pl.Expr:
            """Nothing, if the flow's earlier records came before this process or were lost."""
            earlier = pl.lit(before[f"{name}_1"]).fill_null(pl.when(is_first).then(0))
            return (c(name).cast(pl.Int64) - earlier).fill_null(0).clip(0)

        up, down = added("bytes_toserver"), added("bytes_toclient")
        return rows.with_columns(
            flows=is_first.cast(pl.Int64),
            packets=added("pkts_toserver"),
            sent=pl.when(INBOUND).then(down).otherwise(up),
            received=pl.when(INBOUND).then(up).otherwise(down),
            new_bursts=added("bursts"),
        )


def _is_new(previous: Previous, rows: pl.DataFrame, where: pl.Expr) -> pl.Expr:
    return where & previous(rows, where)["time_ns_1"].is_null()


def _with_gaps(rows: pl.DataFrame, earlier: pl.DataFrame, name: str) -> pl.DataFrame:
    last, before_last = earlier["start_ns_1"], earlier["start_ns_2"]
    return rows.with_columns(
        ((rows["start_ns"] - last).abs() / SECOND).alias(name),
        ((last - before_last).abs() / SECOND).alias(f"last_{name}"),
    )
