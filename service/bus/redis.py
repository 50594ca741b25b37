"""The bus on Redis Streams.

Every key carries one hash tag, so the scripts and the reads of several streams stay in one
slot of a Redis Cluster.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from oddflow.service.bus import (
    ALERTING_LANES,
    INBOX_SECONDS,
    LEASE_SECONDS,
    QUEUE_LIMIT,
    SET_ASIDE_LIMIT,
    Delivery,
    Group,
    Message,
    OverloadError,
    Queue,
    UnavailableError,
)
from oddflow.settings import SettingsError

PREFIX = "{oddflow}:"
# Leases belong to entries, so all consumers share one name and a dead one leaves nothing behind.
GROUP = CONSUMER = "oddflow"
SOCKET_SECONDS = 5.0
LONGEST_BLOCK_SECONDS = SOCKET_SECONDS / 2
REPLIES_AT_ONCE = 1024

# KEYS: queue, findings. ARGV: limit, whether findings count, ticket, inbox, body.
_PUT = """
local limit = tonumber(ARGV[1])
if redis.call('XLEN', KEYS[1]) >= limit then return false end
if ARGV[2] == '1' and redis.call('XLEN', KEYS[2]) >= limit then return false end
return redis.call('XADD', KEYS[1], '*', 'ticket', ARGV[3], 'inbox', ARGV[4], 'body', ARGV[5])
"""
# KEYS: queue, inbox, next queue. ARGV: group, entry, reply, its lifetime, ticket, body, limit.
_FINISH = """
if redis.call('XACK', KEYS[1], ARGV[1], ARGV[2]) == 0 then return 0 end
if ARGV[3] ~= '' then
    redis.call('RPUSH', KEYS[2], ARGV[3])
    redis.call('EXPIRE', KEYS[2], ARGV[4])
end
if KEYS[3] then
    redis.call('XADD', KEYS[3], '*', 'ticket', ARGV[5], 'inbox', '', 'body', ARGV[6])
    if ARGV[7] ~= '0' then redis.call('XTRIM', KEYS[3], 'MAXLEN', ARGV[7]) end
