"""Alerts as lines of a file."""

import os
from contextlib import suppress
from pathlib import Path

from oddflow.output import Record, json_lines

MODE = 0o640  # a log shipper may be in our group


class EveFile:
    kind = "eve"
    address = ""  # there is only one, so waiting alerts follow it to a new path

    def __init__(self, path: Path) -> None:
        self._path = path
        self.place = str(path)

    @property
    def has_reader(self) -> bool:
        """Whether it is a pipe or a terminal, where a write waits for whoever reads."""
        with suppress(OSError):
            return self._path.is_fifo() or self._path.is_char_device()
        return False

    def deliver(self, event: Record) -> None:
        self.append(json_lines([event]))

    def append(self, line: bytes) -> None:
        """The whole line, or none of it if the disk is full."""
        # Opened each time, so that logrotate needs no signal.
        with open(self._path, "ab", buffering=0, opener=_with_mode) as file:
            regular, written = self._path.is_file(), 0  # it may be /dev/stdout
            try:
                while written < len(line):
                    written += file.write(line[written:])
                if regular:
                    os.fsync(file.fileno())
            except OSError:
                if regular and written:
                    file.truncate(file.tell() - written)
                raise


def _with_mode(path: str, flags: int) -> int:
    """A new file gets its mode whatever the umask. One that exists keeps its own."""
    try:
        descriptor = os.open(path, flags | os.O_EXCL, MODE)
    except FileExistsError:
        return os.open(path, flags, MODE)
    with suppress(OSError):  # some file systems have no modes
        Path(path).chmod(MODE)
    return descriptor
