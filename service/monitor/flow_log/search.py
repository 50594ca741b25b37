"""Searching the flow log with DuckDB. No value is ever part of the SQL."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import duckdb
import polars as pl

from oddflow.addresses import Network, key_range
from oddflow.errors import LimitError
from oddflow.service.monitor.flow_log import rows
from oddflow.service.monitor.flow_log.segments import Segment
from oddflow.service.state import DamagedError
from oddflow.traffic.protocols import WITH_PORTS

# Past this many rows, a flow that lies in several files is counted in each.
MAX_EXACT_COUNT = 100_000
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "threads": 2,
    "memory_limit": "1GB",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
}


@dataclass(frozen=True)
class Filter:
    """A flow must match every field that is given."""

    ip: Network | None = None  # at either end
    peer: Network | None = None  # at the other end from `ip`
    name: str | None = None  # a domain and all below it
    port: int | None = None  # at either end
    since_ns: int | None = None  # it had a packet at or after this time
    until_ns: int | None = None  # it began at or before this time


def search(
    segments: Sequence[Segment], wanted: Filter, limit: int, offset: int = 0
) -> tuple[pl.DataFrame, int]:
    """The matching flows, the latest to begin first, and how many there are."""
    stop, query, nothing = offset + limit, _Query(wanted), (rows.SCHEMA.to_frame(), 0)
    if not (segments := _since(segments, wanted)):
        return nothing
    found = query.run(
        segments, "SELECT flow_id, file FROM matches LIMIT $rows", MAX_EXACT_COUNT + 1
    )
    if found.is_empty():
        return nothing
    if len(found) <= MAX_EXACT_COUNT:
        total = found["flow_id"].n_unique()
        segments = [segments[place] for place in found["file"].unique().sort()]
    else:
        total = query.run(segments, "SELECT count(*) FROM matches").item()
    # A flow's rows are neighbours in this order, so only the last flow can lack some.
    newest = "SELECT * EXCLUDE file FROM matches ORDER BY start_ns DESC, flow_id LIMIT $rows"
    taken = stop + stop // 4 + 1
    while True:
        flows = rows.merged(found := query.run(segments, newest, taken))
        if len(flows) > stop or len(found) < taken:
            return flows.sort("start_ns", "flow_id", descending=[True, False])[offset:stop], total
        taken *= 4


def sample(
    segments: Sequence[Segment], wanted: Filter, columns: Sequence[str], max_rows: int
) -> tuple[pl.DataFrame, bool]:
    """These columns of the matching flows, newest file first, and whether `max_rows` cut them."""
    names = ["flow_id", "part", *columns]
    if not (segments := _since(segments, wanted)):
        return rows.SCHEMA.to_frame().select(names), False
    sql = f"SELECT {', '.join(names)} FROM matches LIMIT $rows"
    found = _Query(wanted).run(segments, sql, max_rows)
    return rows.latest(found), len(found) == max_rows


def _since(segments: Sequence[Segment], wanted: Filter) -> list[Segment]:
    return [segment for segment in segments if segment.newest_ns >= (wanted.since_ns or 0)]


class _Query:
    """SQL on a table `matches`: the rows that pass a filter, each with the place of its `file`."""

    def __init__(self, wanted: Filter) -> None:
        self._values: dict[str, object] = {}
        # DuckDB skips the most data when each test is of one column. So a test of either end is
        # split into two scans. A flow within a subnet is left out of the second.
        common = self._common(wanted)
        self._cases = [" AND ".join(["true", *ends, *common]) for ends in self._ends(wanted)]

    def run(
        self, segments: Sequence[Segment], sql: str, max_rows: int | None = None
    ) -> pl.DataFrame:
        values = self._values | ({"rows": max_rows} if max_rows else {})
        source = "read_parquet($files, hive_partitioning = false)"
        # DuckDB would take these characters for a pattern.
        values["files"] = [re.sub(r"[*?\[]", r"[\g<0>]", str(one.path)) for one in segments]
        scans = (f"SELECT *, file_index AS file FROM {source} WHERE {case}" for case in self._cases)
        sql = f"WITH matches AS NOT MATERIALIZED ({' UNION ALL '.join(scans)}) {sql}"
        try:
            with _database().cursor() as cursor:
                return pl.DataFrame(cursor.sql(sql, params=values))
        except duckdb.OutOfMemoryException:
            raise LimitError("this search needs too much memory: narrow it") from None
        except (duckdb.Error, pl.exceptions.ComputeError) as error:  # damage has no type of its own
            raise DamagedError(f"the flow log cannot be read: {error}") from None

    def _ends(self, wanted: Filter) -> list[list[str]]:
        networks = [network for network in (wanted.ip, wanted.peer) if network]
        if not networks:
            return [[]]
        outbound, inbound = (
            [self._within(end, network) for end, network in zip(ends, networks, strict=False)]
            for ends in (rows.ENDS, rows.ENDS[::-1])
        )
        if any(network.num_addresses > 1 for network in networks):
            inbound.append(f"NOT ({' AND '.join(outbound)})")
        return [outbound, inbound]

    def _within(self, end: str, network: Network) -> str:
        low, high = map(self._value, key_range(network))
        return f"{end}_key BETWEEN {low} AND {high}"

    def _common(self, wanted: Filter) -> list[str]:
        tests = []
        if wanted.name is not None:
            key = rows.name_keys(pl.Series([wanted.name])).item()
            low, high = self._value(key), self._value(key[:-1] + "/")  # "/" follows "."
            tests.append(f"name_key >= {low} AND name_key < {high}")
        if wanted.port is not None:
            port = self._value(wanted.port)
            tests.append(f"proto IN {tuple(WITH_PORTS)} AND {port} IN (src_port, dest_port)")
        if wanted.since_ns is not None:
            tests.append(f"end_ns >= {self._value(wanted.since_ns)}")
        if wanted.until_ns is not None:
            tests.append(f"start_ns <= {self._value(wanted.until_ns)}")
        return tests

    def _value(self, value: object) -> str:
        name = f"v{len(self._values)}"
        self._values[name] = value
        return f"${name}"


@cache
def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=_SETTINGS)
    database.execute("SET GLOBAL parquet_metadata_cache = true")
    return database
