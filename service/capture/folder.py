"""The packets of a folder of rotating captures, each once and in order of time.

A *capture* is known by its packets, whatever file holds them. Its name is the key of its first
packet, with a number after it if another capture starts alike.
"""

from __future__ import annotations

import os
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from oddflow.chunks import display_name, visible_files
from oddflow.service.capture.capture_file import CaptureFile, age_of, is_growing, version_of
from oddflow.service.capture.position import Place, Ranges
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import ErrorLog, log
from oddflow.traffic.framing import Frames
from oddflow.traffic.merging import MAX_OPEN_FILES, NO_LIMIT, Cursor, horizon, take_merged
from oddflow.traffic.options import TrafficOptions

LOOK_SECONDS = 0.5
LOOK_SECONDS_PER_FILE = 2e-4  # so that looking takes a few percent of a core at most
MAX_LOOKS = 3  # a file that goes during a look may have a compressed successor which it missed
MAX_WAIT_NS = 60 * 10**9  # a growing file holds back those that are at most so far ahead of it
IDLE_SECONDS = 600.0  # a file that has not been written for so long is closed at its end
MAX_GONE = 1000  # captures that have gone and are remembered, in case they are only being moved


class Found(NamedTuple):
    path: str
    status: os.stat_result
    key: str
    first_ns: int = 0
    compressed: bool = False


class Listing:
    """Opens a file only when it has changed."""

    def __init__(self, folder: Path, options: TrafficOptions) -> None:
        self._folder = folder
        self._options = options
        self._known: dict[str, tuple[object, Found | None]] = {}  # by path
        self._strays: set[str] = set()

    def captures(self, finished: dict[str, str]) -> dict[str, Found]:
        """By version, oldest first. `finished` has the keys of versions that need no opening."""
        os.scandir(self._folder).close()  # raises if the folder is away
        for _ in range(MAX_LOOKS):
            errors: list[OSError] = []
            found = {}
            known: dict[str, tuple[object, Found | None]] = {}
            for path, status in visible_files(self._folder, errors.append):
                if (version := version_of(status)) in finished:
                    found[version] = Found(path, status, finished[version])
                    continue
                stamp = version, is_growing(status), status.st_ctime_ns
                try:
                    old, file = self._known.get(path, (None, None))
                    known[path] = stamp, (file := file if old == stamp else self._identify(path))
                except OSError as error:  # it is tried again at the next look
                    errors.append(error)
                    known[path] = None, (file := None)
                    if not isinstance(error, FileNotFoundError):
                        self._leave_out(path, error.strerror)
                if file:
                    found[version] = file._replace(status=status)
            self._known = known
            if not any(isinstance(error, FileNotFoundError) for error in errors):
                break
        self._strays &= self._known.keys()
        return dict(sorted(found.items(), key=lambda pair: (pair[1].first_ns, pair[1].compressed)))

    def _identify(self, path: str) -> Found | None:
        with closing(CaptureFile(Path(path), self._options)) as file:
            if file.key:
                return Found(path, file.status, file.key, file.first_ns, file.compressed)
            if file.error:
                self._leave_out(path, file.error)
            return None

    def _leave_out(self, path: str, why: object) -> None:
        if path not in self._strays:
            log.warning("%s is left out: %s", display_name(Path(path)), why)
            self._strays.add(path)


class _Range(Cursor):
    """The packets of a file up to some number."""

    def __init__(self, file: CaptureFile, stop: int) -> None:
        super().__init__()
        self._file, self._stop = file, stop

    def read(self) -> Frames | None:
        left = self._stop - self._file.packets
        return self._file.take(left) if left > 0 and self._file.ready() else None


def _key_of(name: str) -> str:
    return name.partition("-")[0]


def _in_order(files: dict[str, CaptureFile]) -> dict[str, CaptureFile]:
    return dict(sorted(files.items(), key=lambda pair: (pair[1].first_ns, pair[0])))


