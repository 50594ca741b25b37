"""A folder of rotating captures as a tap's source.

The flow table gives the same heads for the same packets. So after a restart, reading the latest
packets again and discarding their heads rebuilds the flows that were open.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from oddflow.chunks import display_name
from oddflow.service.capture.capture_file import UNREADABLE, CaptureFile
from oddflow.service.capture.listing import Found, Listing
from oddflow.service.capture.position import PositionFile, Stretch
from oddflow.service.capture.source import STEP_SECONDS, Source
from oddflow.service.runtime import Trouble, log
from oddflow.traffic.framing import Frames
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import PROVISIONAL_SECONDS
from oddflow.traffic.stream import FlowStream

LOOK_SECONDS = 0.5
MARK_SECONDS = 0.5
OPEN_FILES = 4
# Files that have gone are remembered for a while, in case they are only being moved.
REMEMBERED_GONE = 1000
# When the folder falls silent, packet time moves on just enough to give every flow a first score.
# It may lead the packets by this much: more would end flows that the next file continues.
SETTLE_NS = round((PROVISIONAL_SECONDS + 0.01) * 10**9)
MOST_LEAD_NS = 60 * 10**9


class Folder(Source):
    patient = True

    def __init__(self, folder: Path, store: PositionFile, max_record_bytes: int) -> None:
        super().__init__()
        self.name = display_name(folder)
        self._limit = max_record_bytes
        self._listing = Listing(folder, max_record_bytes)
        self._store = store
        self._position = store.open()
        self._found: dict[str, Found] = {}
        self._unread: deque[Found] = deque()
        self._open: dict[str, CaptureFile] = {}  # by key, in the order of opening
        self._damaged: set[str] = set()
        self._recalled = False
        self._changed = False
        self._advanced_to = 0
        self._read_at = time.monotonic()
        self._look_due = self._mark_due = 0.0
        self._trouble = Trouble(f"following {self.name}")

    def recall(self, stream: FlowStream, stop: threading.Event) -> None:
        self._look()
        trail = self._position.trail
        if trail and not trail[-1].flushed and {s.key for s in trail} - self._found.keys():
            log.warning("%s: files have gone, and with them flows that were open", self.name)
        for stretch in trail:
            for _ in self._read_again(stretch, stream, stop):
                pass  # the process before this one sent these heads
            if stop.is_set():
                return
        self._recalled = True
        log.info("capturing from %s", self.name)

    def step(self, stream: FlowStream) -> Iterator[Heads]:
        # A later file is opened only when those before it have nothing more.
        for file in list(self._open.values()):
            known = self._position.packets.get(file.key, 0)
            behind = known - file.packets
            if batch := self._read(file, behind if behind > 0 else None):
                if behind <= 0:
                    yield from stream.feed_frames(*batch)
                    self._position.note(file.key, file.packets, stream.last_ns or 0)
                    self._changed, self._read_at = True, time.monotonic()
                return
            self._reached_end(file)
        if self._unread:
            self._open_next()
        elif time.monotonic() > self._look_due:
            self._look()
        else:
            yield from self._settle(stream)
            time.sleep(STEP_SECONDS)

    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        self.up = False
        if self._recalled and self._position.trail:
            yield from stream.finish()
            self._position.trail[-1].flushed = True
            self._changed, self._mark_due = True, 0

    def mark(self) -> Callable[[], None] | None:
        if not self._changed or not self._recalled or time.monotonic() < self._mark_due:
            return None
        text = self._position.model_dump_json().encode()
        self._changed, self._mark_due = False, time.monotonic() + MARK_SECONDS

        def save() -> None:
            if not self._store.save(text):
                self._changed = True

        return save

    def close(self) -> None:
        for file in list(self._open.values()):
            self._close(file)
        self._store.close()

    def _read_again(
        self, stretch: Stretch, stream: FlowStream, stop: threading.Event
    ) -> Iterator[Heads]:
        file = self._open.get(stretch.key)
        if file is None and stretch.key in self._found:
            file = self._open_file(self._found[stretch.key])
        while file and file.packets < stretch.stop and not stop.is_set():
            inside = file.packets >= stretch.start
            batch = self._read(file, (stretch.stop if inside else stretch.start) - file.packets)
            if batch is None:
                break
            if inside:
                yield from stream.feed_frames(*batch)
        if stretch.advanced_to is not None:
            self._advanced_to = stretch.advanced_to
            yield from stream.advance(stretch.advanced_to)
        if stretch.flushed:
            yield from stream.finish()

    def _settle(self, stream: FlowStream) -> Iterator[Heads]:
        trail, last_ns = self._position.trail, self._position.last_ns
        if trail and not trail[-1].ended and time.monotonic() - self._read_at > PROVISIONAL_SECONDS:
            lead = self._advanced_to - last_ns
            self._advanced_to = last_ns + (lead if 0 < lead < MOST_LEAD_NS else 0) + SETTLE_NS
            yield from stream.advance(self._advanced_to)
            trail[-1].advanced_to, self._changed = self._advanced_to, True

    def _look(self) -> None:
        self._look_due = time.monotonic() + LOOK_SECONDS
        try:
            found = self._listing.captures()
        except OSError as error:
            self._trouble.report(error)
            self.up = False
            return
        self._trouble.clear()
        self.up = True
        sizes, packets = self._position.sizes, self._position.packets
        for key, file in self._found.items():
            if key not in found and key not in sizes and key not in self._open:
                log.warning("%s went before it was read to its end", display_name(file.path))
        self._found = found
        self._unread = deque(file for key, file in found.items() if file.size != sizes.get(key))
        if found:  # an empty folder may be a disk that is not mounted
            gone = [key for key in packets if key not in found and key not in self._open]
            for key in gone[:-REMEMBERED_GONE]:
                del packets[key]
                sizes.pop(key, None)
                self._damaged.discard(key)

    def _open_next(self) -> None:
        found = self._unread.popleft()
        if (file := self._open.get(found.key)) and file.inode == found.inode:
            return
        if self._open_file(found) is None:  # renamed or overwritten, so the order may be another
            self._unread.clear()

    def _open_file(self, found: Found) -> CaptureFile | None:
        try:
            file = CaptureFile(found.path, self._limit)
        except UNREADABLE:  # the next look tells why
            return None
        if file.key != found.key:
            file.close()
            return None
        if replaced := self._open.get(file.key):
            self._close(replaced)
        if len(self._open) == OPEN_FILES:
            self._close(next(iter(self._open.values())))
        self._open[file.key] = file
        return file

    def _read(self, file: CaptureFile, most: int | None) -> Frames | None:
        try:
            return None if file.over else file.read(most)
        except UNREADABLE as error:
            if file.key not in self._damaged:
                log.warning("the rest of %s is left out: %s", display_name(file.path), error)
                self._damaged.add(file.key)
            file.over = True
            return None

    def _reached_end(self, file: CaptureFile) -> None:
        if file.cut_off:
            log.warning("%s was overwritten before it was read to its end", display_name(file.path))
        if self._position.sizes.get(file.key) != file.size:
            self._position.sizes[file.key], self._changed = file.size, True
        # The writer may not know that its newest file is deleted.
        if file.over or (file is not next(reversed(self._open.values())) and file.deleted):
            self._close(file)

    def _close(self, file: CaptureFile) -> None:
        del self._open[file.key]
        file.close()
