"""Which of several gateways is the monitor."""

from __future__ import annotations

import time
from pathlib import Path
from uuid import uuid4

from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.state import identity, try_lock

POST = "monitor"
_PULSE_SETTING = "monitor_pulse"


class Election:
    """The winner has locked its state folder, and holds a post on the bus in its name."""

    def __init__(self, bus: Bus, state: Path) -> None:
        self._bus = bus
        self._state = state
        self._identity = identity(state)
        self._lock = try_lock(state)
        self._pulse: bytes | None = None
        self._pulse_at = time.monotonic()
        self.won = self.has_folder  # until the bus says no, so that history is served in an outage

    @property
    def has_folder(self) -> bool:
        return self._lock is not None

    def stand(self) -> None:
        """Call several times in each lease."""
        self._lock = self._lock or try_lock(self._state)
        if self._lock and (self.won or self._monitor_is_silent()):
            self.won = self._bus.claim(POST, self._identity)
        if self.won:
            self._bus.set_setting(_PULSE_SETTING, uuid4().bytes)

    def free_folder(self) -> None:
        if self._lock:
            self._lock.release()

    def _monitor_is_silent(self) -> bool:
        """After an outage of Redis the post is free too, and the monitor must get it back: the
        alert history is in its folder.
        """
        try:
            pulse = self._bus.setting(_PULSE_SETTING)
        except UnavailableError:
            self._pulse_at = time.monotonic()
            raise
        if pulse != self._pulse:
            self._pulse, self._pulse_at = pulse, time.monotonic()
        return time.monotonic() - self._pulse_at > self._bus.lease
