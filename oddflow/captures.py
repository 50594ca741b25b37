"""Captures in files, in folders and on standard input -> flow heads."""

import re
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from oddflow.chunks import STDIN, display_name, read_chunks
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


def _start_ns(path: Path, options: TrafficOptions) -> int:
    """The time of a file's first packet, or 0 if it has none."""
    stream = FlowStream(options)
    with _naming(path):
        for chunk in read_chunks(path, PEEK_BYTES):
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
        self.options = options
        self._stream = FlowStream(options)
        self._notes: list[str] = []
        self.files: list[Path] = []
        for path in map(Path, paths):
            with _naming(path):
                is_folder = path != STDIN and stat.S_ISDIR(path.stat().st_mode)
            self.files += self._captures_in(path) if is_folder else [path]

    def __iter__(self) -> Iterator[Heads]:
        return self.read()

    def read(
        self,
        stop: threading.Event | None = None,
        on_progress: Callable[[Summary], None] = lambda _: None,
    ) -> Iterator[Heads]:
        """`stop` ends even a silent pipe. After it, or a fault, the open flows still come out."""
        stream = self._stream = FlowStream(self.options)
        failure = None
        try:
            for path in self.files:
                with _naming(path):
                    for chunk in read_chunks(path, READ_BYTES, stop):
                        yield from stream.feed(chunk)
                        on_progress(stream.summary())
                    stream.end_file(display_name(path))
                if stop and stop.is_set():
                    break
        except (CaptureError, LimitError) as error:
            failure = error
        yield from stream.finish()
        on_progress(stream.summary())
        if failure:
            raise failure

    def summary(self) -> Summary:
        summary = self._stream.summary()
        return replace(summary, notes=(*self._notes, *summary.notes))

    def _captures_in(self, folder: Path) -> list[Path]:
        starts: dict[Path, int] = {}
        strays: list[str] = []
        for path in sorted(_visible_files(folder), key=_natural):
            try:
                starts[path] = _start_ns(path, self.options)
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
