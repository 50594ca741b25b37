"""gzip, zstd, bzip2 and xz, unpacked in pieces of bounded size. Every reader of files uses this."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import zstandard

from oddflow.errors import CaptureError, LimitError

MAGIC_SIZE = 4
PIECE_BYTES = 1 << 19
FREE_BYTES = 128 << 20  # unpacked before the compression ratio is held against a stream
MAX_XZ_MEMORY = 256 << 20  # `xz -9` needs 65 MiB
_ZEROS = re.compile(b"\0*")


class Codec(NamedTuple):
    magic: re.Pattern[bytes]
    start: Callable[[], Any]
    # The input of one call, which bounds its output: deflate expands 1,032 times at most, and
    # zstd 32,768. The others are told how much they may give.
    step: int
    # Even a capture of 64 KiB frames full of zeros packs less well than this, so more is a bomb.
    max_ratio: int


CODECS = (
    Codec(re.compile(b"\x1f\x8b\x08"), lambda: zlib.decompressobj(31), 1 << 14, 1_000),
    Codec(
        re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # a frame, or one to skip
        lambda: zstandard.ZstdDecompressor().decompressobj(),
        1 << 10,
        10_000,
    ),
    Codec(re.compile(b"BZh[1-9]"), bz2.BZ2Decompressor, 1 << 14, 10_000),
    Codec(
        re.compile(b"\xfd7zX"),
        lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_XZ_MEMORY),
        1 << 14,
        10_000,
    ),
)


def codec_of(start: bytes | memoryview) -> Codec | None:
    return next((codec for codec in CODECS if codec.magic.match(start)), None)


def is_compressed(start: bytes | memoryview) -> bool:
    return codec_of(start) is not None


class Member:
    """One gzip member, zstd frame, or stream of bzip2 or xz."""

    def __init__(self, start: bytes | memoryview) -> None:
        codec = codec_of(start)
        assert codec is not None
        self._codec, self._step, self.max_ratio = codec.start(), codec.step, codec.max_ratio
        self.taken = 0  # compressed bytes

    @property
    def ended(self) -> bool:
        return bool(self._codec.eof)

    def unpack(self, chunk: memoryview) -> Generator[bytes, None, None]:
        """Takes all of `chunk`, or as much of it as belongs to this member."""
        pieces: list[bytes] = []
        size = 0
        try:
            for at in range(0, len(chunk), self._step):
                step = chunk[at : at + self._step]
                self.taken += len(step)
                for piece in self._decompress(step):
                    pieces.append(piece)
                    size += len(piece)
                    if size >= PIECE_BYTES:
                        yield b"".join(pieces)
                        pieces, size = [], 0
                if self.ended:
                    self.taken -= len(self._codec.unused_data)
                    break
        except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
            yield b"".join(pieces)
            raise CaptureError(f"the compressed data is damaged ({error})") from None
        yield b"".join(pieces)

    def _decompress(self, step: memoryview) -> Iterator[bytes]:
        codec = self._codec
        if not isinstance(codec, bz2.BZ2Decompressor | lzma.LZMADecompressor):
            yield codec.decompress(step)
            return
        yield (piece := codec.decompress(step, PIECE_BYTES))
        while piece and not codec.eof:
            yield (piece := codec.decompress(b"", PIECE_BYTES))


class Unpacker:
    """Slices of a file in, plain bytes out. Members of any formats may follow one another."""

    def __init__(self, max_bytes: int) -> None:
        self._limit = max_bytes
        self._member: Member | None = None
        self._start: bytes | None = b""  # too few bytes to tell what comes next, if that is open
        self._after_member = False
        self._again = memoryview(b"")
        self._unpacked = 0
        self._earned = FREE_BYTES  # what the members before this one may unpack to

    @property
    def compressed(self) -> bool:
        """Whether it is inside a member."""
        return self._member is not None

    def feed(self, view: memoryview) -> Iterator[memoryview]:
        while view:
            if self._member:
                view = yield from self._unpack(self._member, view)
            elif self._start is not None:
                view = self._look(self._start, view)
            else:
                yield view
                view, self._again = self._again, memoryview(b"")

    def give_back(self, rest: memoryview) -> None:
        """Says that a compressed file starts at `rest`, the end of the latest piece."""
        if self._member:
            raise LimitError("it is compressed twice, and the limit is once")
        self._again, self._start = rest, b""

    def end_file(self) -> bytes:
        """Makes ready for another file. Returns this one if it was too short to be compressed."""
        short = b"" if self._after_member else self._start or b""
        self._end_member()
        self._after_member = False
        return short

    def _look(self, held: bytes, view: memoryview) -> memoryview:
        if held:
            view = memoryview(held + view)
        elif self._after_member and (padding := _ZEROS.match(view)):
            view = view[padding.end() :]
        if len(view) < MAGIC_SIZE:
            self._start = bytes(view)
            return view[:0]
        self._start, self._member = None, Member(view) if is_compressed(view) else None
        return view

    def _unpack(self, member: Member, view: memoryview) -> Generator[memoryview, None, memoryview]:
        before = member.taken
        for piece in member.unpack(view):
            self._unpacked += len(piece)
            if self._unpacked > self._limit:
                raise LimitError(f"it unpacks to more than {self._limit:,} bytes")
            if self._unpacked > self._earned + member.taken * member.max_ratio:
                raise LimitError(
                    f"it unpacks to more than {member.max_ratio:,} times its size;"
                    " if that is right, unpack it first"
                )
            yield memoryview(piece)
        if member.ended:
            self._end_member()
        return view[member.taken - before :]

    def _end_member(self) -> None:
        if self._member:
            self._earned += self._member.taken * self._member.max_ratio
        self._member, self._start, self._after_member = None, b"", True


def unpack(chunks: Iterable[bytes], unpacker: Unpacker) -> Iterator[memoryview]:
    for chunk in chunks:
        yield from unpacker.feed(memoryview(chunk))
