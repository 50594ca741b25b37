"""Background loops, retries, and how the roles report an error that lasts.

An OddflowError or an OSError is the world's doing: an outage, a full disk, bad input. Any other
error is a bug in oddflow, which is counted and fails the probes.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import tenacity

from oddflow.errors import OddflowError
from oddflow.service.bus import OverloadError, UnavailableError

log = logging.getLogger("oddflow")

T = TypeVar("T")

RETRY_SECONDS = 0.25
# An outage can change its cause: a Redis that comes back may then refuse the password.
MAX_CAUSES_LOGGED = 6
# A bug fails /readyz for this long. It is more than a lease, so a batch that fails at each try
# keeps it failing.
BUG_SECONDS = 15.0
# A bug that keeps coming for this long fails /healthz too, so that the process is restarted.
LASTING_BUG_SECONDS = 60.0


class Bugs:
    """The bugs that this process has met, by activity."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.count = 0
        self._spells: dict[str, tuple[float, float]] = {}  # the first and last of the latest run

    def add(self, activity: str, lasting: bool = False) -> None:
        """`lasting` is for one that has ended its thread."""
        now = time.monotonic()
        with self._lock:
            self.count += 1
            first, last = self._spells.get(activity, (now, now))
            first = first if now - last < BUG_SECONDS else now
            self._spells[activity] = first, math.inf if lasting else max(now, last)

    def forget(self, activity: str) -> None:
        with self._lock:
            self._spells.pop(activity, None)

    def check(self, seconds: float = 0) -> None:
        """Raises UnavailableError if an activity has been failing for this long."""
        now = time.monotonic()
        with self._lock:
            for first, last in self._spells.values():
                if now - last < BUG_SECONDS and last - first >= seconds:
                    raise UnavailableError("a background task is failing: see the log")


bugs = Bugs()


class ErrorLog:
    """Logs an error when it starts and when it ends, and not at every try between."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._causes: set[object] = set()

    def report(self, error: BaseException) -> None:
        if is_bug := not isinstance(error, OddflowError | OSError):
            bugs.add(self._activity)
        cause = str(error) if isinstance(error, UnavailableError) else type(error)
        if cause not in self._causes and len(self._causes) < MAX_CAUSES_LOGGED:
            self._causes.add(cause)
            if is_bug:
                log.error("%s failed; please report this bug", self._activity, exc_info=error)
            else:
                log.warning("%s waits: %s", self._activity, error)

    def clear(self) -> None:
        if self._causes:
            log.info("%s goes on", self._activity)
        self._causes.clear()


@contextmanager
def repeating(activity: str, step: Callable[[], object], pause: float) -> Iterator[None]:
    """Call `step` again and again in a thread, through any error, until the block ends."""
    stop = threading.Event()
    errors = ErrorLog(activity)

    def loop() -> None:
        while not stop.is_set():
            try:
                step()
            except Exception as error:
                errors.report(error)
                stop.wait(max(pause, RETRY_SECONDS))
            else:
                errors.clear()
                stop.wait(pause)

    thread = threading.Thread(target=loop, name=activity, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        bugs.forget(activity)


def retry(
    step: Callable[[], T],
    seconds: float = math.inf,
    stop: threading.Event | None = None,
    *,
    activity: str = "oddflow",
    on: tuple[type[Exception], ...] = (UnavailableError, OverloadError),
    max_pause: float = RETRY_SECONDS,
) -> T:
    """Try `step` until it works. After `seconds`, or once `stop` is set, its error is raised.

    The pause doubles up to `max_pause`.
    """
    stop, errors = stop or threading.Event(), ErrorLog(activity)

    def report(attempt: tenacity.RetryCallState) -> None:
        if attempt.outcome and (error := attempt.outcome.exception()):
            errors.report(error)

    result = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(on),
        stop=tenacity.stop_after_delay(seconds) | tenacity.stop_when_event_set(stop),
        wait=tenacity.wait_exponential(RETRY_SECONDS, max_pause),
        sleep=tenacity.sleep_using_event(stop),
        before_sleep=report,
        reraise=True,
    )(step)
    errors.clear()
    return result