end
redis.call('XDEL', KEYS[1], ARGV[2])
return 1
"""
# In a script, so that the body does not cross the network.
_HOLDS = "return #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])"
# KEYS: post. ARGV: holder, lease.
_CLAIM = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class RedisBus:
    def __init__(self, url: str, lease: float = LEASE_SECONDS, limit: int = QUEUE_LIMIT) -> None:
        self.lease = lease
        self._limit = limit
        self._redis: Any = _client(url)
        options = self._redis.get_connection_kwargs()
        self._password = options.get("password")
        self._place = options.get("path") or (
            f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        )
        self._put = self._redis.register_script(_PUT)
        self._finish = self._redis.register_script(_FINISH)
        self._holds = self._redis.register_script(_HOLDS)
        self._claim = self._redis.register_script(_CLAIM)

    def check(self) -> None:
        """Refuse now what waiting cannot mend. A Redis that is away may yet come."""
        with suppress(UnavailableError), self._errors():
            try:
                self._redis.ping()
            except redis.AuthenticationError:
                raise SettingsError(
                    f"Redis at {self._place} refused the login; check the password in --redis"
                ) from None
            except TypeError:
                raise SettingsError("--redis has an option that redis-py does not know") from None

    def put(self, queue: Queue, message: Message) -> str:
        alerting = int(queue in ALERTING_LANES)
        with self._errors():
            try:
                entry: bytes | None = self._put(
                    [_stream(queue), _stream(Queue.FINDINGS)],
                    [self._limit, alerting, message.ticket, message.inbox, message.body],
                )
            except redis.OutOfMemoryError:
                entry = None
        if entry is None:
            raise OverloadError("the bus is full")
        return entry.decode()

    def holds(self, queue: Queue, entry: str) -> bool:
        with self._errors():
            return bool(self._holds([_stream(queue)], [entry]))

    def depths(self) -> dict[Queue, int]:
        with self._errors(), self._redis.pipeline(transaction=False) as pipeline:
            for queue in Queue:
                pipeline.xlen(_stream(queue))
            return dict(zip(Queue, pipeline.execute(), strict=True))

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        streams = {_stream(queue): queue for queue in queues}
        block = _milliseconds(min(wait, LONGEST_BLOCK_SECONDS)) if wait else None
        for _ in range(2):  # the first try may find that the groups must be made
            with self._errors(), self._groups():
                found = self._redis.xreadgroup(
                    GROUP, CONSUMER, dict.fromkeys(streams, ">"), count, block
                )
                return [
                    _delivery(streams[stream.decode()], entry, fields, attempt=1)
                    for stream, entries in found
                    for entry, fields in entries
                ]
        return []

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        lease = _milliseconds(self.lease)
        with self._errors(), self._groups():
            for queue in queues:
                stream = _stream(queue)
                for lapsed in self._redis.xpending_range(stream, GROUP, "-", "+", 1, idle=lease):
                    # XCLAIM checks the idle time again, so only one of several consumers wins.
                    won = self._redis.xclaim(stream, GROUP, CONSUMER, lease, [lapsed["message_id"]])
                    for entry, fields in won:
                        return _delivery(queue, entry, fields, lapsed["times_delivered"] + 1)
        return None

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        self._set_idle(deliveries, 0)

    def release(self, delivery: Delivery) -> None:
        self._set_idle([delivery], _milliseconds(self.lease))

    def finish(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        keys = [_stream(delivery.queue), _inbox(delivery.message.inbox)]
        values: list[str | bytes | int] = [GROUP, delivery.entry, reply, int(INBOX_SECONDS)]
        if forward:
            queue, body = forward
            keys.append(_stream(queue))
            limit = SET_ASIDE_LIMIT if queue is Queue.SET_ASIDE else 0
            values += [delivery.message.ticket, body, limit]
        with self._errors():
            return bool(self._finish(keys, values))

    def replies(self, inbox: str, wait: float = 0) -> list[bytes]:
        key = _inbox(inbox)
        with self._errors():
            if not wait:
                return self._redis.lpop(key, REPLIES_AT_ONCE) or []
            seconds = _milliseconds(min(wait, LONGEST_BLOCK_SECONDS)) / 1000
            found = self._redis.blmpop(seconds, 1, key, direction="LEFT", count=REPLIES_AT_ONCE)
            return found[1] if found else []

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        key = f"{PREFIX}{group}:{name}"
        with self._errors():
            if status is None:
                self._redis.delete(key)
            else:
                self._redis.set(key, status, px=_milliseconds(self.lease))
                self._redis.sadd(f"{PREFIX}{group}", key)

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        with self._errors():
            keys = list(self._redis.smembers(f"{PREFIX}{group}"))
            statuses = dict(zip(keys, self._redis.mget(keys), strict=True)) if keys else {}
            if gone := [key for key, status in statuses.items() if status is None]:
                self._redis.srem(f"{PREFIX}{group}", *gone)
            return [status for status in statuses.values() if status is not None]

    def claim(self, post: str, holder: str) -> bool:
        with self._errors():
            return bool(self._claim([f"{PREFIX}post:{post}"], [holder, _milliseconds(self.lease)]))

    def setting(self, name: str) -> bytes | None:
        with self._errors():
            value: bytes | None = self._redis.get(f"{PREFIX}setting:{name}")
            return value

    def set_setting(self, name: str, value: bytes | None) -> None:
        key = f"{PREFIX}setting:{name}"
        with self._errors():
            if value is None:
                self._redis.delete(key)
            else:
                self._redis.set(key, value)

    def _set_idle(self, deliveries: Sequence[Delivery], idle: int) -> None:
        with self._errors(), self._groups():
            for queue in {delivery.queue for delivery in deliveries}:
                entries = [delivery.entry for delivery in deliveries if delivery.queue is queue]
                # JUSTID leaves the count of deliveries as it is.
                self._redis.xclaim(
                    _stream(queue), GROUP, CONSUMER, 0, entries, idle=idle, justid=True
                )

    @contextmanager
    def _groups(self) -> Iterator[None]:
        """On a new or emptied Redis, abandon the block and make the consumer groups."""
        try:
            yield
        except redis.ResponseError as error:
            if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
                raise
            for queue in Queue:
                try:
                    self._redis.xgroup_create(_stream(queue), GROUP, id="0", mkstream=True)
                except redis.ResponseError as refusal:
                    if not str(refusal).startswith("BUSYGROUP"):
                        raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # Redis quotes the arguments of a command that it does not know.
            cause = str(error).replace(self._password, "***") if self._password else str(error)
            raise UnavailableError(f"Redis at {self._place} is unavailable: {cause}") from None


def _client(url: str) -> redis.Redis:
    """No message here may quote the URL, or a parser's complaint about it: both hold passwords."""
    try:
        parts = urlsplit(url.strip())
        if "@" not in parts.path + parts.fragment and (parts.password or "@" not in parts.query):
            return redis.Redis.from_url(
                parts.geturl() if parts.netloc else url.strip(),
                protocol=2,
                socket_timeout=SOCKET_SECONDS,
                socket_connect_timeout=SOCKET_SECONDS,
                socket_keepalive=True,
                # Callers know which commands are safe to repeat; a stale connection in the pool
                # is replaced before it is used.
                retry=Retry(NoBackoff(), 0),
                max_connections=2**31,
            )
    except ValueError:
        pass
    raise SettingsError(
        "--redis must look like redis://[:PASSWORD@]HOST[:PORT][/DB], rediss://... or "
        "unix://PATH, with special characters in the password percent-encoded"
    )


def _stream(queue: Queue) -> str:
    return f"{PREFIX}queue:{queue}"


def _inbox(name: str) -> str:
    return f"{PREFIX}inbox:{name}"


def _milliseconds(seconds: float) -> int:
    """At least 1, because 0 means for ever."""
    return max(1, round(seconds * 1000))


def _delivery(queue: Queue, entry: bytes, fields: dict[bytes, bytes], attempt: int) -> Delivery:
    ticket, inbox = (fields.get(key, b"").decode(errors="replace") for key in (b"ticket", b"inbox"))
    message = Message(ticket, inbox, fields.get(b"body", b""))
    return Delivery(queue, entry.decode(), message, attempt)
