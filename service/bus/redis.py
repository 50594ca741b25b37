"""The bus on Redis Streams.

The queues, inboxes and members carry one hash tag, so on a cluster they keep their order, one read
waits for them all, and one script finishes a batch. The bytes of the heavy queues, which are nearly
all the load, go there as blobs: keys that are spread over every master, and that entries name.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from oddflow.service.bus import (
    ALERTING_LANES,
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
    UnavailableError,
    scripts,
    sharing_room,
)
from oddflow.service.bus.login import SOCKET_SECONDS, Address, Login
from oddflow.service.bus.nodes import NodeError, Nodes, Word
from oddflow.service.runtime import log
from oddflow.settings import SettingsError

PREFIX = "{oddflow}:"
SIZES = f"{PREFIX}bytes"
# Leases belong to entries, so all consumers share one name and a dead one leaves nothing behind.
GROUP = CONSUMER = "oddflow"
LONGEST_BLOCK_SECONDS = SOCKET_SECONDS / 2
REPLIES_AT_ONCE = 1024
ROOM_BYTES = 1 << 30
# Shares of Redis's maxmemory at which new batches are refused. Findings that pile up leave room
# for requests, and those leave room for replies and models.
ALERTING_SHARE = 0.75
REQUEST_SHARE = 0.9
INLINE_QUEUES = (Queue.QUICK, Queue.SET_ASIDE)
# A process that dies between writing a blob and its entry leaves a key that nobody deletes.
BLOB_SECONDS = 7 * 24 * 3600
_EVICTING = re.compile(rb"\nmaxmemory:[1-9].*\nmaxmemory_policy:(?!noeviction)", re.DOTALL)
_NO_MEMORY = "the bus is full: Redis is near its maxmemory"


class RedisBus:
    def __init__(
        self,
        url: str,
        lease: float = LEASE_SECONDS,
        limit: int = QUEUE_LIMIT,
        room: int = ROOM_BYTES,
    ) -> None:
        self.lease = lease
        self._limit = limit
        self._room = room
        self._login = Login(url)
        self._nodes = Nodes(self._login)

    def check(self) -> None:
        """Refuse now what waiting cannot mend. A Redis that is away may yet come."""
        # Twice, because a Redis that starts between a try and the search for its fault misleads.
        if self._fault() and (fault := self._fault()):
            raise SettingsError(fault)
        with suppress(UnavailableError):  # it is away, or INFO is forbidden
            for address in self._masters():
                if _EVICTING.search(self._nodes.ask(address, "INFO", "memory")):
                    log.warning(
                        "Redis at %s may evict flows and findings when it is full; "
                        "set its maxmemory-policy to noeviction",
                        address,
                    )

    def addresses(self) -> list[tuple[str, int]]:
        """The host and port of every node that is known so far. It asks Redis nothing."""
        return sorted((host, port) for host, port in self._nodes.addresses if port)

    def put(self, queue: Queue, message: Message) -> str:
        share = ALERTING_SHARE if queue in ALERTING_LANES else REQUEST_SHARE
        # The same name each time, so that trying again and again leaves one blob.
        blob = self._store(queue, message, f"{queue}:{message.ticket}", share)
        keys = [SIZES, *map(_stream, (queue, *sharing_room(queue)))]
        limits = self._limit, self._room, share
        entry: bytes | int = self._run(scripts.PUT, keys, *limits, *_fields(message, blob))
        if isinstance(entry, bytes):
            return entry.decode()
        self._discard(blob)
        raise OverloadError("the bus is full" if entry == scripts.FULL else _NO_MEMORY)

    def holds(self, queue: Queue, entry: str) -> bool:
        return bool(self._run(scripts.HOLDS, [_stream(queue)], entry))

    def depths(self) -> dict[Queue, int]:
        return dict(zip(Queue, self._run(scripts.DEPTHS, [*map(_stream, Queue)]), strict=True))

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        streams = {_stream(queue): queue for queue in queues}
        command: list[Word] = ["XREADGROUP", "GROUP", GROUP, CONSUMER, "COUNT", count]
        if wait:
            command += ["BLOCK", _milliseconds(min(wait, LONGEST_BLOCK_SECONDS))]
        found = self._in_group(*command, "STREAMS", *streams, *">" * len(streams)) or []
        return self._open(
            [(streams[key.decode()], 1, *entry) for key, entries in found for entry in entries]
        )

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        lease = _milliseconds(self.lease)
        for queue in queues:
            group = _stream(queue), GROUP
            lapsed = self._in_group("XPENDING", *group, "IDLE", lease, "-", "+", 1)
            for entry, _, _, attempts in lapsed:
                # XCLAIM checks the idle time again, so only one of several consumers wins.
                won = self._in_group("XCLAIM", *group, CONSUMER, lease, entry)
                for delivery in self._open([(queue, attempts + 1, *claimed) for claimed in won]):
                    return delivery
        return None

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        for queue in {delivery.queue for delivery in deliveries}:
            self._lend(queue, [each.entry for each in deliveries if each.queue is queue], idle=0)

    def release(self, delivery: Delivery) -> None:
        self._lend(delivery.queue, [delivery.entry], self.lease)

    def finish(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        return self._finish(delivery, len(delivery.message.body), reply, forward)

    def replies(self, inbox: str, wait: float = 0) -> list[bytes]:
        key = _inbox(inbox)
        if not wait:
            return self._call("LPOP", key, REPLIES_AT_ONCE) or []
        seconds = _milliseconds(min(wait, LONGEST_BLOCK_SECONDS)) / 1000
        found = self._call("BLMPOP", seconds, 1, key, "LEFT", "COUNT", REPLIES_AT_ONCE)
        return found[1] if found else []

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        if status is None:
            self._call("HDEL", _members(group), name)
        else:
            self._run(scripts.ANNOUNCE, [_members(group)], name, status, _milliseconds(self.lease))

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        return list(self._run(scripts.MEMBERS, [_members(group)]))

    def claim(self, post: str, holder: str) -> bool:
        key = f"{PREFIX}post:{post}"
        return bool(self._run(scripts.CLAIM, [key], holder, _milliseconds(self.lease)))

    def setting(self, name: str) -> bytes | None:
        value: bytes | None = self._call("GET", f"{PREFIX}setting:{name}")
        return value

    def set_setting(self, name: str, value: bytes | None) -> None:
        key = f"{PREFIX}setting:{name}"
        self._call(*(("DEL", key) if value is None else ("SET", key, value)))

    def _masters(self) -> set[Address]:
        return {address for _, address in self._nodes.masters()} or {self._login.address}

    def _fault(self) -> str | None:
        try:
            keys = (PREFIX, _blob("", "")) if self._nodes.masters() else (PREFIX,)
            for address in self._masters():
                for key in keys:
                    check = "EVAL", scripts.FORBIDDEN, 0, key, *scripts.COMMANDS
                    if command := self._nodes.ask(address, *check):
                        return (
                            f"Redis at {address} does not give this user enough rights: it needs "
                            f"{command.decode()} on keys like {{oddflow*"
                        )
        except NodeError as failure:
            if fault := self._login.fault(failure.address, failure.error):
                return f"Redis at {failure.address} {fault}"
        return None

    def _finish(
        self,
        delivery: Delivery,
        size: int,
        reply: bytes = b"",
        forward: tuple[Queue, bytes] | None = None,
    ) -> bool:
        keys = [SIZES, _stream(delivery.queue), _inbox(delivery.message.inbox)]
        reply = reply if delivery.message.inbox else b""
        values: list[Word] = [GROUP, delivery.entry, -size, reply, int(INBOX_SECONDS)]
        blob = ""
        if forward:
            queue, message = forward[0], Message(delivery.message.ticket, "", forward[1])
            blob = self._store(queue, message, f"{queue}:{uuid4().hex}", share=0)
            keys.append(_stream(queue))
            kept = SET_ASIDE_LIMIT if queue is Queue.SET_ASIDE else 0
            values += [kept, SET_ASIDE_BYTES, *_fields(message, blob)]
        first = bool(self._run(scripts.FINISH, keys, *values))
        self._discard(delivery.blob if first else blob)
        return first

    def _store(self, queue: Queue, message: Message, name: str, share: float) -> str:
        """The key of the message's new blob, or "" if the body belongs in its entry."""
        if queue in INLINE_QUEUES or not self._nodes.masters():
            return ""
        blob = _blob(message.ticket, name)
        if not self._run(scripts.STORE, [blob], message.body, BLOB_SECONDS, share):
            raise OverloadError(_NO_MEMORY)
        return blob

    def _discard(self, blob: str) -> None:
        if blob:
            with suppress(UnavailableError):  # it expires
                self._nodes.call(blob, "DEL", blob)

    def _open(self, entries: Sequence[tuple[Any, ...]]) -> list[Delivery]:
        """Each is a queue, an attempt, and an entry's ID and fields as Redis gives them."""
        lent = [_delivery(*entry) for entry in entries]
        try:
            return [whole for delivery, size in lent if (whole := self._fetch(delivery, size))]
        except UnavailableError:
            # A node that is away is not the batches' fault, so this try does not count.
            for delivery, _ in lent:
                uncounted = "RETRYCOUNT", delivery.attempt - 1
                self._lend(delivery.queue, [delivery.entry], self.lease, *uncounted)
            raise

    def _fetch(self, delivery: Delivery, size: int) -> Delivery | None:
        if not delivery.blob:
            return delivery
        if (body := self._nodes.call(delivery.blob, "GET", delivery.blob)) is not None:
            return replace(delivery, message=replace(delivery.message, body=body))
        # With the entry gone and no reply, a producer sends its batch again.
        if self._finish(delivery, size) and delivery.queue is Queue.FINDINGS:
            log.warning("a node of the Redis cluster has lost a batch of findings")
        return None

    def _lend(self, queue: Queue, entries: Sequence[str], idle: float, *options: Word) -> None:
        # JUSTID leaves the count of deliveries as it is.
        claim: list[Word] = ["XCLAIM", _stream(queue), GROUP, CONSUMER, 0, *entries]
        self._in_group(*claim, "IDLE", _milliseconds(idle), *options, "JUSTID")

    def _in_group(self, *command: Word) -> Any:
        """On a new or emptied Redis, make the consumer groups first."""
        try:
            return self._call(*command)
        except NodeError as failure:
            if not str(failure.error).startswith(("NOGROUP", "UNBLOCKED")):
                raise
        self._run(scripts.MAKE_GROUPS, [*map(_stream, Queue)], GROUP)
        return self._call(*command)

    def _call(self, *command: Word) -> Any:
        return self._nodes.call(PREFIX, *command)

    def _run(self, script: str, keys: Sequence[str], *values: Word) -> Any:
        return self._nodes.call(keys[0], "EVAL", script, len(keys), *keys, *values)


