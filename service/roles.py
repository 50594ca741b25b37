"""What a process does to become one of the service's roles."""

from __future__ import annotations

import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.loops import log
from oddflow.service.metrics import Metrics
from oddflow.service.tap.connections import OwnConnections

if TYPE_CHECKING:
    from oddflow.service.worker import ScoringWorker

# Python's default of 5 ms would stall the scoring thread behind JSON at every call into a GPU.
SWITCH_SECONDS = 0.0005


def start(redis_url: str | None) -> tuple[Bus, Metrics]:
    """Set up the log, and open Redis or a bus in memory."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO)
    bus = MemoryBus() if redis_url is None else _open_redis(redis_url)
    return bus, Metrics(bus)


def _open_redis(url: str) -> Bus:
    from oddflow.service.bus.redis import RedisBus

    bus = RedisBus(url)
    bus.check()
    return bus


def own_connections(bus: Bus, receivers: Sequence[tuple[str, int]] = ()) -> OwnConnections:
    """Those of this process: to Redis, and to the receivers of its alerts."""
    redis = getattr(bus, "addresses", list)  # a bus in memory has none
    return OwnConnections(bus, lambda: [*redis(), *receivers])


def become_service() -> threading.Event:
    """Call when start-up is over. SIGTERM or Ctrl-C sets the event; a second ends the process."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        # In a thread, because the interrupted code may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in signals:
        signal.signal(number, on_signal)
    tune_interpreter()
    return stop


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # or each full collection walks every imported module, in the middle of a request


@contextmanager
def working(worker: ScoringWorker, stop: threading.Event) -> Iterator[None]:
    """Score in a thread until the block ends. If the worker fails, `stop` is set."""
    leave = threading.Event()
    with suppress(UnavailableError):
        worker.beat()  # so that a gateway in this process is ready from its first request
    with ThreadPoolExecutor(1, "scoring") as thread:
        running = thread.submit(worker.run, leave)
        running.add_done_callback(lambda _: stop.set())
        try:
            yield
        finally:
            leave.set()
            running.result()  # its fault is the cause of any other
