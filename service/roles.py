"""What a process does to become one of the service's roles."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.members import OwnConnections
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import bugs, log, repeating

if TYPE_CHECKING:
    from oddflow.service.worker.loop import ScoringWorker

# Python's default of 5 ms would stall the scoring thread behind JSON at every call into a GPU.
SWITCH_SECONDS = 0.0005
TRIM_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def start(redis_url: str | None) -> tuple[Bus, Metrics]:
    """Set up the log, and open Redis or a bus in memory."""
    for number in _STOP_SIGNALS:
        signal.signal(number, _end_now)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO)
    threading.excepthook = _thread_died
    os.umask(0o077)  # what the service writes says who talked to whom
    bus = MemoryBus() if redis_url is None else _open_redis(redis_url)
    return bus, Metrics(bus)


def _thread_died(death: threading.ExceptHookArgs) -> None:
    name = death.thread.name if death.thread else "a thread"
    bugs.add(name, lasting=True)
    log.error("%s has ended; please report this bug", name, exc_info=death.exc_value)


def _end_now(number: int, _: object) -> None:
    """Numba and torch can swallow a KeyboardInterrupt, or turn it into a traceback."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process ignores a signal that it does not handle


def _open_redis(url: str) -> Bus:
    from oddflow.service.bus.redis import RedisBus

    bus = RedisBus(url)
    bus.check()
    return bus


def own_connections(bus: Bus, receivers: Sequence[tuple[str, int]] = ()) -> OwnConnections:
    """Those of this process: to Redis, and to the receivers of its alerts."""
    return OwnConnections(bus, lambda: receivers)


@contextmanager
def in_service(own: OwnConnections) -> Iterator[threading.Event]:
    """Enter when start-up is over. SIGTERM or Ctrl-C sets the event; a second ends the process."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, _end_now)
        # In a thread, because the interrupted code may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    tune_interpreter()
    with own.announcing(), repeating("giving back memory", _trim_heaps, TRIM_SECONDS):
        yield stop


def _trim_heaps() -> None:
    """glibc keeps freed memory in a heap for each thread, so each would stay at its own peak."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # or each full collection walks every imported module, in the middle of a request


@contextmanager
def working(worker: ScoringWorker, stop: threading.Event) -> Iterator[None]:
    """Score in a thread until the block ends. If the worker fails, `stop` is set."""
    leave = threading.Event()
    with suppress(UnavailableError):
        worker.heartbeat()  # so that a gateway in this process is ready from its first request
    with ThreadPoolExecutor(1, "scoring") as thread:
        running = thread.submit(worker.run, leave)
        running.add_done_callback(lambda _: stop.set())
        try:
            yield
        finally:
            leave.set()
            running.result()  # its fault is the cause of any other
