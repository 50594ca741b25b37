"""Beacons: a host calls a peer again and again, by a timer or just persistently.

Regularity says "a program", not "an intruder". So a beacon needs hundreds of beats to alert on its
own, and otherwise other evidence about the pair, such as a domain that nobody here had used.
"""

from collections.abc import Callable

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.pairs import PAIRS
from oddflow.behaviour.periodicity import BURSTS, CALLS, FLOWS, Timing
from oddflow.behaviour.profiles import Profiles
from oddflow.behaviour.tables import Key
from oddflow.traffic.protocols import WITH_PORTS

c = pl.col
MESSAGE_BYTES = 5000
_C2 = "T1071", "Application Layer Protocol"
_NEXT_STEP = "Find the program that makes these connections, and who owns the other end."
_SAME_SERVICE = [["peer", "service"], ["network", "domain", "service"]]
# Clocks and ping are regular by design.
_IS_A_SIGN = c("app_proto").ne_missing("ntp") & c("proto").is_in(WITH_PORTS)


def _by_timer(
    kind: str, timing: Timing, lasting_seconds: int, where: str = "", weight: pl.Expr | int = 1
) -> Detector:
    """A rhythm that has not yet gone on for `lasting_seconds` counts in proportion."""
    weight *= (timing.beats * timing.period / lasting_seconds).clip(0, 1)
    # Where there are no names, a host's poll that has moved is known by its period. Two sets of
    # bins overlap, so that no period lies on an edge of both.
    bins = [(2 * timing.period.log(2) + shift).floor() for shift in (0, 0.5)]
    moved: list[Key] = [["host", "domain", "service", each] for each in bins]
    beats = Measure(
        timing.beats, floor=1, scopes=[*_SAME_SERVICE, *moved], fallbacks=[["host", "peer"]]
    )

    def score(profiles: Profiles) -> pl.Expr:
        decades = (beats.value / c("usual")).log10()
        # A baseline of a few periods cannot have shown that a known service is polled.
        too_short = profiles.knows("peer", "service") & (profiles.seconds < 8 * timing.period)
        strength = pl.min_horizontal(timing.odds, 4 * decades, 2.2 + 1.5 * decades)
        return pl.when(_IS_A_SIGN & ~too_short).then(strength * weight)

    describe = _describer(timing, where)
    return Detector(kind, "beacon", Role.CHANGE, PAIRS, score, describe, _NEXT_STEP, beats, _C2)


def _describer(timing: Timing, where: str) -> Callable[[Row], tuple[str, str | None]]:
    def describe(row: Row) -> tuple[str, str | None]:
        period = wording.duration(timing.period_of(row))
        text = (
            f"{'was called' if row['direction'] == 'inbound' else 'beaconed'}{where} "
            f"about every {period} over {wording.service(row)} {wording.to_peer(row)}"
        )
        return text, f"{timing.beats_of(row):,} regular intervals in {wording.span(row)}"

    return describe


FLOW_BEACON = _by_timer("beacon", FLOWS, 5)
CALL_BEACON = _by_timer("beacon_in_groups", CALLS, 5)
# Inside a connection, streams and apps in use have a rhythm too. They carry more, or end sooner.
_IS_SMALL = (MESSAGE_BYTES * c("exchanges") / (c("sent") + c("received"))).clip(0, 1)
INNER_BEACON = _by_timer("beacon_in_connection", BURSTS, 600, " inside one connection", _IS_SMALL)

_ALIKE = [*_SAME_SERVICE, ["host", "direction", "service"], ["direction", "service"]]
_CALLS = Measure(c("flows"), floor=10, scopes=_ALIKE)
_EXCHANGES = Measure(c("exchanges"), floor=10, scopes=_ALIKE, fallbacks=[["host", "direction"]])


def _describe_calls(row: Row) -> tuple[str, str | None]:
    failed = f", {row['failed'] / row['flows']:.0%} unanswered," if row["failed"] else ""
    text = (
        f"had {wording.counted(row['flows'], wording.flow(row))} in {wording.span(row)}{failed} "
        f"over {wording.service(row)} {wording.to_peer(row)}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} with one peer")


PERSISTENT = Detector(
    kind="persistent_calls",
    name="beacon",
    role=Role.CHANGE,
    window=PAIRS,
    measure=_CALLS,
    score=lambda profiles: pl.when(_IS_A_SIGN & ~c("lookup")).then(excess(_CALLS, 100)(profiles)),
    describe=_describe_calls,
    next_step=_NEXT_STEP,
    technique=_C2,
)


def _describe_exchanges(row: Row) -> tuple[str, str | None]:
    text = (
        f"kept chatting: it spoke {row['exchanges']:,} times in {wording.span(row)} on an open "
        f"connection over {wording.service(row)} {wording.to_peer(row)}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} times with one peer")


CHATTY = Detector(
    kind="chatty_connection",
    name="beacon",
    role=Role.CHANGE,
    window=PAIRS,
    measure=_EXCHANGES,
    score=lambda profiles: pl.when(_IS_A_SIGN).then(excess(_EXCHANGES, 300)(profiles) * _IS_SMALL),
    describe=_describe_exchanges,
    next_step=_NEXT_STEP,
    technique=_C2,
)
