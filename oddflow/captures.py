"""Captures in files, in folders and on standard input -> flow heads."""

import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from oddflow.chunks import STDIN, display_name
from oddflow.errors import CaptureError, LimitError
from oddflow.traffic.framing import NotACaptureError
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream, Summary

READ_BYTES = 1 << 19  # fits the CPU's cache
PEEK_BYTES = 1 << 12
STRAYS_NAMED = 5


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (CaptureError, LimitError) as error:
        raise type(error)(f"{display_name(path)}: {error}") from None
    except OSError as error:
        raise CaptureError(f"{display_name(path)}: {error.strerror or error}") from None


def _chunks(path: Path, size: int) -> Iterator[memoryview]:
    """Each is valid until the next. A pipe gives what it has, without waiting for more."""
    buffer = memoryview(bytearray(size))
    with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
        while count := cast(BufferedIOBase, file).readinto1(buffer):
            yield buffer[:count]


def _start_ns(path: Path, options: TrafficOptions) -> int:
    """The time of a file's first packet, or 0 if it has none."""
    stream = FlowStream(options)
    with _naming(path):
        for chunk in _chunks(path, PEEK_BYTES):
            list(stream.feed(chunk))
            if stream.first_ns is not None:
                return stream.first_ns
        stream.end_file()
    return 0


def _natural(path: Path) -> list[str | int]:
    """Sorts capture2 before capture10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


class CaptureReader:
    """Reads the paths in the order given, as one stream: flows continue from file to file.

    A folder stands for the captures in it and below it, in the order of their first packets.
    `files` has them all, in the order in which they are read.
    """

    def __init__(self, paths: Sequence[str | Path], options: TrafficOptions) -> None:
        self._options = options
        self._stream = FlowStream(options)
        self._notes: list[str] = []
        self.files: list[Path] = []
        for path in map(Path, paths):
            with _naming(path):
                is_folder = path != STDIN and stat.S_ISDIR(path.stat().st_mode)
            self.files += self._captures_in(path) if is_folder else [path]

    def __iter__(self) -> Iterator[Heads]:
        stream = self._stream = FlowStream(self._options)
        try:
            for path in self.files:
                with _naming(path):
                    for chunk in _chunks(path, READ_BYTES):
                        yield from stream.feed(chunk)
                    stream.end_file(display_name(path))
        except (CaptureError, LimitError):
            yield from stream.finish()  # the flows before the fault are sound
            raise
        yield from stream.finish()

    def summary(self) -> Summary:
        summary = self._stream.summary()
        return replace(summary, notes=(*self._notes, *summary.notes))

    def _captures_in(self, folder: Path) -> list[Path]:
        starts: dict[Path, int] = {}
        strays: list[str] = []
        for path in sorted(_visible_files(folder), key=_natural):
            try:
                starts[path] = _start_ns(path, self._options)
            except NotACaptureError:
                strays.append(display_name(path.relative_to(folder)))
        if strays and not starts:
            raise CaptureError(f"{display_name(folder)}: no file in this folder is a capture")
        if strays:
            names = ", ".join(strays[:STRAYS_NAMED])
            more = f" and {len(strays) - STRAYS_NAMED} more" if len(strays) > STRAYS_NAMED else ""
            self._notes.append(
                f"{display_name(folder)}: left out what is no capture: {names}{more}"
            )
        elif not starts:
            self._notes.append(f"{display_name(folder)} has no files")
        return sorted(starts, key=starts.__getitem__)


def _visible_files(folder: Path) -> Iterator[Path]:
    with _naming(folder):
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    for path in paths:
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _visible_files(path)
