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
    MAX_DEAD_LETTER_BYTES,
    MAX_DEAD_LETTERS,
    MAX_MESSAGES,
    Ack,
    Connection,
    Delivery,
    Group,
    Message,
    OverloadError,
    Queue,
    sharing_limit,
)

# Less than in Redis: here the monitor is never away, and the memory is the service's own.
MAX_BYTES = 256 << 20


@dataclass
class _Queue:
    unacked: dict[str, Delivery] = field(default_factory=dict)
    untaken: deque[str] = field(default_factory=deque)
    lease_ends: dict[str, float] = field(default_factory=dict)
    size: int = 0  # of the unacked bodies

    def remove(self, entry: str) -> None:
        self.size -= len(self.unacked.pop(entry).message.body)


@dataclass
class _Inbox:
    acks: list[Ack] = field(default_factory=list)
    expires: float = 0


class MemoryBus:
    connections: tuple[Connection, ...] = ()

    def __init__(
        self,
        lease: float = LEASE_SECONDS,
        max_messages: int = MAX_MESSAGES,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.lease = lease
        self._max_messages = max_messages
        self._max_bytes = max_bytes
        self._changed = threading.Condition()
        self._entries = itertools.count()
        self._queues = {queue: _Queue() for queue in Queue}
        self._inboxes: dict[str, _Inbox] = {}
        self._members: dict[Group, dict[str, tuple[bytes, float]]] = {group: {} for group in Group}
        self._settings: dict[str, bytes] = {}

    def addresses(self) -> list[tuple[str, int]]:
        return []

    def put(self, queue: Queue, message: Message) -> str:
        with self._changed:
            states = [self._queues[other] for other in sharing_limit(queue)]
            batches = sum(len(state.unacked) for state in states)
            size = sum(state.size for state in states) + len(message.body)
            if batches >= self._max_messages or (batches and size > self._max_bytes):
                raise OverloadError("the bus is full")
            return self._append(queue, message)

    def holds(self, queue: Queue, entry: str) -> bool:
        with self._changed:
            return entry in self._queues[queue].unacked

    def depths(self) -> dict[Queue, int]:
        with self._changed:
            return {queue: len(state.unacked) for queue, state in self._queues.items()}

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

    def ack(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        state = self._queues[delivery.queue]
        with self._changed:
            if state.lease_ends.pop(delivery.entry, None) is None:
                return False
            state.remove(delivery.entry)
            message = delivery.message
            ack = Ack(message.batch_id, delivery.queue, reply)
            if forward:
                entry = self._append(forward[0], replace(message, body=forward[1]))
                ack = replace(ack, forwarded_to=forward[0], entry=entry)
            if message.inbox:
                self._tell(message.inbox, ack)
            return True

    def acks(self, inbox: str, wait: float = 0) -> list[Ack]:
        with self._changed:
            self._changed.wait_for(lambda: inbox in self._inboxes, wait)
            return self._inboxes.pop(inbox, _Inbox()).acks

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

    def setting(self, name: str) -> bytes | None:
        return self._settings.get(name)

    def set_setting(self, name: str, value: bytes | None) -> None:
        if value is None:
            self._settings.pop(name, None)
        else:
            self._settings[name] = value

    def set_default(self, name: str, value: bytes) -> bytes:
        return self._settings.setdefault(name, value)

    def _append(self, queue: Queue, message: Message) -> str:
        state = self._queues[queue]
        entry = str(next(self._entries))
        state.unacked[entry] = Delivery(queue, entry, message, attempt=0)
        state.untaken.append(entry)
        state.size += len(message.body)
        while queue is Queue.DEAD_LETTER and len(state.untaken) > (
            MAX_DEAD_LETTERS if state.size <= MAX_DEAD_LETTER_BYTES else 1
        ):
            state.remove(state.untaken.popleft())
        self._changed.notify_all()
        return entry

    def _lend(self, state: _Queue, entry: str) -> Delivery:
        before = state.unacked[entry]
        state.unacked[entry] = replace(before, attempt=before.attempt + 1)
        state.lease_ends[entry] = time.monotonic() + self.lease
        return state.unacked[entry]

    def _end_lease_in(self, delivery: Delivery, seconds: float) -> None:
        lease_ends = self._queues[delivery.queue].lease_ends
        with self._changed:
            if delivery.entry in lease_ends:
                lease_ends[delivery.entry] = time.monotonic() + seconds

    def _tell(self, name: str, ack: Ack) -> None:
        now = time.monotonic()
        self._inboxes = {key: box for key, box in self._inboxes.items() if box.expires > now}
        inbox = self._inboxes.setdefault(name, _Inbox())
        inbox.acks.append(ack)
        inbox.expires = now + INBOX_SECONDS
        self._changed.notify_all()
