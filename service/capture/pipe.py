"""A live pipe as a tap's source. Its packet times need not be the present."""

from __future__ import annotations

import os
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from oddflow.captures import READ_BYTES
from oddflow.chunks import STDIN, display_name, peek, read_chunks
from oddflow.errors import CaptureError, LimitError
from oddflow.service.capture.source import Source, warm_up
from oddflow.service.runtime import log
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream

# The programs of a shell pipeline start this close together, and clocks agree so well.
SLACK_NS = 10 * 10**9


def is_live(path: Path, started_ns: int, options: TrafficOptions) -> bool:
    """Whether this is a pipe whose first packet was captured since we started. Waits for that.

    So `tcpdump -w -` is a tap, however long it holds packets back, and `zcat` is not.
    """
    status = os.fstat(sys.stdin.fileno()) if path == STDIN else path.stat()
    if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
        return False
    name, stream = display_name(path), FlowStream(options)
    warm_up(options)  # now, and not while packets wait
    log.info("capturing from %s once its first packet shows whether it is live", name)
    with suppress(CaptureError, LimitError):  # its reader reports that
        for chunk in peek(path, READ_BYTES):
            list(stream.feed(chunk))
            if stream.first_ns is not None:
                if started_ns - SLACK_NS < stream.first_ns < time.time_ns() + SLACK_NS:
                    return True
                log.info("%s is read as a recording; if it is a tap, add --live", name)
                break
    return False


class Pipe(Source):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.name = ", ".join(map(display_name, paths))
        self._unread = list(paths)
        self._chunks: Iterator[bytes] | None = None  # of the first of those
        self._stop = threading.Event()
        self._packets = 0
        self._packet_at = 0  # when the last one came, on the monotonic clock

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
