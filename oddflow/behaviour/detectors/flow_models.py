"""The flow models' scores, added up for each pair and each host.

One normal flow in a thousand is flagged, so one odd flow says little. But normal flows have a mean
score of 0.43, and a host whose flows stay far above that is running something else.
"""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INBOUND
from oddflow.behaviour.detector import Detector, Role, Row
from oddflow.behaviour.profiles import Profiles
from oddflow.behaviour.tables import HOUR
from oddflow.behaviour.windows import Window
from oddflow.models.results import DETECTORS as MODELS

c = pl.col
NAME = "flow_models"  # an incident has the name of the model that scored highest
MAX_FLOW_SCORE = 3.0  # so that a few very odd flows do not stand for many
ORDINARY_SCORE = 1.0  # a host's flows are alike, so its mean strays far from 0.43 by itself
CHANCE_SCORE = 5.0
EXPLAINED_SCORE = 2.0
_PARTS = 1000
_ONE_FLOW = (1.5 + c("oddest") / _PARTS / 6).clip(2, 3.5)
# Normal traffic has flagged flows too, but seldom two for one pair, or one far past the threshold.
_IS_EVIDENCE = c("unexplained") + (c("oddest") > CHANCE_SCORE * _PARTS) > 1
_STRENGTH = _ONE_FLOW + 2 * c("unexplained").clip(1).log10()
# By an updated client or server, or by a new name or port, which other detectors judge.
_IS_EXPLAINED = c("known") | c("usual_trait") | c("trait").eq_missing("destination")
_ODDEST = {"oddest": c("flow_score") * _PARTS}


def _counts(profiles: Profiles) -> pl.Expr:
    is_probe = INBOUND & ~c("answered")
    return ~c("background") & ~is_probe & ~profiles.is_outage()


def _sums(profiles: Profiles) -> dict[str, pl.Expr]:
    capped = c("flow_score").clip(0, MAX_FLOW_SCORE)
    # Flows to one peer are alike, so each further one says less. Lookups of one domain say least.
    weight = pl.when("new_topic").then(1).when("lookup").then(0.1).otherwise(0.5)
    return {
        "heads": pl.lit(1),
        "unexplained": c("anomalous") & ~_IS_EXPLAINED,
        "scores": capped * _PARTS,
        "flagged": c("anomalous"),
        "excess": (capped - ORDINARY_SCORE) * weight * _PARTS,
        **{f"sum_{name}": c(name).clip(0, 4 * MAX_FLOW_SCORE) * _PARTS for name in MODELS},
    }


def _describe_odd_flows(row: Row) -> tuple[str, str | None]:
    flows = wording.counted(row["flagged"], f"odd {wording.service(row)} flow")
    about = f"about {row['domain']} " if row["lookup"] and row["domain"] else ""
    return f"had {flows} {about}with {wording.peer(row)}", row["reason"]


_FLAGGED = Window(
    "odd_flows",
    ["host", "topic", "direction", "service"],
    HOUR,
    lambda profiles: _counts(profiles) & c("anomalous") & c("answered"),
    _sums,
    _ODDEST,
    of_scores=True,
)
ODD_FLOWS = Detector(
    kind="odd_flows",
    name=NAME,
    role=Role.CHANGE,
    window=_FLAGGED,
    score=lambda _: pl.when(_IS_EVIDENCE).then(_STRENGTH),
    describe=_describe_odd_flows,
    next_step="Open an example's packets, and see which fields were odd.",
    peer="topic",
)


def _describe_changed_flows(row: Row) -> tuple[str, str | None]:
    text, reason = _describe_odd_flows(row)
    is_update = row["known"] or row["usual_trait"]
    return text + ", as an updated client or server would" * is_update, reason


UPDATED_CLIENT = Detector(
    kind="changed_flows",
    name=NAME,
    role=Role.CHANGE,
    window=_FLAGGED,
    score=lambda _: pl.when(~_IS_EVIDENCE).then(EXPLAINED_SCORE),
    describe=_describe_changed_flows,
    sign="new_destination",
    next_step="Check whether the software at either end was updated.",
    peer="topic",
)


def _describe_odd_probes(row: Row) -> tuple[str, str | None]:
    probes = wording.counted(row["flagged"], f"odd {wording.protocol(row)} flow")
    return f"sent {probes}, unanswered or refused, to {wording.peer(row)}", row["reason"]


ODD_PROBES = Detector(
    kind="odd_probes",
    name=NAME,
    role=Role.CHANGE,
    window=Window(
        "odd_probes",
        ["host", "topic", "direction", "proto"],
        HOUR,
        lambda profiles: _counts(profiles) & c("anomalous") & ~c("answered"),
        _sums,
        _ODDEST,
        listed="dest_port",
        of_scores=True,
    ),
    score=lambda _: pl.when(_IS_EVIDENCE).then(_STRENGTH).otherwise(EXPLAINED_SCORE),
    describe=_describe_odd_probes,
    next_step=ODD_FLOWS.next_step,
    peer="topic",
    fields=("proto", "src_ip", "dest_ip"),
)


def _describe_odd_host(row: Row) -> tuple[str, str | None]:
    mean = row["scores"] / _PARTS / row["heads"]
    text = (
        f"made {row['heads']:,} flows in {wording.span(row)} that together look unlike this "
        f"network's, with a mean score of {mean:.1f}"
    )
    return text, "normal flows have a mean of 0.4"


ODD_HOST = Detector(
    kind="odd_host",
    name=NAME,
    role=Role.ATTACK,
    window=Window(
        "odd_hosts",
        ["client"],
        HOUR,
        lambda profiles: _counts(profiles) & ~c("known") & ~c("usual_trait"),
        _sums,
        of_scores=True,
    ),
    score=lambda _: 4 * (c("excess") / _PARTS).log10(),
    describe=_describe_odd_host,
    next_step="Find what is new on the host: a program, or the device itself.",
    subject="client",
    peer=None,
    fields=("src_ip",),
)
