"""How far a followed folder has been read, as the state folder keeps it."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from oddflow.chunks import display_name
from oddflow.files import replace_file
from oddflow.service.metrics import Metrics
from oddflow.service.saving import Saving
from oddflow.settings import SettingsError

VERSION = 1
# Flows that were open at a restart are rebuilt by reading this much of the traffic again.
TRAIL_NS = 300 * 10**9
STRETCH_NS = 10 * 10**9
MOST_STRETCHES = 4096


class Stretch(BaseModel):
    """Consecutive packets of one file, and what the flow table was told after them."""

    key: str
    start: int
    stop: int
    start_clock: int
    stop_clock: int
    advanced_to: int | None = None
    flushed: bool = False

    @property
    def ended(self) -> bool:
        return self.flushed or self.advanced_to is not None


class _Versioned(BaseModel):
    version: int


class Position(_Versioned):
    packets: dict[str, int] = {}  # read of each file, by its key
    sizes: dict[str, int] = {}  # of each file on disk, when it was last read to its end
    trail: list[Stretch] = []  # the latest reading, in order
    last_ns: int = 0

    def note(self, key: str, packets: int, last_ns: int) -> None:
        """This file has now been read up to here."""
        trail, start = self.trail, self.packets.get(key, 0)
        before = trail[-1].stop_clock if trail else 0
        clock = before + max(last_ns - self.last_ns, 0)  # packet times may run backwards
        last = trail[-1] if trail else None
        if last and last.key == key and not last.ended and before - last.start_clock < STRETCH_NS:
            last.stop, last.stop_clock = packets, clock
        else:
            trail.append(
                Stretch(key=key, start=start, stop=packets, start_clock=before, stop_clock=clock)
            )
        while clock - trail[0].stop_clock > TRAIL_NS or len(trail) > MOST_STRETCHES:
            del trail[0]
        self.packets[key], self.last_ns = packets, last_ns


class PositionFile:
    """One for each followed folder, and one process at a time has it."""

    def __init__(self, state: Path, folder: Path, metrics: Metrics) -> None:
        digest = hashlib.blake2b(os.fsencode(folder.absolute()), digest_size=6).hexdigest()
        self._path = state / f"follow-{digest}.json"
        self._folder = folder
        self._lock = FileLock(self._path.with_suffix(".lock"), thread_local=False)
        self._saving = Saving("position", metrics)

    def open(self) -> Position:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            name = display_name(self._folder)
            raise SettingsError(f"another oddflow is following {name}") from None
        try:
            return self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def save(self, text: bytes) -> bool:
        with self._saving():
            replace_file(self._path, text)
            return True
        return False

    def _load(self) -> Position:
        try:
            text = self._path.read_bytes()
            if _Versioned.model_validate_json(text).version > VERSION:
                raise SettingsError(f"{self._path} is from a newer version of oddflow")
            return Position.model_validate_json(text)
        except FileNotFoundError:
            return Position(version=VERSION)
        except ValidationError:
            raise SettingsError(
                f"{self._path} is damaged; delete it to read the folder from its start"
            ) from None
