"""Uploads and replies wait in temporary files, so that memory does not grow with their size."""

from __future__ import annotations

import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Generic, TypeVar

IN_MEMORY_BYTES = 1 << 20
CHUNK_BYTES = 4 << 20

T = TypeVar("T")


class Spool:
    """Several readers may overlap. The file has no name, and goes with the last reference."""

    def __init__(self, file: IO[bytes] | None = None, name: str | None = None) -> None:
        self.name = name  # as its sender gave it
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

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK_BYTES):
            yield self.read(start, CHUNK_BYTES)


class ObjectSpool(Generic[T]):
    """A list of this process's own objects, kept out of memory."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._places: list[tuple[int, int]] = []

    def append(self, item: T) -> None:
        start, data = self._spool.size, pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        self._spool.append(data)
        self._places.append((start, len(data)))

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(self._spool.read(*place)) for place in self._places)
