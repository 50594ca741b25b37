"""Regrouping heads into batches, by size and by deadline."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable

from oddflow.prefetch import Prefetch
from oddflow.traffic.heads import Heads

# Flows wait this long for a batch to fill.
FILL_SECONDS = 0.1


class Backlog:
    """Reads `source` in a thread of its own, but only a little ahead of what is taken."""

    def __init__(self, source: Iterable[Heads]) -> None:
        self.source = Prefetch(source)
        self.flows = 0
        self._waiting: deque[Heads] = deque()
        self._due_at = 0.0

    @property
    def ended(self) -> bool:
        return self.source.ended and not self.flows

    def fill(self, size: int, wait: float = FILL_SECONDS / 2) -> None:
        """Read until there are `size` flows, for `wait` seconds at most."""
        deadline = time.monotonic() + wait
        while self.flows < size:
            heads = self.source.poll(max(0, deadline - time.monotonic()))
            if heads is None:
                return
            if not len(heads):
                continue
            if not self.flows:
                self._due_at = time.monotonic() + FILL_SECONDS
            self._waiting.append(heads)
            self.flows += len(heads)

    def is_due(self, size: int) -> bool:
        late = self.source.ended or time.monotonic() > self._due_at
        return self.flows >= (1 if late else size)

    def take(self, size: int) -> Heads:
        """The oldest flows, `size` at most."""
        parts: list[Heads] = []
        while self._waiting and size:
            heads = self._waiting.popleft()
            if len(heads) > size:
                self._waiting.appendleft(heads.slice(size, len(heads)))
                heads = heads.slice(0, size)
            parts.append(heads)
            size -= len(heads)
            self.flows -= len(heads)
        return parts[0] if len(parts) == 1 else Heads.concat(parts)
