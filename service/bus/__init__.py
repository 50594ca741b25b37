"""The bus carries bytes between the roles, in memory or through Redis.

A message stays on its queue until it is finished. Whoever takes it holds a lease, and another
consumer may reclaim it when that lapses. Only the first `finish` of a message has any effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from oddflow.errors import OddflowError

# How long a silent consumer keeps its messages and its place among the members.
LEASE_SECONDS = 6.0
# A message is set aside after failing, or outliving its consumer, this many times.
ATTEMPTS = 3
# Replies that nobody collects are dropped after this long.
INBOX_SECONDS = 300.0
# Each bus has a limit in bytes. This one bounds what many tiny messages cost beyond their bytes.
QUEUE_LIMIT = 200_000
# Set-aside batches are kept only to be looked at, and can be large.
SET_ASIDE_LIMIT = 16
SET_ASIDE_BYTES = 64 << 20


class Queue(StrEnum):
    QUICK = "quick"  # small requests, which go ahead of everything else
    UPLOAD = "upload"
    FILE = "file"  # no request waits for these two: their results become findings
    TAP = "tap"
    FINDINGS = "findings"  # results, on their way to the monitor
    SET_ASIDE = "set_aside"


LANES = (Queue.QUICK, Queue.UPLOAD, Queue.FILE, Queue.TAP)
ALERTING_LANES = (Queue.FILE, Queue.TAP)


def sharing_room(queue: Queue) -> tuple[Queue, ...]:
    """The queues that count against one limit with this one.

    `finish` never refuses, so a batch needs room for the findings that it will become.
    """
    unattended = (*ALERTING_LANES, Queue.FINDINGS)
    return unattended if queue in unattended else (queue,)


class Group(StrEnum):
    """Kinds of member."""

    WORKERS = "workers"
    CONNECTIONS = "connections"  # every role, with the connections that are oddflow's own
    TAPS = "taps"  # capture workers that read a tap


class UnavailableError(OddflowError):
    """The bus or the scoring workers are away. Trying again later may work."""


class OverloadError(OddflowError):
    """There is no room for more work now."""


@dataclass(frozen=True)
class Message:
    ticket: str  # unique to the batch, and the same when it is sent again
    inbox: str  # where the reply goes; empty if none is wanted
    body: bytes


@dataclass(frozen=True)
class Delivery:
    queue: Queue
    entry: str
    message: Message
    attempt: int  # counted from 1
    blob: str = ""  # where the bus keeps the body, if not in the entry


class Bus(Protocol):
    """Safe to share between threads. Any method may raise UnavailableError."""

    lease: float

    def put(self, queue: Queue, message: Message) -> str:
        """Returns the entry's ID.

        Raises OverloadError if the queues that share its room hold too many messages or bytes.
        """

    def holds(self, queue: Queue, entry: str) -> bool:
        """False once the entry is finished, or if the bus has lost it."""

    def depths(self) -> dict[Queue, int]:
        """The unfinished messages on each queue."""

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        """Up to `count` new messages from each queue, waiting `wait` seconds for the first."""

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        """One message whose lease has lapsed."""

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        """Start these leases again."""

    def release(self, delivery: Delivery) -> None:
        """End a lease now, so that the message can be reclaimed."""

    def finish(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        """In one step: reply, put a new body on another queue, and delete the message.

        Returns False, and does nothing, if the message was already finished.
        """

    def replies(self, inbox: str, wait: float = 0) -> list[bytes]:
        """Empty an inbox, waiting `wait` seconds for the first reply."""

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        """Be a member for one lease, or leave with None."""

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        """The status of every member."""

    def claim(self, post: str, holder: str) -> bool:
        """Take or keep a post for one lease. False while another holds it."""

    def setting(self, name: str) -> bytes | None: ...

    def set_setting(self, name: str, value: bytes | None) -> None:
        """None deletes it."""
