"""Captures and logs, told apart by their content -> flow heads and flow records."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from oddflow.captures import MAX_NOTES, CaptureReader, Input, Listing, content_of
from oddflow.errors import CaptureError, OddflowError
from oddflow.logs.reader import LogReader
from oddflow.records import SCHEMA
from oddflow.traffic.formats import NOT_A_CAPTURE, NotACaptureError
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import Summary

Batch = tuple[Heads, pl.DataFrame]


class InputReader:
    """Reads files, folders, uploads and `-` as one stream. Making one waits for a pipe's start.

    Either half of a batch may be empty. Logs have no heads. With `skip_damaged`, a fault in a
    file costs only the rest of it and gives a note, unless nothing at all could be read.
    """

    def __init__(
        self, inputs: Sequence[Input], options: TrafficOptions, skip_damaged: bool = False
    ) -> None:
        listing = Listing.of(inputs, with_logs=True)
        is_log = {file: content_of(file) == "log" for file in listing.files}
        captures = [file for file in listing.files if not is_log[file]]
        logs = [file for file in listing.files if is_log[file]]
        self.has_packets = bool(captures)
        self._notes = listing.notes
        self._faults: list[OddflowError] = []
        on_damage = self._faults.append if skip_damaged else None
        options = replace(options, records=True) if captures else options
        self._captures = CaptureReader(captures, options, on_damage)
        self._logs = LogReader(logs, options, on_damage)

    def __iter__(self) -> Iterator[Batch]:
        return self.read()

    def read(
        self,
        stop: threading.Event | None = None,
        on_progress: Callable[[Summary], None] = lambda _: None,
    ) -> Iterator[Batch]:
        """`stop` ends the input early. What was read by then still comes out."""

        def report(*_: object) -> None:
            on_progress(self.summary())

        self._faults.clear()
        no_heads, no_records = Heads.empty(), SCHEMA.to_frame()
        logs = self._logs.read(stop, report)
        logged = next(logs, None)
        for heads in self._steps(stop, report):
            if heads is not None:
                yield heads, no_records
            if self._captures.records_due:
                records = self._captures.take_records()
                # Flows from logs take their places among those from packets.
                while logged is not None and len(records):
                    until = min(logged["time_ns"][-1], records["time_ns"][-1])
                    (early, logged), (due, records) = _split(logged, until), _split(records, until)
                    yield no_heads, due.merge_sorted(early, "time_ns")
                    logged = logged if len(logged) else next(logs, None)
                if len(records):
                    yield no_heads, records
        if logged is not None:
            yield no_heads, logged
        for records in logs:
            yield no_heads, records
        if self._faults and not (self._captures.summary().packets or self._logs.flows):
            raise _reworded(self._faults[0])

    @property
    def bad_lines(self) -> int:
        return self._logs.bad_lines.count

    def summary(self) -> Summary:
        summary = self._captures.summary()
        faults = (str(_reworded(fault)) for fault in self._faults[:MAX_NOTES])
        notes = *self._notes, *faults, *summary.notes, *self._logs.notes
        return replace(summary, flows=summary.flows + self._logs.flows, notes=notes)

    def _steps(
        self, stop: threading.Event | None, report: Callable[[Summary], None]
    ) -> Iterator[Heads | None]:
        try:
            yield from self._captures.steps(stop, report) if self.has_packets else ()
        except NotACaptureError as error:
            raise _reworded(error) from None


def _reworded(error: OddflowError) -> OddflowError:
    if str(error).endswith(NOT_A_CAPTURE):
        return CaptureError(f"{error}, or a log of Zeek's or Suricata's")
    return error


def _split(records: pl.DataFrame, until: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    count = int(records["time_ns"].search_sorted(until, "right"))
    return records[:count], records[count:]
