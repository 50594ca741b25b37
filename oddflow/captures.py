"""Captures in files, in folders, in uploads and on standard input -> flow heads and records."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from oddflow.chunks import (
    STDIN,
    File,
    Upload,
    display_name,
    is_pipe,
    naming,
    peek,
    read_chunks,
    visible_files,
)
from oddflow.errors import CaptureError, LimitError, OddflowError
from oddflow.traffic.compression import Unpacker, unpack
from oddflow.traffic.formats import NEEDS_PACKETS, is_log
from oddflow.traffic.framing import CaptureParser, Frames, is_capture
from oddflow.traffic.heads import Heads
from oddflow.traffic.merging import MAX_OPEN_FILES, Cursor, horizon, merge_times, take_merged
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream, Summary

if TYPE_CHECKING:
    import polars as pl

READ_BYTES = 1 << 19  # from a pipe
FILE_READ_BYTES = 1 << 21  # fits the CPU's cache, and is enough packets to pay for Python's calls
PEEK_BYTES = 1 << 12
BATCH_RECORDS = 4096  # a frame of fewer costs about as much to make
PROGRESS_SECONDS = 0.05
MAX_NOTES = 100
MAX_NAMED = 5  # of the files that a folder has and that are left out

Input = str | File
# Takes the fault of one file, which then costs only the rest of that file.
OnDamage = Callable[[OddflowError], None]


def content_of(file: File) -> str:
    """Gives "capture", "log" or "other". A pipe is waited for."""
    start = b""
    with naming(file), suppress(CaptureError, LimitError):  # its reader reports damage
        for piece in unpack(peek(file, PEEK_BYTES), Unpacker(1 << 40)):
            start += piece
            if len(start) >= PEEK_BYTES or (start and is_capture(start)):
                break
    return "capture" if is_capture(start) else "log" if is_log(start) else "other"


@dataclass
class Listing:
    """The files that some inputs stand for. A folder's captures go before its logs."""

    files: list[File] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, inputs: Sequence[Input], with_logs: bool = False) -> Listing:
        listing = cls()
        for file in (each if isinstance(each, Upload) else Path(each) for each in inputs):
            if isinstance(file, Upload) or file == STDIN:
                listing.files.append(file)
                continue
            with naming(file):
                file.stat()
            listing.files += listing._in_folder(file, with_logs) if file.is_dir() else [file]
        return listing

    def _in_folder(self, folder: Path, with_logs: bool) -> list[Path]:
        def fail(error: OSError) -> None:
            with naming(Path(error.filename)):
                raise error

        sizes = {Path(path): status.st_size for path, status in visible_files(folder, fail)}
        content = {path: content_of(path) for path in sorted(sizes, key=_natural) if sizes[path]}
        name, kinds = display_name(folder), set(content.values())
        wanted = "log" if with_logs and "log" in kinds and not _has_packets(content) else "capture"
        if kinds and wanted not in kinds:
            what = "a capture or a log" if with_logs else "a capture"
            why = NEEDS_PACKETS if "log" in kinds else f"no file in this folder is {what}"
            raise CaptureError(f"{name}: {why}")
        others = [path.relative_to(folder) for path, kind in content.items() if kind != wanted]
        if others:
            names = ", ".join(map(display_name, others[:MAX_NAMED]))
            more = f" and {len(others) - MAX_NAMED} more" if len(others) > MAX_NAMED else ""
            self.notes.append(f"{name}: left out what is no {wanted}: {names}{more}")
        elif not sizes:
            self.notes.append(f"{name} has no files")
        return [path for path, kind in content.items() if kind == wanted]


def _has_packets(content: dict[Path, str]) -> bool:
    """An empty log that was compressed passes for an empty capture."""
    captures = (path for path, kind in content.items() if kind == "capture")
    return any(_start_ns(path, TrafficOptions()) is not None for path in captures)


def _natural(path: Path) -> list[str | int]:
    """Sorts capture2 before capture10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _start_ns(file: File, options: TrafficOptions) -> int | None:
    """The time of a file's first packet. None if it has none that can be read."""
    parser = CaptureParser(options)
    with naming(file), suppress(CaptureError, LimitError):  # its reader reports that
        for chunk in peek(file, PEEK_BYTES):
            for _, frames in parser.feed(chunk):
                return int(merge_times(frames)[0])
    return None


class _OpenFile(Cursor):
    def __init__(self, batches: Iterator[Frames]) -> None:
        super().__init__()
        self._batches = batches

    def read(self) -> Frames | None:
        return next(self._batches, None)


