"""Events that look like an attack to another detector, and are none. Each is one low incident."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INBOUND
from oddflow.behaviour.detector import Detector, Role, Row
from oddflow.behaviour.tables import DAY, MINUTE
from oddflow.behaviour.windows import Window

c = pl.col
SCORE = 2.0


def _describe_outage(row: Row) -> tuple[str, str | None]:
    text = (
        f"{wording.port(row)} of {wording.peer(row)} seems to be down: "
        f"{row['flows']:,} connections in {wording.span(row)} got no answer or were refused"
    )
    return text, "it answered in the baseline"


SERVICE_DOWN = Detector(
    kind="service_down",
    name="service_down",
    role=Role.HARMLESS,
    window=Window(
        "outages",
        ["target", "service"],
        10 * MINUTE,
        lambda profiles: profiles.is_outage() & (c("flows") > 0),
        listed="src_ip",
    ),
    score=lambda _: pl.when(c("flows") >= 5).then(SCORE),
    describe=_describe_outage,
    next_step="Check whether the service should be running.",
    subject="target",
    peer=None,
    fields=("proto", "dest_ip", "dest_port"),
)

PROBING = Detector(
    kind="internet_probing",
    name="internet_probing",
    role=Role.HARMLESS,
    window=Window(
        "probes", ["direction"], DAY, lambda _: INBOUND & ~c("conversed") & (c("flows") > 0)
    ),
    score=lambda _: pl.when(c("flows") >= 5).then(SCORE),
    describe=lambda row: (
        f"The Internet's usual probing: {row['flows']:,} tries from outside in {wording.span(row)}",
        None,
    ),
    next_step="Nothing. A scan that stands out from this has an incident of its own.",
    subject=None,
    peer=None,
    fields=(),
)

START_UP = Detector(
    kind="start_up",
    name="start_up",
    role=Role.HARMLESS,
    window=Window(
        "odd_background",
        ["background"],
        DAY,
        lambda _: c("background") & c("anomalous"),
        listed="src_ip",
        of_scores=True,
    ),
    score=lambda _: pl.lit(SCORE),
    describe=lambda row: (
        "Hosts starting up or announcing themselves: "
        f"{wording.counted(row['flows'], 'odd flow')} of DHCP, IPv6 start-up, multicast or ICMP",
        None,
    ),
    next_step="Nothing, unless no host should have joined or restarted.",
    subject=None,
    peer=None,
    fields=(),
)
