"""The bus carries bytes between the roles, in memory or through Redis.

A message stays on its queue until it is acked. Whoever takes it holds a lease, and another
consumer may reclaim it when that lapses. Only the first ack of a message has any effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from oddflow.errors import OddflowError

# How long a silent consumer keeps its messages and its place among the members.
LEASE_SECONDS = 6.0
# A message becomes a dead letter after failing, or outliving its consumer, this many times.
MAX_ATTEMPTS = 3
# Acks that nobody collects are dropped after this long.
INBOX_SECONDS = 300.0
# Each bus has a limit in bytes. This one bounds what many tiny messages cost beyond their bytes.
MAX_MESSAGES = 200_000
# Dead letters are kept only to be looked at.
MAX_DEAD_LETTERS = 16
MAX_DEAD_LETTER_BYTES = 64 << 20


class Queue(StrEnum):
    """The values name keys in Redis and label a metric, so they stay as they were released."""

    QUICK = "quick"  # small requests, which go ahead of everything else
    UPLOAD = "upload"
    FILE = "file"
    TAP = "tap"
    MONITOR = "findings"  # scored batches and record batches
    DEAD_LETTER = "set_aside"


WORKER_QUEUES = (Queue.QUICK, Queue.UPLOAD, Queue.FILE, Queue.TAP)
# No request waits for these: a worker forwards their results to the monitor.
MONITORED_QUEUES = (Queue.FILE, Queue.TAP)


def sharing_limit(queue: Queue) -> tuple[Queue, ...]:
    """The queues that count against one limit with this one.

    An ack is never refused, so a batch needs room for the scored batch that it will become.
    """
    unattended = (*MONITORED_QUEUES, Queue.MONITOR)
    return unattended if queue in unattended else (queue,)


class Group(StrEnum):
    """Kinds of member."""

    WORKERS = "workers"
    CONNECTIONS = "connections"  # every role, with the connections that are oddflow's own
    TAPS = "taps"  # capture workers that read a tap
    REQUESTS = "requests"  # gateways that ask the monitor for a change


class UnavailableError(OddflowError):
    """The bus or the scoring workers are away. Trying again later may work."""


class OverloadError(OddflowError):
    """There is no room for more work now."""


@dataclass(frozen=True)
class Message:
    batch_id: str  # the same when the batch is sent again
    inbox: str  # where its acks go; empty if none is wanted
    body: bytes


@dataclass(frozen=True)
class Delivery:
    queue: Queue
    entry: str
    message: Message
    attempt: int  # counted from 1
    blob: str = ""  # the key of its body, if version 1 put it on a cluster


@dataclass(frozen=True)
class Ack:
    """Tells a producer that its message has left a queue."""

    batch_id: str
    queue: Queue
    reply: bytes  # of a dead letter, the reason
    forwarded_to: Queue | None = None
    entry: str = ""  # on that queue


class Connection(NamedTuple):
    """One of oddflow's own, which taps leave out."""

    client: str
    server: str
    port: int


class Bus(Protocol):
    """Safe to share between threads. Any method may raise UnavailableError."""

    lease: float
    # This process's latest connections, with the addresses that the bus's server saw.
    connections: tuple[Connection, ...]

    def addresses(self) -> list[tuple[str, int]]:
        """The host and port of every server that is known so far. It asks them nothing."""

    def put(self, queue: Queue, message: Message) -> str:
        """Returns the entry's ID.

        Raises OverloadError if the queues that share its limit hold too many messages or bytes.
        """

    def holds(self, queue: Queue, entry: str) -> bool:
        """False once the entry is acked, or if the bus has lost it."""

    def depths(self) -> dict[Queue, int]:
        """The messages on each queue, taken or not."""

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        """Up to `count` new messages from each queue, waiting `wait` seconds for the first."""

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        """One message whose lease has lapsed."""

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        """Start these leases again."""

    def release(self, delivery: Delivery) -> None:
        """End a lease now, so that the message can be reclaimed."""

    def ack(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        """In one step: delete the message, put a new body on another queue, and tell the producer.

        The new message has the same batch ID and inbox. Returns False, and does nothing, if the
        message was already acked.
        """

    def acks(self, inbox: str, wait: float = 0) -> list[Ack]:
        """Empty an inbox, waiting `wait` seconds for the first ack."""

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        """Be a member for one lease, or leave with None."""

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        """The status of every member."""

    def setting(self, name: str) -> bytes | None: ...

    def set_setting(self, name: str, value: bytes | None) -> None:
        """None deletes it."""

    def set_default(self, name: str, value: bytes) -> bytes:
        """The setting, which becomes `value` if there is none."""


def dead_letter(bus: Bus, delivery: Delivery, why: str) -> bool:
    """Give up on a message. Returns False if it was already acked."""
    return bus.ack(delivery, why.encode(), (Queue.DEAD_LETTER, delivery.message.body))
