"""The bus of a service that runs in one process."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from oddflow.service.bus import (
    INBOX_SECONDS,
    LEASE_SECONDS,
    QUEUE_LIMIT,
    SET_ASIDE_BYTES,
    SET_ASIDE_LIMIT,
    Delivery,
    Group,
    Message,
    OverloadError,
    Queue,
    sharing_room,
)

# Less than in Redis: here the monitor is never away, and the memory is the service's own.
ROOM_BYTES = 256 << 20


@dataclass
class _Queue:
    unfinished: dict[str, Delivery] = field(default_factory=dict)
    untaken: deque[str] = field(default_factory=deque)
    lease_ends: dict[str, float] = field(default_factory=dict)
    size: int = 0  # of the unfinished bodies

    def remove(self, entry: str) -> None:
        self.size -= len(self.unfinished.pop(entry).message.body)


@dataclass
class _Inbox:
    replies: list[bytes] = field(default_factory=list)
    expires: float = 0


class MemoryBus:
    def __init__(
        self, lease: float = LEASE_SECONDS, limit: int = QUEUE_LIMIT, room: int = ROOM_BYTES
    ) -> None:
        self.lease = lease
        self._limit = limit
        self._room = room
        self._changed = threading.Condition()
        self._entries = itertools.count()
        self._queues = {queue: _Queue() for queue in Queue}
        self._inboxes: dict[str, _Inbox] = {}
        self._members: dict[Group, dict[str, tuple[bytes, float]]] = {group: {} for group in Group}
        self._posts: dict[str, tuple[str, float]] = {}
        self._settings: dict[str, bytes] = {}

    def put(self, queue: Queue, message: Message) -> str:
        with self._changed:
            states = [self._queues[other] for other in sharing_room(queue)]
            batches = sum(len(state.unfinished) for state in states)
            size = sum(state.size for state in states) + len(message.body)
            if batches >= self._limit or (batches and size > self._room):
                raise OverloadError("the bus is full")
            return self._append(queue, message)

    def holds(self, queue: Queue, entry: str) -> bool:
        with self._changed:
            return entry in self._queues[queue].unfinished

    def depths(self) -> dict[Queue, int]:
        with self._changed:
            return {queue: len(state.unfinished) for queue, state in self._queues.items()}

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        states = [self._queues[queue] for queue in queues]
        with self._changed:
            self._changed.wait_for(lambda: any(state.untaken for state in states), wait)
            return [
                self._lend(state, state.untaken.popleft())
                for state in states
                for _ in range(min(count, len(state.untaken)))
            ]

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        with self._changed:
            for queue in queues:
                state = self._queues[queue]
                for entry, end in state.lease_ends.items():
                    if end <= time.monotonic():
                        return self._lend(state, entry)
            return None

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._end_lease_in(delivery, self.lease)

    def release(self, delivery: Delivery) -> None:
        self._end_lease_in(delivery, 0)

    def finish(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        state = self._queues[delivery.queue]
        with self._changed:
            if state.lease_ends.pop(delivery.entry, None) is None:
                return False
            state.remove(delivery.entry)
            if reply and delivery.message.inbox:
                self._reply(delivery.message.inbox, reply)
            if forward:
                self._append(forward[0], Message(delivery.message.ticket, "", forward[1]))
            return True

    def replies(self, inbox: str, wait: float = 0) -> list[bytes]:
        with self._changed:
            self._changed.wait_for(lambda: inbox in self._inboxes, wait)
            return self._inboxes.pop(inbox, _Inbox()).replies

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        with self._changed:
            if status is None:
                self._members[group].pop(name, None)
            else:
                self._members[group][name] = status, time.monotonic() + self.lease

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        with self._changed:
            now = time.monotonic()
            return [status for status, end in self._members[group].values() if end > now]

    def claim(self, post: str, holder: str) -> bool:
        with self._changed:
            present, end = self._posts.get(post, (holder, 0))
            if present != holder and end > time.monotonic():
                return False
            self._posts[post] = holder, time.monotonic() + self.lease
            return True

    def setting(self, name: str) -> bytes | None:
        return self._settings.get(name)

    def set_setting(self, name: str, value: bytes | None) -> None:
        if value is None:
            self._settings.pop(name, None)
        else:
            self._settings[name] = value

    def _append(self, queue: Queue, message: Message) -> str:
        state = self._queues[queue]
        entry = str(next(self._entries))
        state.unfinished[entry] = Delivery(queue, entry, message, attempt=0)
        state.untaken.append(entry)
        state.size += len(message.body)
        while queue is Queue.SET_ASIDE and len(state.untaken) > (
            SET_ASIDE_LIMIT if state.size <= SET_ASIDE_BYTES else 1
        ):
            state.remove(state.untaken.popleft())
        self._changed.notify_all()
        return entry

    def _lend(self, state: _Queue, entry: str) -> Delivery:
        before = state.unfinished[entry]
        state.unfinished[entry] = replace(before, attempt=before.attempt + 1)
        state.lease_ends[entry] = time.monotonic() + self.lease
        return state.unfinished[entry]

    def _end_lease_in(self, delivery: Delivery, seconds: float) -> None:
        lease_ends = self._queues[delivery.queue].lease_ends
        with self._changed:
            if delivery.entry in lease_ends:
                lease_ends[delivery.entry] = time.monotonic() + seconds

    def _reply(self, name: str, reply: bytes) -> None:
        now = time.monotonic()
        self._inboxes = {key: box for key, box in self._inboxes.items() if box.expires > now}
        inbox = self._inboxes.setdefault(name, _Inbox())
        inbox.replies.append(reply)
        inbox.expires = now + INBOX_SECONDS
        self._changed.notify_all()
