"""Uploads and replies wait in temporary files, so that memory does not grow with their size."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO

IN_MEMORY_BYTES = 1 << 20
CHUNK_BYTES = 4 << 20


class Spool:
    """Several readers may overlap. The file has no name, and goes with the last reference."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = self._file.seek(0, os.SEEK_END)
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        with self._lock:
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()  # a full disk must show here
            self.size += len(data)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK_BYTES):
            with self._lock:
                self._file.seek(start)
                chunk = self._file.read(min(CHUNK_BYTES, self.size - start))
            yield chunk
