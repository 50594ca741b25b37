"""Captures that arrive in chunks, over several requests."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import polars as pl

from oddflow.prefetch import Prefetch
from oddflow.records import SCHEMA
from oddflow.service.bus import OverloadError, Queue, UnavailableError
from oddflow.service.bus.messages import Origin
from oddflow.service.bus.producer import Producer, Segment
from oddflow.service.gateway.jobs import Backend, Capture, Job
from oddflow.service.gateway.uploads import Chunk
from oddflow.service.http import RequestError
from oddflow.service.metrics import Metrics

# How long a chunk waits for the one before it, or a repeat for its first sending.
TURN_SECONDS = 30.0
# An ended stream keeps its last reply for a repeat, and does not count as open.
MAX_ENDED_STREAMS = 256
# For the open flows of all streams together. Beyond it, only the oldest stream may grow.
MAX_TABLE_BYTES = 512 << 20
# A chunk that is being read counts for what it may add: a flow takes ten times its smallest packet.
GROWTH, MAX_GROWTH_BYTES = 10, 64 << 20
# How long flows that a client never saw wait for their scores, so that their records follow them.
SCORING_SECONDS = 3.0


class ConflictError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(409, message)


class Unseen:
    """Flows that a stream's client never saw. They go to the monitor as those of a file would."""

    def __init__(self, backend: Backend, segments: Iterable[Segment]) -> None:
        self._backend = backend
        self._segments = segments
        self._producer: Producer | None = None

    def send(self) -> None:
        """Safe to call again after an error."""
        bus, metrics = self._backend.bus, self._backend.metrics
        self._producer = self._producer or Producer(
            bus, metrics, Prefetch(self._ending()), Queue.FILE, Origin.UPLOAD, patience=0
        )
        deadline = time.monotonic() + SCORING_SECONDS
        with suppress(UnavailableError):  # with no worker, they wait on the bus
            deque(self._producer.replies(lambda: time.monotonic() > deadline), maxlen=0)
        self._producer.hand_over(0)

    def _ending(self) -> Iterator[Segment]:
        time_ns = 0
        for segment in self._segments:
            time_ns = max(time_ns, segment.time_ns)
            yield segment
        yield Segment(records=pl.DataFrame(schema=SCHEMA), time_ns=time_ns, ended=True)


class Stream:
    def __init__(self, capture: Capture, outbox: deque[Unseen]) -> None:
        self.capture = capture
        self.turn = threading.Lock()
        self.used_at = time.monotonic()
        self.gone = False  # takes no more chunks, and waits to be flushed
        self.unseen = False  # the client has not had the last job's reply
        self.reserved_bytes = 0  # what its table may come to, while a chunk is read
        self._outbox = outbox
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
        if self._last and self.unseen and self.capture.alerts:
            self._outbox.append(Unseen(self.capture.backend, self._last.abandon()))
        self._seq += 1
        self._fingerprint = chunk.fingerprint()
        self._last = Job(self.capture, chunk)
        self.unseen = True
        return self._last

    def rest(self) -> Iterator[Segment]:
        """Ends the capture, and gives all that the client has not seen."""
        if self._last and self.unseen:
            yield from self._last.abandon()
        yield from self.capture.read(Chunk([], final=True, skip_damaged=True))

    def discard(self) -> None:
        self.gone = True
        if self._last:
            self._last.close()


class Streams:
    def __init__(self, metrics: Metrics, limit: int, idle_seconds: float) -> None:
        self._metrics = metrics
        self._limit = limit
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._streams: dict[str, Stream] = {}  # oldest first
        self._outbox: deque[Unseen] = deque()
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
            if not chunk.final and not stream.repeats(chunk):
                self._reserve(stream, chunk)
            yield stream, stream.job_for(chunk)
        except (ConflictError, OverloadError, UnavailableError):
            raise  # the stream is intact
        except Exception:
            self._retire(name, stream)
            raise
        finally:
            stream.used_at, stream.reserved_bytes = time.monotonic(), 0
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
        surplus = [stream for _, stream in streams if stream.ended][:-MAX_ENDED_STREAMS]
        for name, stream in streams:
            due = stream.used_at <= since or stream in surplus
            if due and stream.turn.acquire(blocking=False):
                self._retire(name, stream)
                stream.turn.release()
        while self._outbox:
            self._outbox[0].send()
            self._outbox.popleft()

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
            return self._streams.setdefault(name, Stream(capture, self._outbox))

    def _retire(self, name: str, stream: Stream) -> None:
        with self._lock:
            if self._streams.get(name) is not stream:
                return
            del self._streams[name]
            stream.gone = True
        if stream.capture.alerts and (stream.unseen or not stream.ended):
            self._outbox.append(Unseen(stream.capture.backend, stream.rest()))
            self._metrics.streams_flushed.inc()
        else:
            stream.discard()

    def _reserve(self, stream: Stream, chunk: Chunk) -> None:
        growth = min(GROWTH * sum(file.size for file in chunk.files), MAX_GROWTH_BYTES)
        with self._lock:
            streams = [each for each in self._streams.values() if not each.ended]
            used = sum(max(each.capture.memory_bytes, each.reserved_bytes) for each in streams)
            if used + growth > MAX_TABLE_BYTES and stream not in streams[:1]:
                raise OverloadError("the open streams have as many flows as fit in memory")
            stream.reserved_bytes = stream.capture.memory_bytes + growth

    def _count_open(self) -> int:
        return sum(not stream.ended for stream in list(self._streams.values()))
