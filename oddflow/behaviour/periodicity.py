"""How regular a pair's flows are: the odds of a timer against those of chance.

Each gap is compared with the one before, so the period need not be known and may drift. With
random times, the difference of two gaps over their sum is uniform between 0 and 1. A timer keeps it
small: a few percent if it is exact, and about a third of its jitter if it has any.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import polars as pl

from oddflow.behaviour.detector import Row

c = pl.col
# The shares of a timer's gaps that are exact, jittered and disturbed, with their mean differences.
_EXACT, _JITTERED, _DISTURBED = (0.3, 0.01), (0.55, 0.15), 0.15
REGULAR = 0.25  # a difference below this counts as a beat
MIN_PERIOD_SECONDS = 0.1
PARTS = 1000  # sums are whole numbers


@dataclass(frozen=True)
class Timing:
    """One way to time a pair, with the names of its three sums."""

    name: str

    def sums(self, gaps: pl.Expr, difference: pl.Expr, seconds: pl.Expr) -> dict[str, pl.Expr]:
        """For a row that adds so many gaps, of this length and mean difference."""
        density = pl.sum_horizontal(
            share / mean * (-difference / mean).exp() for share, mean in (_EXACT, _JITTERED)
        )
        gaps = pl.when(seconds >= MIN_PERIOD_SECONDS).then(gaps)
        beats = gaps * (difference < REGULAR)
        return {
            f"{self.name}_odds": (gaps * (_DISTURBED + density).log10() * PARTS).fill_nan(0),
            f"{self.name}_beats": beats,
            f"{self.name}_log_gaps": (beats * seconds.log() * PARTS).fill_nan(0),
        }

    @property
    def odds(self) -> pl.Expr:
        """As a power of ten."""
        return c(f"{self.name}_odds") / PARTS

    @property
    def beats(self) -> pl.Expr:
        """0 unless a timer is likelier than chance."""
        return c(f"{self.name}_beats") * (self.odds > 0)

    @property
    def period(self) -> pl.Expr:
        return (c(f"{self.name}_log_gaps") / PARTS / c(f"{self.name}_beats").clip(1)).exp()

    def beats_of(self, row: Row) -> int:
        return int(row[f"{self.name}_beats"])

    def period_of(self, row: Row) -> float:
        return math.exp(row[f"{self.name}_log_gaps"] / PARTS / self.beats_of(row))


def _between(timing: Timing, gap: pl.Expr, last: pl.Expr) -> dict[str, pl.Expr]:
    return timing.sums(pl.lit(1), (gap - last).abs() / (gap + last), gap)


FLOWS = Timing("flow")
CALLS = Timing("call")  # flows that come together count as one
BURSTS = Timing("burst")  # inside one connection
SUMS = (
    _between(FLOWS, c("gap"), c("last_gap"))
    | _between(CALLS, c("call_gap"), c("last_call_gap"))
    | BURSTS.sums(
        c("new_bursts"),
        c("burst_jitter") / 2,
        (c("end_ns") - c("start_ns")) / 1e9 / c("bursts").clip(1),
    )
)
