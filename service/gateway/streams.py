"""Captures that arrive in chunks, over several requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oddflow.service.bus import OverloadError, UnavailableError
from oddflow.service.gateway.jobs import Capture, Job
from oddflow.service.gateway.uploads import Chunk
from oddflow.service.http import RequestError
from oddflow.service.metrics import Metrics

# How long a chunk waits for the one before it, or a repeat for its first sending.
TURN_SECONDS = 30.0
# An ended stream keeps its last reply for a repeat, and does not count as open.
ENDED_STREAMS = 256


class ConflictError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(409, message)


class Stream:
    def __init__(self, capture: Capture, alerts: bool) -> None:
        self.alerts = alerts
        self.turn = threading.Lock()
        self.used_at = time.monotonic()
        self.gone = False  # takes no more chunks, and waits to be flushed
        self.unseen = False  # the client has not had the last job's reply
        self._capture = capture
        self._seq = -1
        self._fingerprint = (0, 0, False)
        self._last: Job | None = None

    @property
    def ended(self) -> bool:
        return self._fingerprint[2] and self._last is not None and self._last.done

    def repeats(self, chunk: Chunk) -> bool:
        """Without numbers, only a chunk that got no reply can be told from a new, equal one."""
        again = self.unseen if chunk.seq is None else chunk.seq == self._seq
        return again and chunk.fingerprint() == self._fingerprint

    def job_for(self, chunk: Chunk) -> Job:
        if self.gone:
            raise ConflictError("this stream was closed; start again with seq=0")
        if self._last and self.repeats(chunk):
            return self._last
        if self.ended:
            raise ConflictError("this stream has ended")
        if self._last and not self._last.done:
            raise ConflictError(f"chunk {self._seq} got no reply; send it again first")
        if chunk.seq == self._seq:
            raise ConflictError(f"chunk {chunk.seq} differs from the one sent before")
        if chunk.seq not in (None, self._seq + 1):
            raise ConflictError(f"expected seq={self._seq + 1}, not {chunk.seq}")
        self._flush_unseen()
        self._seq += 1
        self._fingerprint = chunk.fingerprint()
        self._last = Job(self._capture, chunk, keeps_odd=self.alerts)
        self.unseen = True
        return self._last

    def flush(self) -> None:
        """End the capture, and send all that the client will not see to the alerts."""
        self.gone = True
        self._flush_unseen()
        self._last, self.unseen = Job(self._capture, Chunk([], final=True)), True
        self._flush_unseen()

    def discard(self) -> None:
        self.gone = True
        if self._last:
            self._last.close()

    def _flush_unseen(self) -> None:
        if self._last and self.unseen and self.alerts:
            self._last.flush_to_alerts()
            self.unseen = False


class Streams:
    def __init__(self, metrics: Metrics, limit: int, idle_seconds: float) -> None:
        self._metrics = metrics
        self._limit = limit
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._streams: dict[str, Stream] = {}  # oldest first
        self._leaving: list[Stream] = []
        metrics.streams.set_function(self._count_open)

    def __contains__(self, name: str) -> bool:
        return name in self._streams

    @contextmanager
    def job(
        self, name: str, chunk: Chunk, new_capture: Callable[[], Capture]
    ) -> Iterator[tuple[Stream, Job]]:
        """The job that answers this chunk. No other chunk of the stream runs during the block."""
        stream = self._find(name, chunk, new_capture)
        if not stream.turn.acquire(timeout=TURN_SECONDS):
            raise OverloadError("an earlier chunk of this stream is still being scored")
        try:
            yield stream, stream.job_for(chunk)
        except (ConflictError, OverloadError, UnavailableError):
            raise  # the stream is intact
        except Exception:
            self._retire(name, stream)
            raise
        finally:
            stream.used_at = time.monotonic()
            stream.turn.release()

    def discard(self, name: str) -> None:
        """Forget a stream whose client wants no more of it. It raises no alerts."""
        with self._lock:
            stream = self._streams.pop(name, None)
        if stream:
            stream.discard()

    def flush(self, everything: bool = False) -> None:
        """Flush streams that are idle or broken. One that fails is tried again next time."""
        since = time.monotonic() - (0 if everything else self._idle_seconds)
        with self._lock:
            streams = list(self._streams.items())
        surplus = [stream for _, stream in streams if stream.ended][:-ENDED_STREAMS]
        for name, stream in streams:
            due = stream.used_at <= since or stream in surplus
            if due and stream.turn.acquire(blocking=False):
                self._retire(name, stream)
                stream.turn.release()
        while self._leaving:
            stream = self._leaving[0]
            if not stream.alerts:
                stream.discard()
            elif stream.unseen or not stream.ended:
                stream.flush()
                self._metrics.streams_flushed.inc()
            self._leaving.pop(0)

    def _find(self, name: str, chunk: Chunk, new_capture: Callable[[], Capture]) -> Stream:
        known = self._streams.get(name)
        if known and (chunk.seq or not known.ended or known.repeats(chunk)):
            return known
        if chunk.seq:
            raise ConflictError("no such stream on this gateway; start again with seq=0")
        if known:
            self._retire(name, known)  # its name is being used again
        capture = new_capture()
        with self._lock:
            if name not in self._streams and self._count_open() >= self._limit:
                raise OverloadError(f"{self._limit} streams are open, which is the limit")
            return self._streams.setdefault(name, Stream(capture, chunk.alerts))

    def _retire(self, name: str, stream: Stream) -> None:
        with self._lock:
            if self._streams.get(name) is stream:
                del self._streams[name]
                stream.gone = True
                self._leaving.append(stream)

    def _count_open(self) -> int:
        return sum(not stream.ended for stream in list(self._streams.values()))
