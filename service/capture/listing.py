"""The captures that a folder holds now."""

from __future__ import annotations

import os
import stat
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from oddflow.chunks import display_name
from oddflow.service.capture.capture_file import UNREADABLE, CaptureFile
from oddflow.service.runtime import log

# A file that goes during a look may have a compressed successor which that look missed.
LOOKS = 3


class Found(NamedTuple):
    first_ns: int
    path: Path
    key: str
    compressed: bool
    inode: int
    size: int


class Listing:
    def __init__(self, folder: Path, max_record_bytes: int) -> None:
        self._folder = folder
        self._limit = max_record_bytes
        self._known: dict[str, tuple[tuple[int, ...], Found | None]] = {}  # by path
        self._strays: set[str] = set()

    def captures(self) -> dict[str, Found]:
        """By key, oldest first. Raises OSError if the folder is away."""
        for _ in range(LOOKS):
            if self._look():
                break
        found = [found for _, found in self._known.values() if found]
        # Of a file and its compressed copy, which may be half written, the plain one stands.
        found.sort(key=lambda file: (file.first_ns, not file.compressed, file.size))
        return {file.key: file for file in found}

    def _look(self) -> bool:
        """Whether every file stayed while it was looked at."""
        os.scandir(self._folder).close()
        known, steady = {}, True
        for folder, folders, names in os.walk(self._folder):
            folders[:] = _visible(folders)
            for path in (f"{folder}{os.sep}{name}" for name in _visible(names)):
                try:
                    known[path] = self._recognise(path)
                except FileNotFoundError:
                    steady = False
                except OSError:  # a loop of links, or a folder that may be listed but not entered
                    continue
        self._known = known
        self._strays &= known.keys()
        return steady

    def _recognise(self, path: str) -> tuple[tuple[int, ...], Found | None]:
        status = os.stat(path)  # noqa: PTH116, as a Path for each of thousands of files is slow
        signature = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if (known := self._known.get(path)) and known[0] == signature:
            return known
        if not stat.S_ISREG(status.st_mode):
            return signature, None
        try:
            with closing(CaptureFile(Path(path), self._limit)) as file:
                about = file.first_ns, file.path, file.key, file.compressed, file.inode
                return signature, Found(*about, status.st_size) if file.key else None
        except FileNotFoundError:
            raise
        except UNREADABLE as error:
            if path not in self._strays:
                log.warning("%s is left out: %s", display_name(Path(path)), error)
                self._strays.add(path)
            return signature, None


def _visible(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]
