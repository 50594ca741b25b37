"""A capture file that may still grow, be filled in where it has zeros, or be overwritten."""

from __future__ import annotations

import hashlib
import os
import time
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

from oddflow.captures import PEEK_BYTES, READ_BYTES
from oddflow.errors import CaptureError, LimitError
from oddflow.service.capture.position import Place
from oddflow.traffic.compression import is_compressed
from oddflow.traffic.framing import CaptureParser, Frames
from oddflow.traffic.merging import Cursor
from oddflow.traffic.options import TrafficOptions

GROWING_SECONDS = 2.0  # a file that was written so lately is taken to have a writer
CHECKED_BYTES = 96  # of a packet, for its checksum


def version_of(status: os.stat_result) -> str:
    """Holds when a file is renamed, and changes when it is written."""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"


def age_of(status: os.stat_result) -> float:
    return abs(time.time() - status.st_mtime)


def is_growing(status: os.stat_result) -> bool:
    return age_of(status) < GROWING_SECONDS


class CaptureFile(Cursor):
    """Its `key` comes from its first packet, so it holds under any name and compression.

    Making or reading one may raise OSError. Damage only sets `error`.
    """

    def __init__(self, path: Path, options: TrafficOptions) -> None:
        self.path = path
        self.key, self.first_ns = "", 0  # if it has no packet yet
        self.overwritten = False
        self.has_more = False  # on disk, as of the last read
        self._options = options
        self._file = path.open("rb", buffering=0)
        self._start = b""  # as far as the first packet
        self.rewind()
        try:
            self.status = os.fstat(self._file.fileno())
            self.ready()
        except OSError:
            self.close()
            raise
        if self.batch:
            data, frames = self.batch
            self.first_ns, at, captured = frames[0][["time_ns", "at", "captured"]].tolist()
            first = b"%d %b" % (self.first_ns, data[at : at + captured].tobytes())
            self.key = hashlib.blake2b(first, digest_size=12).hexdigest()

    @property
    def compressed(self) -> bool:
        return is_compressed(self._start)

    def close(self) -> None:
        self._file.close()

    def rewind(self) -> None:
        super().__init__()
        self.error: Exception | None = None  # which has cost the rest of the file
        self.finished = False  # this version of it holds nothing more
        self.checksums: list[int] = []
        self.last_checksum = self.last_ns = self._offset = 0
        self._parser = CaptureParser(self._options)
        self._batches: Iterator[Frames] = iter(())

    def read(self) -> Frames | None:
        try:
            while (batch := next(self._batches, None)) is None and (chunk := self._new_bytes()):
                self._batches = self._parser.feed(chunk)
        except (CaptureError, LimitError) as error:
            self.error, batch = error, None
        return batch

    def take(self, count: int | None = None) -> Frames:
        before = self.packets
        data, frames = super().take(count)

        def checksum(number: int) -> int:
            time_ns, at, size = frames[number - before - 1][["time_ns", "at", "captured"]].tolist()
            return zlib.crc32(data[at : at + min(size, CHECKED_BYTES)].data, time_ns + size)

        while (number := 1 << len(self.checksums)) <= self.packets:
            self.checksums.append(checksum(number))
        self.last_checksum, self.last_ns = checksum(self.packets), int(frames["time_ns"][-1])
        return data, frames

    def skip_to(self, place: Place) -> Generator[None, None, bool]:
        """A batch at a time. Returns whether it has the packets of the place, as far as it goes."""
        while self.packets < place.packets and self.ready():
            self.take(place.packets - self.packets)
            if any(a != b for a, b in zip(self.checksums, place.checksums, strict=False)):
                return False
            yield
        return self.packets < place.packets or place.last_checksum in (None, self.last_checksum)

    def _new_bytes(self) -> bytes:
        descriptor, before = self._file.fileno(), version_of(self.status)
        self.status = os.fstat(descriptor)
        if self.overwritten or (self.finished and version_of(self.status) == before):
            return b""
        growing = is_growing(self.status)
        size = 0 if self.error else READ_BYTES if self._offset else PEEK_BYTES
        chunk = os.pread(descriptor, size, self._offset)
        # `tcpdump -W` writes its next capture into the same file.
        start = os.pread(descriptor, len(self._start), 0)
        if self.status.st_size < self._offset or start != self._start:
            self.overwritten = True
            return b""
        written = chunk.rstrip(b"\0") or self._written_zeros(chunk, growing)
        self.has_more = bool(written) and self._offset + len(chunk) < self.status.st_size
        self.finished = not written and not growing
        if not self.key:
            self._start = (self._start + written)[:READ_BYTES]
        self._offset += len(written)
        return written

    def _written_zeros(self, zeros: bytes, growing: bool) -> bytes:
        """Zeros with nothing after them may be room that the writer has yet to fill."""
        if self.compressed:  # its trailer may end in a few
            return zeros if len(zeros) < PEEK_BYTES else b""
        missing = self._parser.missing_zeros
        ends_file = self._offset + missing == self.status.st_size
        return zeros[:missing] if ends_file or not growing else b""
