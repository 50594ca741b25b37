"""Files, folders, pipes and uploads, read in large pieces without ever being stuck in a read."""

from __future__ import annotations

import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import takewhile, tee
from pathlib import Path

from oddflow.errors import CaptureError, LimitError
from oddflow.prefetch import Prefetch

STDIN = Path("-")
# A pipe gives a little at a time. This is how long a piece waits to grow.
GATHER_SECONDS = 0.05
PIPE_BYTES = 1 << 19

_peeked: dict[File, Iterator[bytes]] = {}  # a pipe can be opened and read only once


@dataclass(frozen=True)
class Upload:
    """A file that has no path. Each call of `chunks` gives it from its start."""

    name: str
    chunks: Callable[[], Iterable[bytes]]

    def __str__(self) -> str:
        return self.name


File = Path | Upload


def display_name(file: File) -> str:
    name = "standard input" if file == STDIN else str(file)
    return name if name.isprintable() else ascii(name)


@contextmanager
def naming(file: File) -> Iterator[None]:
    """Errors get the name of the file."""
    try:
        yield
    except (CaptureError, LimitError) as error:
        raise type(error)(f"{display_name(file)}: {error}") from None
    except OSError as error:
        raise CaptureError(f"{display_name(file)}: {error.strerror or error}") from None


def is_pipe(file: File) -> bool:
    """Whether it can be read only once."""
    return isinstance(file, Path) and (file == STDIN or not file.is_file())


def visible_files(
    folder: str | Path, on_error: Callable[[OSError], None]
) -> Iterator[tuple[str, os.stat_result]]:
    """The files in a folder and below it, but for hidden ones and those in linked folders."""
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (f"{parent}{os.sep}{name}" for name in names if not name.startswith(".")):
            try:
                status = os.stat(path)  # noqa: PTH116, as a Path for each of thousands is slow
            except OSError as error:
                if not os.path.islink(path):  # noqa: PTH114
                    on_error(error)
                continue
            if stat.S_ISREG(status.st_mode):
                yield path, status


def peek(file: File, size: int) -> Iterator[bytes]:
    """The first pieces of a file. The next `read_chunks` of it gives them again, even of a pipe."""
    if isinstance(file, Upload) or not is_pipe(file):
        return _reads(file, size)
    # Later reads of a pipe keep the size of the first.
    ahead, _peeked[file] = tee(_peeked.get(file) or _reads(file, max(size, PIPE_BYTES)))
    return ahead


def read_chunks(
    file: File, size: int, stop: threading.Event | None = None, silences: bool = False
) -> Iterator[bytes]:
    """Pieces of about `size` bytes, or what a pipe had, until the end or until `stop` is set.

    With `silences`, a pipe that has nothing gives an empty piece now and then.
    """
    if isinstance(file, Path) and not is_pipe(file):
        # It is never silent, and the system reads ahead. A thread would only cool the CPU's cache.
        yield from takewhile(lambda _: not (stop and stop.is_set()), _reads(file, size))
        return
    source = _peeked.pop(file) if file in _peeked else _reads(file, size)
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


def _reads(path: File, size: int) -> Iterator[bytes]:
    if isinstance(path, Upload):
        yield from path.chunks()
        return
    # Unbuffered, so that a read which is blocked at exit holds no lock that Python needs.
    piped = path == STDIN
    with open(sys.stdin.fileno() if piped else path, "rb", buffering=0, closefd=not piped) as file:
        while part := file.read(size):
            yield part
