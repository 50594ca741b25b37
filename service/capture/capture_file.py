"""A capture file that may still grow, be overwritten or be compressed, read as frames."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from oddflow.captures import PEEK_BYTES, READ_BYTES
from oddflow.errors import CaptureError, LimitError
from oddflow.traffic.framing import Framer, Frames

# What `tcpdump -z` is given, by the first bytes of what it writes.
UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
}
UNREADABLE = (OSError, CaptureError, LimitError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


class CaptureFile:
    """Its `key` comes from its first packet, so it holds under any name and compression.

    Making one, and `read`, may raise any of UNREADABLE.
    """

    def __init__(self, path: Path, max_record_bytes: int) -> None:
        self.path = path
        self.key = ""  # if it has no packet yet
        self.first_ns = 0
        self.packets = 0  # that `read` has given
        self.size = 0  # on disk, just before the last read
        self.over = False  # nothing more can come through this object
        self.cut_off = False  # overwritten, while it was known to have more
        self._raw = path.open("rb", buffering=0)
        self._framer = Framer(max_record_bytes)
        self._batches: Iterator[Frames] = iter(())
        self._start = b""
        try:
            self.inode = os.fstat(self._raw.fileno()).st_ino
            magic = self._first_bytes(max(map(len, UNPACKERS)))
            unpack = next(
                (way for start, way in UNPACKERS.items() if magic.startswith(start)), None
            )
            self.compressed = unpack is not None
            # `read1` gives what there is of a file that is still being compressed.
            self._read = unpack(self._raw).read1 if unpack else self._raw.read
            self._held = self._next_batch(PEEK_BYTES)
            self._start = self._first_bytes(self._raw.tell())
        except BaseException:
            self.close()
            raise
        if self._held:
            data, frames = self._held
            self.first_ns, at, captured = frames[0][["time_ns", "at", "captured"]].tolist()
            first = b"%d %b" % (self.first_ns, data[at : at + captured].tobytes())
            self.key = hashlib.blake2b(first, digest_size=12).hexdigest()

    @property
    def deleted(self) -> bool:
        return os.fstat(self._raw.fileno()).st_nlink == 0

    def read(self, most: int | None = None) -> Frames | None:
        """The next frames, valid until the next call. None if there are none now."""
        batch, self._held = self._held or self._next_batch(READ_BYTES), None
        if batch is None:
            return None
        data, frames = batch
        if most is not None and most < len(frames):
            frames, self._held = frames[:most], (data, frames[most:])
        self.packets += len(frames)
        return data, frames

    def close(self) -> None:
        self._raw.close()

    def _next_batch(self, size: int) -> Frames | None:
        while (batch := next(self._batches, None)) is None:
            if self._framer.take_compressed():
                raise CaptureError("it has compressed data inside")
            if not (chunk := self._chunk(size)):
                return None
            self._batches = self._framer.feed(memoryview(chunk))
        return batch

    def _chunk(self, size: int) -> bytes:
        size_before = os.fstat(self._raw.fileno()).st_size
        try:
            chunk: bytes = self._read(size)
        except EOFError:
            chunk = b""
        # `tcpdump -W` writes its next capture into the same file.
        if self._first_bytes(len(self._start)) != self._start:
            self.over, self.cut_off = True, self._raw.tell() - len(chunk) < self.size
            return b""
        self.size, self.over = size_before, self.compressed and not chunk
        return chunk

    def _first_bytes(self, count: int) -> bytes:
        place = self._raw.tell()
        self._raw.seek(0)
        start = self._raw.read(count)
        self._raw.seek(place)
        return start
