"""One gzip member or zstd frame, unpacked in pieces of bounded size."""

import zlib
from collections.abc import Generator
from typing import Any

import zstandard

from oddflow.errors import CaptureError
from oddflow.traffic.containers import (
    GZIP_MAGIC,
    ZSTD_MAGIC,
    ZSTD_SKIPPABLE,
    ZSTD_SKIPPABLE_MASK,
)

MAGIC_SIZE = 4
PIECE_BYTES = 1 << 19
# A call's output is bounded by its input: deflate expands 1,032 times at most, and zstd 32,768.
GZIP_STEP, ZSTD_STEP = 1 << 14, 1 << 10
# Even a capture of 64 KiB frames full of zeros packs less well than this, so more is a bomb.
GZIP_RATIO, ZSTD_RATIO = 1_000, 10_000


def _is_gzip(start: bytes | memoryview) -> bool:
    return int.from_bytes(start[:3]) == GZIP_MAGIC


def is_compressed(start: bytes | memoryview) -> bool:
    magic = int.from_bytes(start[:MAGIC_SIZE])
    return _is_gzip(start) or magic == ZSTD_MAGIC or magic & ZSTD_SKIPPABLE_MASK == ZSTD_SKIPPABLE


class Member:
    def __init__(self, start: bytes | memoryview) -> None:
        self._codec: Any
        if _is_gzip(start):
            self._codec, self._step = zlib.decompressobj(16 + zlib.MAX_WBITS), GZIP_STEP
            self.max_ratio = GZIP_RATIO
        else:
            self._codec, self._step = zstandard.ZstdDecompressor().decompressobj(), ZSTD_STEP
            self.max_ratio = ZSTD_RATIO
        self.taken = 0  # compressed bytes

    @property
    def ended(self) -> bool:
        return bool(self._codec.eof)

    def unpack(self, chunk: memoryview) -> Generator[bytes, None, None]:
        """Takes all of `chunk`, or as much of it as belongs to this member."""
        pieces: list[bytes] = []
        size = 0
        for at in range(0, len(chunk), self._step):
            step = chunk[at : at + self._step]
            try:
                pieces.append(self._codec.decompress(step))
            except (zlib.error, zstandard.ZstdError) as error:
                yield b"".join(pieces)
                raise CaptureError(f"the compressed data is damaged ({error})") from None
            self.taken += len(step) - len(self._codec.unused_data)
            size += len(pieces[-1])
            if self.ended:
                break
            if size >= PIECE_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
        yield b"".join(pieces)
