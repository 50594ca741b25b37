"""Notices when a model folder changes. It polls, which also works on mounted volumes."""

from __future__ import annotations

import time
from pathlib import Path

from oddflow.errors import ModelError
from oddflow.service.bus.archive import Parcel

# A folder that is not whole may be a copy in progress, until it has stood still for this long.
SETTLE_SECONDS = 3.0


class FolderWatch:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # not resolved: it may be a link that is swapped
        self._state = self._look()
        self._changed_at: float | None = None  # None once the change has been dealt with

    def changed(self) -> Parcel | None:
        """The folder's model, once after each change. Raises ModelError once if it stays broken."""
        if (state := self._look()) != self._state:
            self._state, self._changed_at = state, time.monotonic()
        if self._changed_at is None:
            return None
        try:
            parcel = Parcel.read(self.path)
        except ModelError:
            if time.monotonic() - self._changed_at < SETTLE_SECONDS:
                return None
            self._changed_at = None
            raise
        self._changed_at = None
        return parcel

    def _look(self) -> dict[str, tuple[int, int, int]] | None:
        try:
            files = {file.name: file.stat() for file in self.path.iterdir() if file.is_file()}
        except OSError:
            return None
        return {name: (file.st_ino, file.st_size, file.st_ctime_ns) for name, file in files.items()}
