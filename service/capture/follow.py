"""`--follow`: a folder of rotating captures as a tap's source.

It is read in segments. Before one is sent, a checkpoint saves which packets made it, and it stays
*unstored* until the monitor says otherwise. The flow table gives the same flows for the same
packets. So a restart reads the last stored packets again to rebuild the open flows, and then makes
the unstored segments again, under the batch IDs that the monitor may already know.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from oddflow.chunks import display_name
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.control import Quota
from oddflow.service.bus.producer import (
    MAX_BATCH_RECORDS,
    MAX_SEGMENT_BYTES,
    Checkpoint,
    Segment,
    bytes_of,
)
from oddflow.service.capture.folder import Folder
from oddflow.service.capture.position import STRETCH_NS, Change, PositionFile, Stretch, extend
from oddflow.service.capture.source import STEP_SECONDS, Source
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import ErrorLog, log
from oddflow.traffic.framing import Frames
from oddflow.traffic.heads import Heads
from oddflow.traffic.merging import NO_LIMIT
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from oddflow.traffic.timers import DELAYS_NS, FIRST_RECORD, HEAD

SEGMENT_SECONDS = 0.5
MAX_UNSTORED = 60  # checkpoints
# When the folder falls silent, packet time moves on just enough to give every flow its head and a
# record. It may lead the packets by so much: more would end flows that the next file continues.
SETTLE_NS = (DELAYS_NS[HEAD] + 1, DELAYS_NS[HEAD] + DELAYS_NS[FIRST_RECORD] + 1)
MAX_LEAD_NS = 60 * 10**9


class Follower(Source):
    def __init__(self, path: Path, state: Path, metrics: Metrics, options: TrafficOptions) -> None:
        super().__init__()
        self.name = display_name(path)
        self._file = PositionFile(state, path, metrics)
        self._position = self._file.position
        self._folder = Folder(path, self._position.places, metrics, options)
        # No name comes twice, even if a full disk keeps a checkpoint from being saved.
        self._names = map(f"{uuid4().hex}-{{}}".format, count())
        self._stored = self._position.stored  # set by the producer's thread
        self._stretches: list[Stretch] = []  # since the last checkpoint
        self._unsaved = False
        self._save_errors = ErrorLog(f"saving the place in {self.name}")
        self._last_ns = self._advanced_to = 0
        self._settling: list[tuple[float, int]] = []  # when to tell the flow table which time

    def recall(self, stream: FlowStream, stop: threading.Event) -> Iterator[Segment]:
        """Brings `stream` to where the last process left off, and gives what it left unstored."""
        for name, stretches in [("", self._position.trail), *self._position.unstored.items()]:
            gathered = []
            replays = (self._replay(each, stream, stored=not name) for each in stretches)
            for heads in chain.from_iterable(replays):
                if stop.is_set():
                    return
                if name:
                    gathered.append(heads)
                else:
                    stream.take_records()
            if name:
                yield self._segment(name, gathered, stream)
        log.info("capturing from %s", self.name)

    def segments(
        self, stream: FlowStream, stop: threading.Event, ask_quota: Callable[[], Quota | None]
    ) -> Iterator[Segment]:
        """Until there is a model, only what the monitor's baseline still takes is read.

        The rest waits to be judged. A quota is current only once all that was sent is stored.
        """
        told = False
        while not stop.is_set():
            unstored = len(self._position.unstored)
            try:
                quota = ask_quota()
            except UnavailableError:  # the producer reports that
                quota = Quota()
            if quota and not quota.open and self._stored and not told:
                log.info("%s waits for a worker with a model", self.name)
                told = True
            if unstored >= MAX_UNSTORED or (quota and (unstored or not quota.open)):
                stop.wait(STEP_SECONDS)
                yield from self._checkpoint([], stream)
            else:
                yield from self._checkpoint(self._gather(stream, stop, quota), stream)
        yield from self._checkpoint(list(self.finish(stream)), stream)

    def step(
        self, stream: FlowStream, most: int = NO_LIMIT, until: int = NO_LIMIT
    ) -> Iterator[Heads]:
        read, self.up = self._folder.read(most, until), self._folder.up
        if read:
            frames, ranges = read
            first_ns, last_ns = frames[1]["time_ns"][[0, -1]].tolist()
            span_ns = min(max(last_ns - self._last_ns, 0), STRETCH_NS)
            late = first_ns <= self._last_ns
            stretch = Stretch(ranges=ranges, serial=stream.serial, late=late, span_ns=span_ns)
            extend(self._stretches, stretch)
            yield from self._feed(frames, stream)
        elif self._folder.exhausted and self._settling and time.monotonic() > self._settling[0][0]:
            self._stretches.append(Stretch(advanced_to=self._settling.pop(0)[1]))
            yield from self._replay(self._stretches[-1], stream)
        elif not self._folder.busy:
            time.sleep(STEP_SECONDS)

    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        self.up = False
        if stream.first_ns is not None:
            self._stretches.append(Stretch(ended=True))
            yield from stream.finish()

    def close(self) -> None:
        if not self._stretches:  # or the places would be ahead of the last checkpoint
            self._save({})
        self._folder.close()
        self._file.close()

    def _gather(
        self, stream: FlowStream, stop: threading.Event, quota: Quota | None
    ) -> list[Heads]:
        gathered: list[Heads] = []
        due, size, until = time.monotonic() + SEGMENT_SECONDS, 0, 0 if quota else NO_LIMIT
        flows = quota.flows if quota else NO_LIMIT  # a packet opens one at most
        while time.monotonic() < due and not stop.is_set() and flows > 0:
            if quota and not until and stream.first_ns is not None:
                until = self._last_ns + round(min(quota.seconds * 1e9, NO_LIMIT // 2))
            for heads in filter(len, self.step(stream, flows, until)):
                gathered.append(heads)
                size += bytes_of(heads)
                flows -= len(heads) if quota else 0
            full = size > MAX_SEGMENT_BYTES or stream.records_waiting > MAX_BATCH_RECORDS
            if full or 0 < until < self._last_ns:
                break
        return gathered

    def _feed(self, frames: Frames, stream: FlowStream) -> Iterator[Heads]:
        yield from stream.feed_frames(*frames)
        self._last_ns = stream.last_ns or 0  # which no wild time has moved
        lead = self._advanced_to - self._last_ns
        from_ns, now = self._last_ns + (lead if 0 < lead < MAX_LEAD_NS else 0), time.monotonic()
        self._settling = [(now + wait / 1e9, from_ns + wait) for wait in SETTLE_NS]

    def _replay(
        self, stretch: Stretch, stream: FlowStream, stored: bool = False
    ) -> Iterator[Heads]:
        """Yields often, and last of all, so that the caller can stop or drop the records."""
        if stretch.serial is not None:  # so that the flows get the IDs that they had
            stream.serial = stretch.serial
        for frames in self._folder.read_again(stretch.ranges, stored) if stretch.ranges else ():
            yield from self._feed(frames, stream) if frames else ()
            yield Heads.empty()
        if stretch.advanced_to is not None:
            self._advanced_to = stretch.advanced_to
            self._settling = [each for each in self._settling if each[1] > stretch.advanced_to]
            yield from stream.advance(stretch.advanced_to)
        if stretch.ended:
            self._settling = []
            yield from stream.finish()
        yield Heads.empty()

    def _checkpoint(self, gathered: list[Heads], stream: FlowStream) -> Iterator[Segment]:
        unstored = {next(self._names): self._stretches} if self._stretches else {}
        self._stretches = []
        self._save(unstored)
        for name in unstored:
            yield self._segment(name, gathered, stream)

    def _save(self, unstored: dict[str, list[Stretch]]) -> None:
        """On a full disk the alerts go on, and only a crash could then count a flow twice."""
        known, stored = self._position.places, self._stored
        places = {name: known[name] for name in self._folder.changed if name in known}
        self._folder.changed.clear()
        if places or unstored or self._unsaved or stored != self._position.stored:
            try:
                self._file.save(Change(places=places, unstored=unstored, stored=stored))
            except OSError as error:
                self._save_errors.report(error)
                self._unsaved = True
            else:
                self._save_errors.clear()
                self._unsaved = False

    def _segment(self, name: str, gathered: list[Heads], stream: FlowStream) -> Segment:
        def stored() -> None:
            self._stored = name

        heads, records = Heads.concat(gathered), stream.take_records()
        return Segment(heads, records, stream.time_ns, checkpoint=Checkpoint(name, stored))
