"""Floods: far more connections or unanswered packets than usual, from one source or from many."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import PAIR
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.profiles import Profiles
from oddflow.behaviour.tables import MINUTE
from oddflow.behaviour.windows import Columns, Window

c = pl.col
LENGTH_NS = 2 * MINUTE
PACKETS_LIKE_A_FLOW = 100  # so that a one-way voice stream stays under the floor
LOOKUPS_LIKE_A_FLOW = 5  # a page load makes dozens
_DENIAL = "T1498", "Network Denial of Service"

_LOAD = Measure(
    (c("flows") - c("lookups") + c("lookups") / LOOKUPS_LIKE_A_FLOW - 0.9 * c("retries"))
    # A log has one record for a whole flow, however long.
    + c("unanswered") / PACKETS_LIKE_A_FLOW / ((c("last_ns") - c("first_ns")) / LENGTH_NS).clip(1),
    floor=100,
    scopes=[["host", "direction", "service"], ["peer", "service"], ["direction", "service"]],
    grows=False,
)


def _sums(profiles: Profiles) -> Columns:
    is_retry = profiles.is_outage() & profiles.knows("host", "peer", "service")
    return {
        "unanswered": c("packets") * ~c("answered"),
        "lookups": c("flows") * (c("lookup") & c("answered")),
        "retries": c("flows") * is_retry,  # a usual client's, of a service that is down
    }


def _describe_flood(row: Row) -> tuple[str, str | None]:
    amount = wording.counted(row["flows"], wording.flow(row))
    if row["unanswered"] > PACKETS_LIKE_A_FLOW * row["flows"]:
        amount = f"{row['unanswered']:,} unanswered packets"
    verb = "got" if row["direction"] == "inbound" else "sent"
    text = (
        f"{verb} a flood of {amount} in {wording.span(row)} on {wording.port(row)} "
        f"{wording.to_peer(row)}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} flows in 2 min")


FLOOD = Detector(
    kind="flood",
    name="rate",
    role=Role.BLATANT,
    window=Window("floods", PAIR, LENGTH_NS, lambda _: ~c("multicast") & ~c("stray"), _sums),
    measure=_LOAD,
    score=excess(_LOAD, factor=10),
    describe=_describe_flood,
    next_step="Check whether the target still answers, and which program sends this.",
    sign="beacon",  # both count a pair's repeated calls
    technique=_DENIAL,
)

# A busy server has many new clients, and serves them.
_SOURCES = Measure(c("flows") - 0.95 * c("sessions"), floor=50, scopes=[["server"]], grows=False)


def _describe_distributed(row: Row) -> tuple[str, str | None]:
    text = f"was flooded from {row['flows']:,} sources in {wording.span(row)}, which may be spoofed"
    return text, wording.usually(row, f"{row['usual']:,.0f} new sources in 2 min")


DISTRIBUTED_FLOOD = Detector(
    kind="distributed_flood",
    name="rate",
    role=Role.BLATANT,
    window=Window(
        "distributed_floods",
        ["server"],
        LENGTH_NS,
        lambda profiles: c("new_client") & ~c("background") & profiles.is_stranger(),
        lambda _: {"sessions": c("flows") * c("conversed")},
    ),
    measure=_SOURCES,
    score=excess(_SOURCES, factor=10),
    describe=_describe_distributed,
    next_step="Check whether the target still answers, and ask upstream for filtering.",
    technique=_DENIAL,
    subject="server",
    peer=None,
    fields=("dest_ip",),
)
