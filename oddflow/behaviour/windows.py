"""Counting over time, for every detector.

A key's first window begins with its first flow, so a new attack always has a whole window. The next
follows at once, unless the key has been idle for a window's length.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import polars as pl

from oddflow.behaviour.tables import SECOND, Key, Table, hashed

if TYPE_CHECKING:
    from oddflow.behaviour.profiles import Profiles

TICK_NS = 5 * SECOND  # detectors look at their windows this often

Columns = Mapping[str, pl.Expr]
c = pl.col
_SCRATCH = ("row", "repeated", "ends_tick")


@dataclass(frozen=True, eq=False)
class Window:
    name: str  # of its table in a stored baseline
    key: Key
    length_ns: int
    where: Callable[[Profiles], pl.Expr]  # the rows of activity that count
    sums: Callable[[Profiles], Columns] = lambda _: {}  # whole numbers, so that they are exact
    maxima: Columns = field(default_factory=dict)
    listed: str | None = (
        None  # a column whose values an incident lists, so that a search finds them
    )
    of_scores: bool = False  # it counts scored heads, and not records


def on_ticks(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(c("time_ns") // TICK_NS * TICK_NS)


class Totals:
    """The running totals of one kind of window."""

    def __init__(self, window: Window, profiles: Profiles) -> None:
        self._window = window
        self._table = Table(window.length_ns)
        self.use(profiles)

    def use(self, profiles: Profiles) -> None:
        self._where = self._window.where(profiles)
        sums = {name: c(name) for name in ("flows", "sent", "received")}
        sums |= self._window.sums(profiles)
        self._sums = {name: value.cast(pl.Int64).fill_null(0) for name, value in sums.items()}
        self._maxima = {"first_ns": -c("start_ns"), "last_ns": c("end_ns"), **self._window.maxima}
        self.names = [*self._sums, *self._maxima]

    def add(self, activity: pl.DataFrame) -> pl.DataFrame:
        """For each key and tick, its last row, with the window's totals in place of its own.

        `key` and `window_ns`, the time at which the window began, tell the windows apart.
        """
        rows = activity.filter(self._where)
        if rows.is_empty():
            return rows
        key = hashed([*self._window.key, "rule"])
        batch = rows.select("time_ns", key=key, **self._sums, **self._maxima).with_row_index("row")
        both = self._table.before(batch.with_columns(window_ns=pl.lit(None, pl.Int64)))
        totals = self._accumulate(both)
        changes = c("key").ne_missing(c("key").shift(-1))
        self._table.put(
            totals.filter(changes).with_columns(repeated=c("flows") > 1).select(pl.exclude("row"))
        )
        ends_tick = changes | (c("time_ns") != c("time_ns").shift(-1))
        totals = totals.with_columns(-c("first_ns"), ends_tick=ends_tick | c("row").is_null())
        if listed := self._window.listed:
            values = pl.lit(rows[listed]).gather(c("row"))
            listing = totals.select("ends_tick", listed=values)
            ticks = listing.group_by(c("ends_tick").cum_sum(reverse=True), maintain_order=True)
            totals = totals.filter("ends_tick").with_columns(ticks.agg("listed")["listed"])
        totals = totals.filter("ends_tick").with_columns(
            flows_before=pl.when(c("key") == c("key").shift()).then(c("flows").shift()).otherwise(0)
        )
        totals = totals.drop_nulls("row").sort("row")
        return rows[totals["row"]].with_columns(totals.select(pl.exclude(_SCRATCH)))

    def _accumulate(self, rows: pl.DataFrame) -> pl.DataFrame:
        time, length = c("time_ns"), self._window.length_ns
        is_fresh = c("key").ne_missing(c("key").shift()) | ((time - time.shift()).abs() > length)
        since = pl.when(is_fresh).then(pl.coalesce("window_ns", time)).forward_fill()
        rows = rows.with_columns(window_ns=since + (time - since).clip(0) // length * length)
        rows = rows.with_columns(opens=is_fresh | (c("window_ns") != c("window_ns").shift()))
        rows = rows.with_columns(run=c("opens").cum_sum().set_sorted())

        def running(column: pl.Expr) -> pl.Expr:
            total = column.cum_sum()
            return total - pl.when("opens").then(total - column).forward_fill()

        return rows.with_columns(
            *(running(c(name)).alias(name) for name in self._sums),
            *(c(name).cum_max().over("run") for name in self._maxima),
        ).drop("opens", "run")
