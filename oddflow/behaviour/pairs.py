"""What a host and one peer did on one service in a day. Several detectors read these totals."""

import polars as pl

from oddflow.behaviour.activity import INBOUND, ONE_WAY_PACKETS, PAIR
from oddflow.behaviour.periodicity import SUMS
from oddflow.behaviour.tables import DAY, SECOND
from oddflow.behaviour.windows import Window
from oddflow.traffic.protocols import ICMP, ICMPV6

c = pl.col
# Probes from outside, and answers to packets that a stranger sent in a host's name, are no pair.
_IS_PAIR = (
    ~c("background")
    & ~c("stray")
    & (c("pkts_toserver") > 0)
    & (c("conversed") | ~INBOUND)
    & (~c("midstream") | (c("pkts_toserver") >= ONE_WAY_PACKETS))
)

IS_PING = c("proto").is_in([ICMP, ICMPV6])
PING_BYTES = 128  # an ordinary one has fewer
_ECHOED = pl.min_horizontal("sent", "received")
SECONDS_A_PACKET = 30  # a connection whose client sent more seldom mostly lay idle
_SECONDS = c("conversed") * (c("end_ns") - c("start_ns")) // SECOND

PAIRS = Window(
    "pairs",
    PAIR,
    DAY,
    lambda profiles: _IS_PAIR & ~profiles.is_outage(),
    lambda _: {
        "failed": c("flows") * ~c("answered"),
        # Only a flow that was seen from its start tells who serves whom.
        "openings": ~c("midstream"),
        "conversations": c("conversed") & c("answered"),
        "ping_data": IS_PING * (_ECHOED - PING_BYTES * c("packets")).clip(0),
        "exchanges": c("new_bursts"),
        **SUMS,
    },
    {
        "longest": _SECONDS,
        "longest_in_use": _SECONDS.clip(0, c("pkts_toserver") * SECONDS_A_PACKET),
    },
)
