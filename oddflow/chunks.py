"""Reading a file or a pipe in large pieces, without ever being stuck in a read."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import tee
from pathlib import Path

from oddflow.prefetch import Prefetch

STDIN = Path("-")
# A pipe gives a little at a time. This is how long a piece waits to grow.
GATHER_SECONDS = 0.05

_peeked: dict[Path, Iterator[bytes]] = {}  # a pipe can be opened and read only once


def display_name(path: Path) -> str:
    name = "standard input" if path == STDIN else str(path)
    return name if name.isprintable() else ascii(name)


def peek(path: Path, size: int) -> Iterator[bytes]:
    """The first pieces of a pipe, which the next `read_chunks` of it gives again."""
    ahead, _peeked[path] = tee(_reads(path, size))
    return ahead


def read_chunks(
    path: Path, size: int, stop: threading.Event | None = None, silences: bool = False
) -> Iterator[bytes]:
    """Pieces of about `size` bytes, or what a pipe had, until the end or until `stop` is set.

    With `silences`, a pipe that has nothing gives an empty piece now and then.
    """
    source = _peeked.pop(path) if path in _peeked else _reads(path, size)
    with closing(Prefetch(source)) as reads:
        last = False
        while not reads.ended and not last:
            last = stop is not None and stop.is_set()  # one more round takes what is already read
            parts: list[bytes] = []
            gathered, deadline = 0, time.monotonic() + GATHER_SECONDS
            while gathered < size and (left := deadline - time.monotonic()) > 0:
                if (part := reads.poll(left)) is None:
                    break
                parts.append(part)
                gathered += len(part)
            if parts or silences:
                yield b"".join(parts)
        if reads.error:
            raise reads.error


def _reads(path: Path, size: int) -> Iterator[bytes]:
    # Unbuffered, so that a read which is blocked at exit holds no lock that Python needs.
    piped = path == STDIN
    with open(sys.stdin.fileno() if piped else path, "rb", buffering=0, closefd=not piped) as file:
        while part := file.read(size):
            yield part