def _stream(queue: Queue) -> str:
    return f"{PREFIX}queue:{queue}"


def _inbox(name: str) -> str:
    return f"{PREFIX}inbox:{name}"


def _members(group: Group) -> str:
    return f"{PREFIX}members:{group}"


def _blob(ticket: str, name: str) -> str:
    """A batch and its findings share a node, so a batch that could be read can be finished."""
    return f"{{oddflow-{zlib.crc32(ticket.encode()):08x}}}:{name}"


def _milliseconds(seconds: float) -> int:
    """At least 1, because 0 means for ever."""
    return max(1, round(seconds * 1000))


def _fields(message: Message, blob: str) -> tuple[Word, ...]:
    return len(message.body), message.ticket, message.inbox, b"" if blob else message.body, blob


def _delivery(queue: Queue, attempt: int, entry: bytes, words: list[bytes]) -> tuple[Delivery, int]:
    """With the size of its body, which a blob may no longer have."""
    fields = dict(zip(words[::2], words[1::2], strict=True))
    ticket, inbox, blob, size = (
        fields.get(name, b"").decode(errors="replace")
        for name in (b"ticket", b"inbox", b"blob", b"size")
    )
    message = Message(ticket, inbox, fields.get(b"body", b""))
    return Delivery(queue, entry.decode(), message, attempt, blob), int(size or 0)
