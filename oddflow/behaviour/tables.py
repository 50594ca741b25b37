"""Bounded state that carries over from one batch to the next, so that no cut changes a result."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_ROWS = 1 << 18

Key = Sequence[str | pl.Expr]


def hashed(key: Key) -> pl.Expr:
    """One number for the values of several columns."""
    parts = [pl.col(part) if isinstance(part, str) else part for part in key]
    mixed = parts[0].hash()
    for part in parts[1:]:
        mixed = mixed.hash() ^ part.hash()
    return mixed


def best_rows(rows: pl.DataFrame, limit: int, by: Sequence[pl.Expr]) -> pl.DataFrame:
    """The highest by those values, in the order that they had."""
    if len(rows) <= limit:
        return rows
    return rows[rows.select(pl.int_range(pl.len()).top_k_by(by, limit).sort()).to_series()]


class Table:
    """Rows with a `key`, a `time_ns`, and `repeated`: whether the key came more than once.

    A full table gives up keys that came once, then the oldest. So a scan or a flood does not push
    out an hourly beacon.
    """

    def __init__(self, lifetime_ns: int) -> None:
        self._lifetime_ns = lifetime_ns
        self.rows = pl.DataFrame(schema={"key": pl.UInt64})

    def before(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Takes out the rows of the batch's keys, and puts each before that key's new rows."""
        wanted = self.rows["key"].is_in(batch["key"].implode())
        taken, self.rows = self.rows.filter(wanted), self.rows.filter(~wanted)
        return pl.concat([taken, batch], how="diagonal").sort("key", maintain_order=True)

    def put(self, rows: pl.DataFrame) -> None:
        kept = pl.concat([self.rows, rows], how="diagonal")
        if len(rows):
            kept = kept.filter(pl.col("time_ns") >= rows["time_ns"].min() - self._lifetime_ns)  # type: ignore[operator]
        if len(kept) > MAX_ROWS:
            kept = best_rows(kept, MAX_ROWS * 3 // 4, [pl.col("repeated"), pl.col("time_ns")])
        self.rows = kept.rechunk()


class Previous:
    """For each row, the values of the latest earlier rows that have its key."""

    def __init__(self, key: Key, columns: Sequence[str], lifetime_ns: int, depth: int = 1) -> None:
        self._key, self._columns, self._depth = hashed(key), columns, depth
        self._lifetime_ns = lifetime_ns
        self.table = Table(lifetime_ns)

    def __call__(self, rows: pl.DataFrame, where: pl.Expr) -> pl.DataFrame:
        """Columns `NAME_1` to `NAME_depth`, for every row. Only rows `where` take part."""
        columns = dict.fromkeys(["time_ns", *self._columns])
        batch = rows.with_row_index("row").filter(where).select("row", *columns, key=self._key)
        both = self.table.before(batch)
        key, time = pl.col("key"), pl.col("time_ns")
        repeated = key.eq_missing(key.shift()) | key.eq_missing(key.shift(-1))
        self.table.put(
            both.with_columns(repeated=repeated)
            .filter(key.ne_missing(key.shift(-self._depth)))
            .drop("row")
        )
        earlier = both.select(
            "row",
            *(
                pl.when(key == key.shift(lag), (time - time.shift(lag)).abs() < self._lifetime_ns)
                .then(pl.col(name).shift(lag))
                .alias(f"{name}_{lag}")
                for name in self._columns
                for lag in range(1, self._depth + 1)
            ),
        )
        return in_row_order(earlier, len(rows))


def in_row_order(frame: pl.DataFrame, rows: int) -> pl.DataFrame:
    """Puts each row where its `row` says. The other places are null."""
    frame = frame.drop_nulls("row")
    places = pl.repeat(None, rows, dtype=pl.UInt32, eager=True)
    places.scatter(frame["row"], pl.int_range(len(frame), dtype=pl.UInt32, eager=True))
    return frame.select(pl.exclude("row").gather(places))
