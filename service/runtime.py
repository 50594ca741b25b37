"""Background loops, and how the roles log a fault that lasts."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from oddflow.errors import OddflowError
from oddflow.service.bus import OverloadError, UnavailableError

log = logging.getLogger("oddflow")

T = TypeVar("T")

RETRY_SECONDS = 0.25
# An outage can change its cause: a Redis that comes back may then refuse the password.
CAUSES_LOGGED = 6


class Trouble:
    """Logs a fault when it starts and when it ends, and not at every try between."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._causes: set[str] = set()

    def report(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, UnavailableError) else ""
        if cause not in self._causes and len(self._causes) < CAUSES_LOGGED:
            self._causes.add(cause)
            expected = isinstance(error, OddflowError | OSError)
            log.warning("%s waits: %s", self._activity, error, exc_info=not expected)

    def clear(self) -> None:
        if self._causes:
            log.info("%s goes on", self._activity)
        self._causes.clear()


@contextmanager
def repeating(activity: str, step: Callable[[], object], pause: float) -> Iterator[None]:
    """Call `step` again and again in a thread, through any error, until the block ends."""
    stop = threading.Event()
    trouble = Trouble(activity)

    def loop() -> None:
        while not stop.is_set():
            try:
                step()
            except Exception as error:
                trouble.report(error)
                stop.wait(max(pause, RETRY_SECONDS))
            else:
                trouble.clear()
                stop.wait(pause)

    thread = threading.Thread(target=loop, name=activity, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def persist(step: Callable[[], T], seconds: float, stop: threading.Event | None = None) -> T:
    """Try `step` through an outage, for this long or until `stop` is set."""
    stop = stop or threading.Event()
    deadline = time.monotonic() + seconds
    trouble = Trouble("oddflow")
    while True:
        try:
            return step()
        except (UnavailableError, OverloadError) as error:
            if time.monotonic() > deadline or stop.is_set():
                raise
            trouble.report(error)
            stop.wait(RETRY_SECONDS)
