"""Whether this gateway is the monitor: it is while it holds the deployment's state folder.

The first gateway on a bus claims that for its folder, and the control record names the claim. Every
gateway stores the claim that it has seen, so none takes an emptied Redis for a new deployment.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel

from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.control import Claim, ControlReader
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import log
from oddflow.service.state import (
    DamagedError,
    JsonStore,
    folder_lock,
    try_lock,
    unless_full,
    wait_for_lock,
)

OTHER_FOLDER = (
    "the deployment's alerts and learning are kept in another state folder. Ask the gateway "
    "on it or, if it is gone for good, make this one the monitor with POST /monitor/takeover"
)
SAME_FOLDER = "another gateway on this state folder keeps the alerts and learns; ask that one"


class _Seen(BaseModel, frozen=True):
    claim: Claim
    ours: bool
    redis: str


class FolderClaim:
    """`url` is that of Redis. It is None for a bus in memory, where there is no other gateway."""

    def __init__(self, bus: Bus, state: Path, metrics: Metrics, url: str | None) -> None:
        self._control = ControlReader(bus)
        self._redis = url and _without_credentials(url)
        self._store = JsonStore(state / "monitor.json", _Seen, metrics, "monitor")
        self._folder_lock = folder_lock(state)
        self._lock = threading.Lock()
        self._seen: _Seen | None = None
        self._saved: _Seen | None = None
        if url is None:
            wait_for_lock(self._folder_lock)
            self._seen = _Seen(claim=Claim(), ours=True, redis="")
        with suppress(UnavailableError):  # the stored claim stands, so history is served meanwhile
            self.refresh()

    @property
    def held(self) -> Claim | None:
        """The claim, while this gateway is the monitor."""
        return seen.claim if (seen := self._seen) and seen.ours else None

    @property
    def why_not(self) -> str:
        if not self._folder_lock.is_locked:
            return SAME_FOLDER
        return OTHER_FOLDER if self._seen else "this gateway has not reached Redis yet"

    def refresh(self) -> None:
        """Call several times in each lease."""
        with self._lock:
            if self._redis is None or not self._lock_folder():
                return
            seen, shared = self._seen, self._control.published()
            if shared and shared.claim:
                # A claim that was made on another Redis displaces nobody on this one.
                if not seen or (
                    seen.claim != shared.claim
                    and (seen.redis != self._redis or shared.claim.rank > seen.claim.rank)
                ):
                    seen = _Seen(claim=shared.claim, ours=False, redis=self._redis)
            elif not seen:
                seen = _Seen(claim=Claim(), ours=True, redis=self._redis)
            self._seen = seen.model_copy(update={"redis": self._redis})
            if self._seen != self._saved:
                with unless_full():
                    self._store.save(self._seen)
                    self._saved = self._seen

    def take_over(self) -> None:
        """Make this gateway's folder the deployment's, if it holds that folder."""
        self.refresh()
        with self._lock:
            if (seen := self._seen) and not seen.ours:
                claim = Claim(takeovers=seen.claim.takeovers + 1)
                self._store.save(taken := _Seen(claim=claim, ours=True, redis=seen.redis))
                self._seen = self._saved = taken

    def release(self) -> None:
        with self._lock:
            self._seen = None
            self._folder_lock.release()

    def _lock_folder(self) -> bool:
        if not self._folder_lock.is_locked and try_lock(self._folder_lock):
            try:
                self._seen = self._saved = self._store.load()
            except DamagedError as error:
                log.warning("%s, so this folder counts as a new one", error)
        return self._folder_lock.is_locked


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + parts.path