class Folder:
    """Keeps `places` up to date, and names in `changed` those that it has touched."""

    def __init__(
        self, path: Path, places: dict[str, Place], metrics: Metrics, options: TrafficOptions
    ) -> None:
        self.up = False
        self.busy = False  # the last `read` gave nothing, but the next one may at once
        self.exhausted = False  # as of the last `read`, no file has a packet left
        self.changed: set[str] = set()
        self._path = path
        self._places = places
        self._options = options
        self._listing = Listing(path, options)
        self._found: dict[str, Found] = {}
        self._unread: deque[Found] = deque()
        self._open: dict[str, CaptureFile] = {}  # by the name of the capture
        self._opening: Iterator[None] = iter(())  # a file that is skipping to its place
        self._missed: set[str] = set()  # captures that could not be read again
        self._look_due = 0.0
        self._errors = ErrorLog(f"following {display_name(path)}")
        self._lost = metrics.counter("files_lost", "Followed files that were not read whole.")

    def read(self, most: int = NO_LIMIT, until: int = NO_LIMIT) -> tuple[Frames, Ranges] | None:
        """Some more packets: `most` at most, and none after `until` unless the first one is."""
        try:
            return self._read(most, until)
        except OSError as error:  # the disk may come back, so nothing is given up
            self._errors.report(error)
            self.close()
            self._unread.clear()
            self.up = self.busy = False
            self._look_due = time.monotonic() + LOOK_SECONDS
            return None

    def _read(self, most: int, until: int) -> tuple[Frames, Ranges] | None:
        self.busy, self.exhausted = True, False
        for _ in self._opening:
            return None
        if time.monotonic() > self._look_due:
            self._look()
        ready = _in_order({name: file for name, file in [*self._open.items()] if self._has(name)})
        files = list(ready.values())
        if found := self._next_to_open(files):
            self._opening = self._open_at_place(found)
            return None
        self.busy, self.exhausted = False, self.up and not files
        if not files:
            return None
        if (first_ns := min(int(file.times[0]) for file in files)) > until:
            most, until = 1, first_ns
        for file in (file for name, file in self._open.items() if name not in ready):
            if is_growing(file.status) and first_ns - file.last_ns < MAX_WAIT_NS:
                until = min(until, file.last_ns)
        return self._take(ready, most, until) if first_ns <= until else None

    def read_again(self, ranges: Ranges, stored: bool) -> Iterator[Frames | None]:
        """Only before the first `read`. A None is a chance to stop."""
        while not self.up:
            time.sleep(max(self._look_due - time.monotonic(), 0))
            self._look()
            yield None
        files = {name: file for name in ranges if (file := self._reopen(name, ranges))}
        for name in () if stored else ranges.keys() - files.keys() - self._missed:
            self._lose("a file has gone from %s, with flows that were not stored", self._path)
            self._missed.add(name)
        for name, file in files.items():
            yield from file.skip_to(Place(packets=ranges[name][0]))
        cursors = [_Range(file, ranges[name][1]) for name, file in _in_order(files).items()]
        while cursors := [cursor for cursor in cursors if cursor.ready()]:
            yield take_merged(cursors)
        for name, file in files.items():
            if file.packets < ranges[name][1]:  # a copy that is not whole: it must find its place
                self._open.pop(name).close()
        self._look_due = 0

    def close(self) -> None:
        self._opening = iter(())
        while self._open:
            self._open.popitem()[1].close()

    def _take(self, ready: dict[str, CaptureFile], most: int, until: int) -> tuple[Frames, Ranges]:
        frames, ranges = take_merged(list(ready.values()), most, until), {}
        for name, file in ready.items():
            if file.packets > (place := self._places[name]).packets:
                ranges[name] = place.packets, file.packets
                place.packets, place.last_checksum = file.packets, file.last_checksum
                place.checksums = file.checksums.copy()
                self.changed.add(name)
        return frames, ranges

    def _look(self) -> None:
        finished = {
            version: _key_of(name)
            for name, place in self._places.items()
            for version in place.finished
        }
        self._look_due = time.monotonic() + LOOK_SECONDS
        try:
            self._found = self._listing.captures(finished)
        except OSError as error:
            self._errors.report(error)
            self.up = False
            self._unread.clear()
            return
        self._errors.clear()
        pause = max(LOOK_SECONDS, LOOK_SECONDS_PER_FILE * len(self._found))
        self.up, self._look_due = True, time.monotonic() + pause
        keys = Counter(found.key for found in self._found.values())
        for found in self._unread:
            if found.key not in keys and found.key not in self._places:
                self._lose("%s went before it was read", Path(found.path))
        being_read = {(file.key, file.status.st_ino) for file in self._open.values()}
        self._unread.clear()
        for version, found in self._found.items():
            if version in finished or (found.key, found.status.st_ino) in being_read:
                continue
            if (
                place := self._places.get(found.key)
            ) and place.finished_size == found.status.st_size:
                self._note_finished(found.key, found.status)
            # `tcpdump -z` may still be making this copy of a file.
            elif not (found.compressed and keys[found.key] > 1 and is_growing(found.status)):
                self._unread.append(found)
        if keys:  # an empty folder may be a disk that is not mounted
            gone = [name for name in self._places if _key_of(name) not in keys]
            for name in set(gone[:-MAX_GONE]) - self._open.keys():
                del self._places[name]

    def _has(self, name: str) -> bool:
        """Whether this open file has packets now. One that is done with is closed."""
        file = self._open[name]
        had_failed = file.error
        if file.ready():
            return True
        if file.error and not had_failed:
            self._lose("the rest of %s is left out: %s", file.path, file.error)
        if file.overwritten and file.has_more:
            self._lose("%s was overwritten before it was read to its end", file.path)
        if file.finished and not file.overwritten:
            self._note_finished(name, file.status)
        # A writer may not know that its file is deleted, so that alone does not end it.
        unused = file.status.st_nlink == 0 or age_of(file.status) > IDLE_SECONDS
        if file.overwritten or (file.finished and unused):
            self._open.pop(name).close()
        return False

    def _note_finished(self, name: str, status: os.stat_result) -> None:
        place, version = self._places[name], version_of(status)
        if version not in place.finished:
            place.finished = [*(each for each in place.finished if each in self._found), version]
            place.finished_size = None
            self.changed.add(name)

    def _next_to_open(self, ready: list[CaptureFile]) -> Found | None:
        """One that starts like a file that is being read waits, as it may be a copy of that."""
        if len(ready) >= MAX_OPEN_FILES:
            return None
        keys, until = {file.key for file in ready}, horizon(ready) if ready else NO_LIMIT
        due = takewhile(lambda found: found.first_ns <= until, self._unread)
        if found := next((found for found in due if found.key not in keys), None):
            self._unread.remove(found)
        return found

    def _open_at_place(self, found: Found) -> Iterator[None]:
        """Skips the packets that were read of this file, or of a copy of it."""
        if (file := self._open_file(found)) is None:  # renamed, overwritten or gone
            self._unread.appendleft(found)
            self._look_due = 0
            return
        inode, places = file.status.st_ino, self._places
        numbered = (f"{file.key}-{number}" if number else file.key for number in count())
        names = list(takewhile(places.__contains__, numbered))
        try:
            for name in sorted(names, key=lambda name: places[name].inode != inode):
                if (yield from file.skip_to(places[name])):
                    break
                file.rewind()
            else:
                name = f"{file.key}-{len(names)}" if names else file.key
                places[name] = Place()
        except BaseException:
            file.close()
            raise
        if file.packets == places[name].packets and (name not in self._open or file.ready()):
            places[name].inode = inode
            self._keep_open(name, file, [key for key, each in self._open.items() if each.batch])
        else:  # a copy, with nothing new
            self._note_finished(name, file.status)
            file.close()

    def _reopen(self, name: str, ranges: Ranges) -> CaptureFile | None:
        if name not in self._open and name in self._places:
            inode = self._places[name].inode
            alike = [found for found in self._found.values() if found.key == _key_of(name)]
            alike.sort(key=lambda found: (found.status.st_ino != inode, -found.status.st_size))
            if alike and (file := self._open_file(alike[0])):
                self._keep_open(name, file, ranges)
        return self._open.get(name)

    def _open_file(self, found: Found) -> CaptureFile | None:
        with suppress(FileNotFoundError, PermissionError):  # the next look tells why
            file = CaptureFile(Path(found.path), self._options)
            if file.key == found.key:
                return file
            file.close()
        return None

    def _keep_open(self, name: str, file: CaptureFile, in_use: Collection[str]) -> None:
        if name in self._open:
            self._open[name].close()
        elif len(self._open) >= MAX_OPEN_FILES:
            idle = (each for each in self._open if each not in in_use)
            oldest = min(idle, key=lambda each: self._open[each].status.st_mtime_ns)
            self._open.pop(oldest).close()
        self._open[name] = file

    def _lose(self, message: str, path: Path, *more: object) -> None:
        log.warning(message, display_name(path), *more)
        self._lost.inc()
