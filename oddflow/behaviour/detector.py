"""What a detector is. It says what to count and how to judge it, and holds no state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import polars as pl

from oddflow.behaviour.tables import Key
from oddflow.behaviour.windows import Columns, Window

if TYPE_CHECKING:
    from oddflow.behaviour.profiles import Profiles

ALERTING_SCORE = 6.0  # evidence of this strength is enough on its own
MAX_SCORE = 15.0

Row = Mapping[str, Any]  # a window's totals beside its latest flow, with `score` and `usual`
PAIR_FIELDS = ("proto", "src_ip", "dest_ip", "dest_port")


class Role(Enum):
    ATTACK = auto()  # hostile however many hosts do it
    BLATANT = auto()  # the same, and plain even with no baseline
    CHANGE = auto()  # less of a sign if many hosts begin it together
    CONTEXT = auto()  # the same, and it only adds to what else the pair does
    HARMLESS = auto()


@dataclass(frozen=True, eq=False)
class Measure:
    """A number that the baseline gives a usual value for: the highest of its peaks in the scopes.

    A scope names what a window of the baseline must share with this one. In a scope that names no
    single host or peer, the peak is one that several hosts reached.
    """

    value: pl.Expr
    floor: float  # never remarkable, however little the baseline saw
    scopes: Sequence[Key]
    fallbacks: Sequence[Key] = ()  # the first that has a peak counts, where no scope has one
    grows: bool = True  # with time, so that a window longer than the baseline may hold more


@dataclass(frozen=True, eq=False)
class Detector:
    kind: str
    name: str  # in an incident's `detectors` and in suppressions. Several kinds may share one.
    role: Role
    window: Window
    score: Callable[[Profiles], pl.Expr]  # of a window's totals; `usual` is its measure's
    describe: Callable[[Row], tuple[str, str | None]]  # what the subject did, and what is usual
    next_step: str
    measure: Measure | None = None
    technique: tuple[str, str] | None = None  # of MITRE ATT&CK
    facts: Callable[[Profiles], Columns] = lambda _: {}  # from the baseline, for `describe`
    sign: str | None = None  # detectors that read the same sign do not add up; by default, its name
    subject: str | None = "host"  # the column of the device that the story is about
    peer: str | None = "peer"  # a subject's evidence about one peer adds up
    fields: Sequence[str] = PAIR_FIELDS  # those that all its flows share


def excess(measure: Measure, factor: float) -> Callable[[Profiles], pl.Expr]:
    """0 at the usual value, and enough for an alert at `factor` times that."""
    return lambda _: ALERTING_SCORE * (measure.value / pl.col("usual")).log(factor)
