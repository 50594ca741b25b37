"""How far a followed folder has been read and stored, as the state folder keeps it.

The file's first line is the whole position, and each later line is a change to it. So a save
costs as much as what has changed, however many files the folder has.
"""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from oddflow.chunks import display_name
from oddflow.files import PRIVATE, check_version, replace_file
from oddflow.service.metrics import Metrics
from oddflow.service.state import counting_errors
from oddflow.settings import SettingsError
from oddflow.traffic.merging import MAX_OPEN_FILES

VERSION = 2
# Flows that were open at a restart are rebuilt by reading this much of the traffic again.
TRAIL_NS = 300 * 10**9
STRETCH_NS = 10 * 10**9
MAX_STRETCHES = 4096
MIN_JOURNAL_BYTES = 1 << 18  # of changes, before the file is written anew

Ranges = dict[str, tuple[int, int]]  # of packets, by the name of their capture


class Place(BaseModel):
    """How far one capture has been read, under whatever file names and compressions it has had."""

    packets: int = 0
    # Checksums of packets 1, 2, 4, 8 and so on, and of the last one read. They tell a copy of
    # the capture from another that starts alike.
    checksums: list[int] = []
    last_checksum: int | None = None
    inode: int = 0  # of the file that was read last
    finished: list[str] = []  # the versions of its files that hold nothing more
    finished_size: int | None = None  # all that format 1 knew of those


class Stretch(BaseModel):
    """What the flow table was given: packets merged by time, a later time, or the input's end."""

    ranges: Ranges = {}
    serial: int | None = None  # of the first flow that these packets open
    late: bool = False  # it starts no later than the stretch before it ends
    span_ns: int = 0
    advanced_to: int | None = None
    ended: bool = False


def extend(stretches: list[Stretch], new: Stretch) -> None:
    """Joins it to the last one, if reading the two together gives their packets in this order."""
    if stretches and (last := stretches[-1]).ranges and new.ranges:
        ranges = last.ranges | {
            name: (last.ranges.get(name, (start,))[0], stop)
            for name, (start, stop) in new.ranges.items()
        }
        span_ns = last.span_ns + new.span_ns
        if span_ns < STRETCH_NS and len(ranges) <= (1 if new.late else MAX_OPEN_FILES):
            stretches[-1] = last.model_copy(update={"ranges": ranges, "span_ns": span_ns})
            return
    stretches.append(new)


class Change(BaseModel):
    places: dict[str, Place] = {}  # by the name of the capture
    unstored: dict[str, list[Stretch]] = {}  # what led up to each checkpoint, oldest first
    stored: str = ""  # the latest checkpoint that the monitor has stored


class Position(Change):
    version: int = VERSION
    trail: list[Stretch] = []  # the latest reading up to `stored`

    def apply(self, change: Change) -> None:
        self.places |= change.places
        self.unstored |= change.unstored
        self.stored = change.stored
        while self.stored in self.unstored:
            for stretch in self.unstored.pop(next(iter(self.unstored))):
                extend(self.trail, stretch)
        span_ns = sum(stretch.span_ns for stretch in self.trail[1:])
        while span_ns > TRAIL_NS or len(self.trail) > MAX_STRETCHES:
            del self.trail[0]
            span_ns -= self.trail[0].span_ns


def _from_format_1(old: dict[str, Any]) -> Position:
    position = Position()
    for key, packets in old["packets"].items():
        position.places[key] = Place(packets=packets, finished_size=old["sizes"].get(key))
    for each in old["trail"]:
        ranges = {each["key"]: (each["start"], each["stop"])}
        span_ns = min(each["stop_clock"] - each["start_clock"], STRETCH_NS)
        position.trail.append(Stretch(ranges=ranges, late=True, span_ns=span_ns))
        if each["advanced_to"] is not None or each["flushed"]:
            position.trail.append(Stretch(advanced_to=each["advanced_to"], ended=each["flushed"]))
    return position


class PositionFile:
    """Holding one keeps a second process from following the same folder."""

    def __init__(self, state: Path, folder: Path, metrics: Metrics) -> None:
        digest = hashlib.blake2b(os.fsencode(folder.absolute()), digest_size=6).hexdigest()
        self.path = state / f"follow-{digest}.json"
        self._lock = FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self._counting_errors = counting_errors(metrics, "position")
        self._room = 0  # in bytes, for changes; none at first, as the last line may be torn
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise SettingsError(f"another oddflow is following {display_name(folder)}") from None
        try:
            self.position = self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def save(self, change: Change) -> None:
        """Applies it too. After an OSError, the next save writes this change as well."""
        line, room, self._room = _line(change), self._room, 0
        self.position.apply(change)
        with self._counting_errors:
            if len(line) > room or not self.path.exists():
                replace_file(self.path, whole := _line(self.position), PRIVATE)
                self._room = max(len(whole), MIN_JOURNAL_BYTES)
                return
            with self.path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._room = room - len(line)

    def _load(self) -> Position:
        try:
            return read_position(self.path)
        except FileNotFoundError:
            return Position()
        except (ValueError, LookupError, TypeError):
            raise SettingsError(
                f"{self.path} is damaged; delete it to read the folder from its start"
            ) from None


def read_position(path: Path) -> Position:
    first, *changes = path.read_bytes().split(b"\n")
    saved = json.loads(first)
    check_version(path, saved["version"], VERSION, SettingsError)
    position = _from_format_1(saved) if saved["version"] == 1 else Position(**saved)
    for line in changes[:-1]:  # the last is empty, or was torn by a crash
        position.apply(Change.model_validate_json(line))
    return position


def _line(value: BaseModel) -> bytes:
    return value.model_dump_json(exclude_none=True).encode() + b"\n"
