"""A live pipe as a tap's source. Its packet times need not be the present."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from oddflow.captures import READ_BYTES
from oddflow.chunks import display_name, read_chunks
from oddflow.errors import CaptureError, LimitError
from oddflow.service.loops import log
from oddflow.service.tap.source import Source
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream

_EMPTY_CAPTURES = [
    bytes.fromhex("d4c3b2a1 0200 0400 00000000 00000000 ffff0000 01000000"),
    bytes.fromhex("0a0d0d0a 1c000000 4d3c2b1a 0100 0000 ffffffffffffffff 1c000000"),
]


class Pipe(Source):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.name = ", ".join(map(display_name, paths))
        self._unread = list(paths)
        self._chunks: Iterator[bytes] | None = None  # of the first of those
        self._stop = threading.Event()
        self._packets = 0
        self._packet_at = 0  # when the last one came, on the monotonic clock
        for empty in _EMPTY_CAPTURES:  # so that no kernel is compiled while packets wait
            list(FlowStream(TrafficOptions()).feed(empty))

    def open(self) -> None:
        self.up = True
        log.info("capturing from %s", self.name)

    def step(self, stream: FlowStream) -> Iterator[Heads]:
        path = self._unread[0]
        self._chunks = self._chunks or read_chunks(path, READ_BYTES, self._stop, silences=True)
        try:
            if (chunk := next(self._chunks, None)) is None:
                stream.end_file(display_name(self._unread.pop(0)))
                self._chunks, self.ended = None, not self._unread or self._stop.is_set()
            else:
                yield from self._feed(stream, chunk)
        except (CaptureError, LimitError, OSError) as error:
            self.up = False
            cause = error.strerror if isinstance(error, OSError) else error
            raise CaptureError(f"{display_name(path)}: {cause}") from None

    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        self._stop.set()
        while not self.ended:
            yield from self.step(stream)
        self.up = False
        yield from stream.finish()

    def _feed(self, stream: FlowStream, chunk: bytes) -> Iterator[Heads]:
        yield from stream.feed(chunk)
        if (packets := stream.summary().packets) > self._packets:
            self._packets, self._packet_at = packets, time.monotonic_ns()
        elif stream.last_ns is not None:
            yield from stream.advance(stream.last_ns + time.monotonic_ns() - self._packet_at)
