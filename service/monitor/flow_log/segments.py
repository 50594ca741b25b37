"""The flow log's files, and the rules by which they are merged, thinned and deleted."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

import polars as pl

from oddflow.files import PRIVATE, check_version, replace_file
from oddflow.service.monitor.flow_log.rows import FORMAT_VERSION
from oddflow.service.state import DamagedError
from oddflow.settings import SettingsError

NAME = re.compile(r"(\d+)-(\d+)\.parquet")
MAX_ROWS = 1_000_000  # in one merge
LARGE_SHARE = 0.25  # of the most that a merge takes
# A search unpacks a whole row group for each match, so groups are small.
ROW_GROUP_ROWS = 32_768
# A minute's files become one when it is over, and so do an hour's.
MERGE_SPANS_MS = (60_000, 3_600_000)
# A burst is traffic that would fill the log within so many days, and is so many times that of the
# log's oldest day. Bursts may hold a share of the log, and past it they are thinned.
MIN_DAYS_TO_FILL = 4
BURST_FACTOR = 2
MAX_BURST_SHARE = 0.25
DAY_NS = 86_400 * 10**9
_METADATA = "oddflow"


@dataclass(frozen=True)
class Segment:
    """One file, which is only ever replaced whole. It has each of its flows once."""

    path: Path
    first_ms: int  # when its first and last rows were written, as Unix time
    last_ms: int
    rows: int
    size: int
    newest_ns: int  # the time of its latest packet

    @staticmethod
    def write(folder: Path, first_ms: int, last_ms: int, flows: pl.DataFrame) -> Segment:
        path, content = folder / f"{first_ms}-{last_ms}.parquet", io.BytesIO()
        newest_ns = flows.select(pl.max("end_ns")).item()
        facts = {"format_version": FORMAT_VERSION, "rows": len(flows), "newest_ns": newest_ns}
        if first_ms < last_ms or len(flows) > LARGE_SHARE * MAX_ROWS:  # others are soon merged
            # In this order a domain's flows lie together, and so do most of a server's.
            flows = flows.sort("name_key")
        flows.write_parquet(
            content,
            compression_level=1,
            row_group_size=ROW_GROUP_ROWS,
            metadata={_METADATA: json.dumps(facts)},
        )
        replace_file(path, content.getvalue(), PRIVATE)
        return Segment(path, first_ms, last_ms, len(flows), content.tell(), newest_ns)

    @staticmethod
    def open(path: Path) -> Segment:
        first_ms, last_ms = map(int, path.stem.split("-"))
        try:
            with path.open("rb") as file:
                facts = json.loads(pl.read_parquet_metadata(file)[_METADATA])
            check_version(path, facts["format_version"], FORMAT_VERSION, SettingsError)
            size = path.stat().st_size
            return Segment(path, first_ms, last_ms, facts["rows"], size, facts["newest_ns"])
        except (pl.exceptions.PolarsError, ValueError, KeyError):
            raise DamagedError(f"{path} is damaged") from None

    def read(self) -> pl.DataFrame:
        try:
            return pl.read_parquet(self.path.read_bytes())
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, FileNotFoundError):
            raise DamagedError(f"{self.path} is damaged") from None

    def covers(self, other: Segment) -> bool:
        return self.first_ms <= other.first_ms and other.last_ms <= self.last_ms


def next_merge(segments: Sequence[Segment], now_ms: int, max_bytes: int) -> list[Segment]:
    """Neighbours that are due to become one file of about `max_bytes` at most, if any are."""
    for span in MERGE_SPANS_MS:
        for period, group in groupby(segments, lambda segment: segment.first_ms // span):  # noqa: B023
            runs = list(_runs(group, max_bytes))
            due = runs if period < now_ms // span else runs[:-1]
            if run := next((run for run in due if len(run) > 1), None):
                return run
    return []


def _runs(segments: Iterator[Segment], max_bytes: int) -> Iterator[list[Segment]]:
    run: list[Segment] = []
    filled = 0.0
    for segment in segments:
        share = max(segment.rows / MAX_ROWS, segment.size / max_bytes)
        if share > LARGE_SHARE and segment.first_ms < segment.last_ms:
            share = 1  # merged and large, so it is not worth writing again
        if run and filled + share > 1:
            yield run
            run, filled = [], 0
        run.append(segment)
        filled += share
    yield run


def largest_burst(segments: Sequence[Segment], max_bytes: int) -> Segment | None:
    """The file that is furthest above the usual rate, if bursts hold more than their share."""
    start_ns = segments[0].newest_ns
    first_day = [one for one in segments[1:] if 0 < one.newest_ns - start_ns <= DAY_NS]
    usual = first_day and sum(one.size for one in first_day) / (first_day[-1].newest_ns - start_ns)
    rate = max(max_bytes / (MIN_DAYS_TO_FILL * DAY_NS), BURST_FACTOR * (usual or 0))
    excess = {
        segment: max(segment.size - rate * max(segment.newest_ns - before.newest_ns, 0), 0)
        for before, segment in pairwise(segments)
    }
    if sum(excess.values()) > MAX_BURST_SHARE * max_bytes:
        return max(excess, key=excess.__getitem__)
    return None
