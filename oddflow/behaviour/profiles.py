"""What is usual for each host, for its peers and for the network, drawn from a baseline.

Detectors ask through expressions, which look a row of activity or of totals up in the baseline.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour import devices
from oddflow.behaviour.activity import INBOUND, INTERNAL, locate
from oddflow.behaviour.detector import Detector, Measure
from oddflow.behaviour.periodicity import BURSTS, CALLS, FLOWS
from oddflow.behaviour.tables import SECOND, Key, hashed

c = pl.col
# A contact is a client, an address, a domain and a service. Nothing here depends on --home-net.
CONTACTS = pl.Schema(
    {
        **dict.fromkeys(("client", "server", "src_ip", "dest_ip", "domain"), pl.String()),
        "service": pl.UInt32(),
        "lookup": pl.Boolean(),
        "served": pl.Boolean(),  # a conversation took place, and it was no ping
        "background": pl.Boolean(),
        "first_ns": pl.Int64(),
        "last_ns": pl.Int64(),
    }
)
CONTACT_KEY = "client", "dest_ip", "domain", "service"
PEER_SHARE = 0.1  # of the hosts, and two at least, must reach a peak for it to be usual for all
MANY_PEERS = 32  # a host that does the same with so many is a poller or a server, if the only one
MAX_HASHED_ROWS = 10_000  # Polars hashes a table anew for each batch, so a larger one is bisected
_IDENTITIES = {"host", "client", "server", "peer", "network", "domain"}


@dataclass(frozen=True)
class Observed:
    """What a baseline saw. A model folder stores this, and the rest is drawn from it."""

    contacts: pl.DataFrame = field(default_factory=CONTACTS.to_frame)
    totals: Mapping[str, pl.DataFrame] = field(default_factory=dict)  # by the window's name
    leases: pl.DataFrame = field(default_factory=devices.SCHEMA.to_frame)
    seconds: float = 0.0
    kinds: frozenset[str] = frozenset()  # the detectors that it has fed
    home_net: Sequence[str] = ()

    def describe(self) -> dict[str, int]:
        """What a model's card says of it. Times are Unix seconds."""
        first, last = self.contacts.select(c("first_ns").min(), c("last_ns").max()).row(0)
        return {"flows": 0, "from": first // SECOND, "to": last // SECOND}

    def where(self, chosen: pl.Expr) -> Observed:
        totals = {name: rows.filter(chosen) for name, rows in self.totals.items()}
        return replace(self, contacts=self.contacts.filter(chosen), totals=totals)


class Profiles:
    def __init__(self, observed: Observed, home: HomeNet, shared_only: bool = False) -> None:
        """With `shared_only`, one host alone makes nothing usual, so that traffic can be judged
        against itself.
        """
        self.observed, self.home, self.shared_only = observed, home, shared_only
        self.seconds, self.leases = observed.seconds, observed.leases
        contacts = locate(observed.contacts, home).with_columns(
            internal=INTERNAL, plain=~c("lookup")
        )
        self._with_probes = contacts
        self.contacts = self._usual = contacts.filter(c("served") | ~INBOUND)
        if shared_only:
            is_shared = c("host").n_unique().over("peer", "service") > 1
            lasts = c("last_ns") - c("first_ns") > self.seconds * SECOND / 2
            is_shared |= INTERNAL & lasts & (lasts.sum().over("host", "service") >= MANY_PEERS)
            self._usual = self.contacts.filter(is_shared)
        self._lookups: dict[Any, pl.Expr] = {}
        peers = self.contacts.group_by("host").agg(c("peer").filter(~INTERNAL).n_unique())
        servers = c("server").filter(INTERNAL, "served")
        self.hosts = (
            self.contacts.filter(~c("background")).select(c("host").append(servers)).n_unique()
        )
        self.services = self.contacts.filter("served")["service"].n_unique()
        self.usual_peers = peers["peer"].median() or 0

    def has_fed(self, detector: Detector) -> bool:
        return detector.kind in self.observed.kinds

    def knows(self, *same: str, where: str | None = None, **other: str) -> pl.Expr:
        """Whether a contact had this row's values in these columns, and was `where`.

        `client="server"` asks for a contact whose client is this row's server.
        """
        theirs, ours = (*same, *other), (*same, *other.values())
        # That a host exists, or serves, needs no second witness.
        about_one_host = theirs in (("client",), ("host",), ("server",))
        contacts = self.contacts if about_one_host else self._usual
        if self.shared_only and theirs == ("direction", "service"):
            hosts, peers = (c(end).n_unique().over(theirs) for end in ("host", "peer"))
            contacts = self.contacts.filter((hosts > 1) | (peers >= MANY_PEERS))

        def make() -> pl.Expr:
            keys = contacts.filter(where or True).select(key=hashed(theirs).unique())
            return _replaced(hashed(ours), keys.with_columns(known=True)).is_not_null()

        return self._cached((theirs, ours, where), make)

    def is_stranger(self) -> pl.Expr:
        """The baseline saw this row's client neither call nor serve."""
        return ~self.knows("client") & ~self.knows(server="client", where="served")

    def is_usual_contact(self) -> pl.Expr:
        """The client used this service of this server. For one with a new address, anyone did."""
        return self.knows("client", "server", "service", where="served") | (
            self.is_stranger() & self.knows("server", "service", where="internal")
        )

    def count(self, column: str, by: Sequence[str], where: str | None = None) -> pl.Expr:
        """How many values the column had, in contacts with this row's values in `by`."""
        contacts = self.contacts if by == ("direction",) else self._usual
        return self._cached(
            ("count", column, by, where),
            lambda: _lookup(contacts.filter(where or True), by, c(column).n_unique()).fill_null(0),
        )

    def peers_of_server(self) -> pl.Expr:
        """How many peers this row's server called, as a client."""

        def make() -> pl.Expr:
            calls = self.contacts.with_columns(server="client")
            return _lookup(calls, ["server"], c("peer").n_unique()).fill_null(0)

        return self._cached("peers_of_server", make)

    def peers_of_host(self) -> pl.Expr:
        """How many peers this row's host had in its direction, with those that only probed it."""
        by, peers = ("host", "direction"), c("peer").n_unique()
        return self._cached(
            "peers_of_host", lambda: _lookup(self._with_probes, by, peers).fill_null(0)
        )

    def owner(self) -> pl.Expr:
        def make() -> pl.Expr:
            only = pl.when(c("client").n_unique() == 1).then(c("client").first())
            return _lookup(self._usual.filter(INTERNAL), ["server", "service"], only)

        return self._cached("owner", make)

    def is_polled(self) -> pl.Expr:
        """A client called this service of this server by a timer, so silence means something."""

        def make() -> pl.Expr:
            pairs = self.observed.totals.get("pairs")
            if pairs is None:
                return pl.lit(False)
            by_timer = (FLOWS.beats > 0) | (CALLS.beats > 0) | (BURSTS.beats > 0)
            return _lookup(pairs, ["server", "service"], by_timer.any()).fill_null(False)

        return self._cached("polled", make)

    def name_of(self, column: str) -> pl.Expr:
        return _replaced(c(column), self.leases.unique("device").select("device", "name"))

    def is_outage(self) -> pl.Expr:
        """A service that the baseline knows does not answer."""
        is_known = self.knows("target", "service", where="served")
        return ~c("answered") & ~c("conversed") & ~INBOUND & is_known

    def known_domain(self) -> pl.Expr:
        """A flow's domain as the baseline knew its address, where one of the two has no name."""

        def make() -> pl.Expr:
            theirs = _lookup(
                self.contacts.filter("plain"),
                ["dest_ip", "service"],
                c("domain").max().fill_null(""),
            )
            had_no_name = theirs.eq_missing("") & ~self.knows("domain", where="plain")
            domain = pl.coalesce("domain", pl.when(theirs != "").then(theirs))
            return pl.when("lookup").then("domain").when(~had_no_name).then(domain)

        return self._cached("domain", make)

    def usual(self, detector: Detector) -> pl.Expr:
        """For a row of totals, the value of the detector's measure that is no news."""
        measure, rows = detector.measure, self.observed.totals.get(detector.window.name)
        if measure is None or rows is None or rows.is_empty():
            return pl.lit(measure.floor if measure else None, pl.Float64)
        return self._cached(detector, lambda: self._peaks(measure, locate(rows, self.home)))

    def _peaks(self, measure: Measure, rows: pl.DataFrame) -> pl.Expr:
        rows = rows.with_columns(peak=measure.value.cast(pl.Float64)).filter(c("peak") > 0)

        def peak_in(scope: Key) -> pl.Expr:
            rank = 2 if self.shared_only else 1
            if not _IDENTITIES.intersection(part for part in scope if isinstance(part, str)):
                rank = max(2, math.ceil(PEER_SHARE * self.hosts))
            by_client = rows.group_by("client", scope=hashed(scope)).agg(c("peak").max())
            nth = pl.when(pl.len() >= rank).then(c("peak").top_k(rank).min())
            table = by_client.group_by("scope").agg(nth)
            if self.shared_only:
                by_peer = rows.group_by("peer", scope=hashed(scope)).agg(c("peak").max())
                of_many = pl.when(pl.len() >= MANY_PEERS).then(c("peak").top_k(MANY_PEERS).min())
                both = pl.concat([table, by_peer.group_by("scope").agg(of_many)])
                table = both.group_by("scope").max()
            return _replaced(hashed(scope), table.drop_nulls())

        peak = pl.max_horizontal(map(peak_in, measure.scopes))
        peak = pl.coalesce(peak, *map(peak_in, measure.fallbacks))
        growth = (c("last_ns") - c("first_ns")) / SECOND / max(self.seconds, 1)
        peak *= growth.clip(1) if measure.grows else 1
        return pl.max_horizontal(peak, pl.lit(float(measure.floor)))

    def _cached(self, key: object, make: Callable[[], pl.Expr]) -> pl.Expr:
        if key not in self._lookups:
            self._lookups[key] = make()
        return self._lookups[key]


def _lookup(rows: pl.DataFrame, by: Key, value: pl.Expr) -> pl.Expr:
    return _replaced(hashed(by), rows.group_by(hashed(by).alias("key")).agg(value.alias("value")))


def _replaced(key: pl.Expr, table: pl.DataFrame) -> pl.Expr:
    if len(table) <= MAX_HASHED_ROWS:
        keys, values = table.get_columns()
        return key.replace_strict(keys, values, default=None, return_dtype=values.dtype)
    keys, values = table.sort(table.columns[0]).get_columns()

    def search(wanted: pl.Series) -> pl.Series:
        places = keys.search_sorted(wanted).clip(0, len(keys) - 1)
        return pl.select(pl.when(keys[places] == wanted).then(values[places])).to_series()

    return key.map_batches(search, values.dtype, is_elementwise=True)