class CaptureReader:
    """Reads captures as one stream: flows continue from file to file.

    Files are read in the order of their first packets, and those that overlap are merged by time.
    A pipe is read by itself, at its place among the inputs. `files` has them all, in that order.
    """

    def __init__(
        self, paths: Sequence[Input], options: TrafficOptions, on_damage: OnDamage | None = None
    ) -> None:
        self.options = options
        self._on_damage = on_damage
        self._stream = FlowStream(options)
        listing = Listing.of(paths)
        self._listing_notes, self._notes = listing.notes, list[str]()
        self._caught_up = False  # with a pipe, which may now be silent for long
        self._groups: list[list[tuple[int, File]]] = []
        for piped, group in groupby(listing.files, is_pipe):
            if len(files := list(group)) == 1 or piped:
                self._groups += [[(0, file)] for file in files]
            else:
                starts = [(_start_ns(file, options) or 0, file) for file in files]
                self._groups.append(sorted(starts, key=lambda pair: pair[0]))
        self.files = [file for group in self._groups for _, file in group]
        self.paths = [file for file in self.files if isinstance(file, Path)]  # no uploads

    def __iter__(self) -> Iterator[Heads]:
        return self.read()

    def read(
        self,
        stop: threading.Event | None = None,
        on_progress: Callable[[Summary], None] = lambda _: None,
    ) -> Iterator[Heads]:
        """`stop` ends even a silent pipe. After it, or a fault, the open flows still come out."""
        return (heads for heads in self.steps(stop, on_progress) if heads is not None)

    def steps(
        self,
        stop: threading.Event | None = None,
        on_progress: Callable[[Summary], None] = lambda _: None,
    ) -> Iterator[Heads | None]:
        """As `read`, with a None after each piece of the input: the time to `take_records`."""
        stream = self._stream = FlowStream(self.options)
        failure, self._caught_up, progress_due = None, False, 0.0
        try:
            for data, frames in self.frames(stop):
                yield from stream.feed_frames(data, frames)
                if self._caught_up or time.monotonic() > progress_due:
                    on_progress(stream.summary())
                    progress_due = time.monotonic() + PROGRESS_SECONDS
                yield None
        except (CaptureError, LimitError) as error:
            failure = error
        yield from stream.finish()
        self._caught_up = True
        on_progress(stream.summary())
        yield None
        if failure:
            raise failure

    def take_records(self) -> pl.DataFrame:
        """The flow records that were made since the last call, with `options.records`."""
        return self._stream.take_records()

    @property
    def records_due(self) -> bool:
        """Whether the records that wait are worth a batch, or may have long to wait for more."""
        return self._stream.records_waiting >= (1 if self._caught_up else BATCH_RECORDS)

    def summary(self) -> Summary:
        summary = self._stream.summary()
        return replace(summary, notes=(*self._listing_notes, *self._notes, *summary.notes))

    def frames(self, stop: threading.Event | None = None) -> Iterator[Frames]:
        self._notes = []
        for group in self._groups:
            waiting, cursors = deque(group), list[Cursor]()
            while (cursors := [cursor for cursor in cursors if cursor.ready()]) or waiting:
                if stop and stop.is_set():
                    waiting.clear()
                due = waiting and (not cursors or waiting[0][0] <= horizon(cursors))
                if due and len(cursors) < MAX_OPEN_FILES:
                    cursors.append(_OpenFile(self._frames_of(waiting.popleft()[1], stop)))
                elif cursors:
                    if due:
                        self._note(f"Over {MAX_OPEN_FILES} files overlap, so some are read late")
                    yield take_merged(cursors)

    def _frames_of(self, file: File, stop: threading.Event | None) -> Iterator[Frames]:
        parser, size, piped = CaptureParser(self.options), 0, is_pipe(file)
        try:
            with naming(file):
                for chunk in read_chunks(file, READ_BYTES if piped else FILE_READ_BYTES, stop):
                    size += len(chunk)
                    self._caught_up = piped and len(chunk) < READ_BYTES
                    yield from parser.feed(chunk)
                if stop and stop.is_set():
                    return
                if note := parser.end_file():
                    self._note(f"{display_name(file)} is {note}")
                if self._on_damage and not size:
                    raise CaptureError("it is empty")
        except (CaptureError, LimitError) as error:
            if self._on_damage is None:
                raise
            self._on_damage(error)

    def _note(self, text: str) -> None:
        if len(self._notes) < MAX_NOTES and text not in self._notes:
            self._notes.append(text)
