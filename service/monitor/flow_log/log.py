"""Writing the flow log, and keeping it within its limits."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import polars as pl

from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.flow_log import rows
from oddflow.service.monitor.flow_log.options import FlowLogOptions
from oddflow.service.monitor.flow_log.segments import NAME, Segment, largest_burst, next_merge
from oddflow.service.runtime import log, repeating
from oddflow.service.state import DamagedError, counting_errors

FOLDER = "flows"
FLUSH_SECONDS = 2.0
MAX_WAITING_ROWS = 1_500_000
# Left free on the disk for the alerts, or a tenth of a disk that is smaller.
MAX_RESERVE_BYTES = 1 << 30
# The log gives way a file at a time, so no file is more than this share of it.
MAX_SEGMENT_SHARE = 1 / 16

T = TypeVar("T")


class FlowLog:
    """Any thread may call this. Adding never blocks or fails: what cannot be kept is counted."""

    def __init__(
        self,
        state: Path,
        metrics: Metrics,
        options: FlowLogOptions,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.folder = state / FOLDER
        self._clock = clock
        self._max_ms = options.flow_log_days * 86_400_000
        self._max_bytes = options.flow_log_mib << 20
        self._lock = threading.Lock()  # for the waiting batches and the list of segments
        self._reading = threading.Lock()  # no file is deleted while this is held
        self._segments: list[Segment] = []  # oldest first
        self._unreadable: set[Segment] = set()
        self._scores: list[ScoredBatch] = []
        self._records: list[RecordBatch] = []
        self._waiting = 0
        self._joiner = rows.Joiner()
        self._written_ms = 0
        self.flushed_at = 0.0  # what was added before this monotonic time is written, or counted
        self._counting_errors = counting_errors(metrics, "flow_log")
        self._dropped = metrics.counter("flow_log_dropped", "Rows that were not kept.", "reason")
        for reason in ("overload", "disk", "flood"):
            self._dropped.labels(reason)
        metrics.gauge("flow_log_bytes", "The flow log's size.").set_function(self._size)

    def add_scores(self, batch: ScoredBatch) -> None:
        with self._lock:
            if self._admit(batch.origin, len(batch.results)):
                self._scores.append(batch)

    def add_records(self, batch: RecordBatch) -> None:
        with self._lock:
            if self._admit(batch.origin, len(batch.records)):
                self._records.append(batch)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.open()
        try:
            with (
                repeating("writing the flow log", self.flush, FLUSH_SECONDS),
                repeating("compacting the flow log", self.compact, FLUSH_SECONDS),
            ):
                yield
        finally:
            with suppress(OSError):  # it is counted
                self.flush(last=True)
            self._segments = []

    def read(self, query: Callable[[list[Segment]], T]) -> T:
        """`query` gets the files, newest first. One runs at a time, which bounds their memory."""
        with self._reading:
            segments = [one for one in reversed(self._segments) if one not in self._unreadable]
            with suppress(DamagedError):
                return query(segments)
            for segment in segments:
                try:
                    query([segment])
                except DamagedError as error:
                    log.warning("searches leave out %s: %s", segment.path, error)
                    self._unreadable.add(segment)
            return query([one for one in segments if one not in self._unreadable])

    def open(self) -> None:
        """Takes up the folder's files, and deletes what a crash left of a write or a merge."""
        found = []
        for path in self.folder.glob("*.parquet*"):
            if path.name.startswith("."):
                path.unlink()
            elif NAME.fullmatch(path.name):
                try:
                    found.append(Segment.open(path))
                except DamagedError as error:
                    log.warning("%s, so the flow log deletes it", error)
                    path.unlink()
        kept: list[Segment] = []
        for segment in sorted(found, key=lambda segment: (segment.first_ms, -segment.last_ms)):
            if kept and kept[-1].covers(segment):
                segment.path.unlink()
            else:
                kept.append(segment)
        self._segments, self._written_ms = kept, kept[-1].last_ms if kept else 0

    def flush(self, last: bool = False) -> None:
        """Writes the waiting batches as one new file."""
        with self._lock:
            scores, records, now = self._scores, self._records, time.monotonic()
            self._scores, self._records, self._waiting = [], [], 0
        try:
            self._append(self._joiner.join(scores, records, last))
        finally:
            self.flushed_at = now

    def compact(self) -> None:
        """Deletes what is past a limit, and merges small files."""
        while self._segments:
            segments, now_ms, limit = self._segments, self._now_ms(), self._limit()
            if expired := [old for old in segments if old.last_ms < now_ms - self._max_ms]:
                self._replace(expired)
            elif self._size() > limit:
                if burst := largest_burst(segments, limit):
                    self._halve(burst)
                else:
                    self._replace(segments[:1])
            elif run := next_merge(segments, now_ms, int(MAX_SEGMENT_SHARE * limit)):
                self._rewrite(run, rows.merged)
            else:
                return

    def _admit(self, origin: Origin, count: int) -> bool:
        if origin is Origin.UPLOAD or not self._max_bytes or not count:
            return False
        if self._waiting > MAX_WAITING_ROWS:
            self._dropped.labels("overload").inc(count)
            return False
        self._waiting += count
        return True

    def _append(self, flows: pl.DataFrame) -> None:
        if flows.is_empty():
            return
        self._written_ms = now_ms = max(self._now_ms(), self._written_ms + 1)
        try:
            self._replace([], self._write(now_ms, now_ms, flows))
        except OSError:
            self._dropped.labels("disk").inc(len(flows))
            raise

    def _halve(self, burst: Segment) -> None:
        keep = burst.rows // 2
        try:
            if keep:
                self._rewrite([burst], lambda flows: rows.thinned(flows, keep))
        except OSError:  # a full disk has no room for the thinner copy
            keep = 0
        if not keep:
            self._replace([burst])
        self._dropped.labels("flood").inc(burst.rows - keep)

    def _rewrite(self, run: list[Segment], change: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        frames = []
        for segment in run:
            try:
                frames.append(segment.read())
            except DamagedError as error:
                log.warning("%s, so the flow log deletes it", error)
                return self._replace([segment])
        flows = change(pl.concat(frames))
        return self._replace(run, self._write(run[0].first_ms, run[-1].last_ms, flows))

    def _write(self, first_ms: int, last_ms: int, flows: pl.DataFrame) -> Segment:
        with self._counting_errors:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            return Segment.write(self.folder, first_ms, last_ms, flows)

    def _replace(self, old: Sequence[Segment], *new: Segment) -> None:
        with self._lock:
            kept = {*self._segments} - {*old} | {*new}
            self._segments = sorted(kept, key=lambda segment: segment.first_ms)
        if paths := {segment.path for segment in old} - {segment.path for segment in new}:
            with self._reading:
                for path in paths:
                    path.unlink(missing_ok=True)

    def _limit(self) -> int:
        disk = shutil.disk_usage(self.folder.parent)
        room = self._size() + disk.free - min(MAX_RESERVE_BYTES, disk.total // 10)
        return max(min(self._max_bytes, room), 0)

    def _size(self) -> int:
        return sum(segment.size for segment in self._segments)

    def _now_ms(self) -> int:
        return int(self._clock() * 1000)
