"""Counting over time, for every detector.

A key's first window begins with its first flow, so a new attack always has a whole window. The next
follows at once, unless the key has been idle for a window's length, or for hours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from oddflow.behaviour.tables import HOUR, MINUTE, SECOND, Key, Table, hashed

if TYPE_CHECKING:
    from oddflow.behaviour.profiles import Profiles

TICK_NS = 5 * SECOND  # detectors look at their windows this often
MAX_PAUSE_NS = 6 * HOUR  # what comes back after a night is counted anew

Columns = Mapping[str, pl.Expr]
c = pl.col


@dataclass(frozen=True, eq=False)
class Window:
    name: str  # of its table in a stored baseline
    key: Key
    length_ns: int
    where: Callable[[Profiles], pl.Expr]  # the rows of activity that count
    sums: Callable[[Profiles], Columns] = (
        lambda _: {}
    )  # whole numbers, like the maxima, so that they are exact
    maxima: Columns = field(default_factory=dict)
    listed: str | None = (
        None  # a column whose values an incident lists, so that a search finds them
    )
    strays: int = 0  # so many first flows, if a pause follows them, do not date what comes after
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
        maxima = {"first_ns": -c("start_ns"), "last_ns": c("end_ns"), **self._window.maxima}
        self._maxima = {name: value.cast(pl.Int64).fill_null(0) for name, value in maxima.items()}
        self.names = [*self._sums, *self._maxima]

    def add(self, activity: pl.DataFrame, wanted: pl.Expr) -> pl.DataFrame:
        """For each key and tick whose totals are `wanted`, its last row, with those totals.

        `key` and `window_ns`, the time at which the window began, tell the windows apart.
        """
        rows = self._counted(activity, "time_ns", **self._sums, **self._maxima)
        if rows.is_empty():
            return rows
        both = self._table.before(rows.with_columns(window_ns=pl.lit(None, pl.Int64)))
        totals = self._accumulate(both)
        changes = c("key").ne_missing(c("key").shift(-1))
        last = totals.filter(changes).with_columns(repeated=c("flows") > 1)
        self._table.put(last.drop("row"))
        ends_tick = changes | (c("time_ns") != c("time_ns").shift(-1)) | c("row").is_null()
        before = pl.when(c("key") == c("key").shift()).then(c("flows").shift()).otherwise(0)
        totals = totals.filter(ends_tick).with_columns(
            -c("first_ns"), flows_before=before, time_before_ns=c("time_ns").shift()
        )
        totals = totals.filter(c("row").is_not_null(), wanted).sort("row")
        return activity[totals["row"]].with_columns(totals.select(pl.exclude("row", "repeated")))

    def rows_of(self, totals: pl.DataFrame, activity: pl.DataFrame) -> pl.Series:
        """For each row of totals, the numbers of the rows of activity that its tick added."""
        ticks = totals.select("key", "time_ns")
        rows = self._counted(activity, "time_ns").join(ticks, on=ticks.columns, how="semi")
        lists = rows.group_by(ticks.columns).agg(c("row").sort())
        return ticks.join(lists, on=ticks.columns, how="left", maintain_order="left")["row"]

    def _counted(self, activity: pl.DataFrame, *names: str, **values: pl.Expr) -> pl.DataFrame:
        rows = activity.lazy().with_row_index("row").filter(self._where)
        key = hashed([*self._window.key, "rule"])
        return rows.select("row", *names, key=key, **values).collect(engine="in-memory")

    def _accumulate(self, rows: pl.DataFrame) -> pl.DataFrame:
        time, length = c("time_ns"), self._window.length_ns
        pause = min(length, MAX_PAUSE_NS)
        is_fresh = c("key").ne_missing(c("key").shift()) | ((time - time.shift()).abs() > pause)
        since = pl.when(is_fresh).then(pl.coalesce("window_ns", time)).forward_fill()
        rows = rows.with_columns(since=since, fresh=is_fresh).with_columns(
            window_ns=c("since") + (time - c("since")).clip(0) // length * length
        )
        opens = rows.select(c("fresh") | (c("window_ns") != c("window_ns").shift())).to_series()
        rows = rows.with_columns(_running_sums(opens, rows.select(list(self._sums))))
        if strays := self._window.strays:
            resumes = (c("flows").shift() <= strays) & (time - time.shift() > MINUTE)
            opens |= rows.select(resumes.fill_null(False)).to_series()
        maxima = _running_maxima(opens, rows.select(list(self._maxima)))
        return rows.drop("since", "fresh").with_columns(maxima)


def _running_sums(opens: pl.Series, values: pl.DataFrame) -> Iterator[pl.Series]:
    """Each column's total so far, begun again at each row that opens a window."""
    first, window = opens.arg_true().to_numpy(), opens.cum_sum().to_numpy() - 1
    for column in values:
        total = np.cumsum(own := column.to_numpy())
        yield pl.Series(column.name, total - (total[first] - own[first])[window])


def _running_maxima(opens: pl.Series, values: pl.DataFrame) -> Iterator[pl.Series]:
    first, window = opens.arg_true().to_numpy(), opens.cum_sum().to_numpy() - 1
    for column in values:
        # Complex numbers compare by their real part first. Measured from the window's first value,
        # a time keeps its precision.
        base = (own := column.to_numpy())[first][window]
        rise = np.maximum.accumulate(window + 1j * (own - base)).imag
        yield pl.Series(column.name, base + rise.astype(np.int64))
