"""Running an iterator ahead of its consumer. The kernels release the GIL, so the two overlap."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

AHEAD = 2


@dataclass(frozen=True)
class _End:
    error: Exception | None


class Prefetch(Generic[T]):
    def __init__(self, items: Iterable[T]) -> None:
        self.ended = False
        self.error: Exception | None = None  # what ended the iterator, if it raised
        self._closed = False
        self._ready: queue.Queue[T | _End] = queue.Queue(AHEAD)
        threading.Thread(target=self._fill, args=[items], name="prefetch", daemon=True).start()

    def poll(self, wait: float) -> T | None:
        """None if nothing comes in time, or if the iterator has ended."""
        if self.ended:
            return None
        try:
            item = self._ready.get(timeout=wait)
        except queue.Empty:
            return None
        if isinstance(item, _End):
            self.ended, self.error = True, item.error
            return None
        return item

    def close(self) -> None:
        """Let the thread end after the item that it is making."""
        self._closed = self.ended = True
        with suppress(queue.Empty):
            while True:
                self._ready.get_nowait()

    def _fill(self, items: Iterable[T]) -> None:
        error = None
        try:
            for item in items:
                self._ready.put(item)
                if self._closed:
                    return
        except Exception as raised:
            error = raised
        self._ready.put(_End(error))
