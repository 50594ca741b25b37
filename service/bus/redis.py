"""The bus on Redis Streams, on one server or on a cluster.

Every key has one hash tag, so that on a cluster too the queues keep their order, one read waits
for them all, and one script acks a batch. No message here may quote the URL, or a parser's
complaint about it: both hold passwords.
"""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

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
    UnavailableError,
    scripts,
    sharing_limit,
)
from oddflow.service.bus.members import plain_address
from oddflow.service.runtime import log
from oddflow.settings import SettingsError

T = TypeVar("T")

PREFIX = "{oddflow}:"
SIZES = f"{PREFIX}bytes"
# Leases belong to entries, so all consumers share one name and a dead one leaves nothing behind.
GROUP = CONSUMER = "oddflow"
SOCKET_SECONDS = 5.0
MAX_BLOCK_SECONDS = SOCKET_SECONDS / 2
MAX_WRITE_BYTES = 256 << 10
MAX_ACKS = 1024  # in one read
MAX_BYTES = 1 << 30
MAX_CONNECTIONS = 16  # that are remembered for taps
# Shares of Redis's maxmemory at which new batches are refused. A backlog for the monitor leaves
# room for requests, and those leave room for replies and models.
MONITORED_SHARE = 0.75
REQUEST_SHARE = 0.9


class RedisBus:
    def __init__(
        self,
        url: str,
        lease: float = LEASE_SECONDS,
        max_messages: int = MAX_MESSAGES,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.lease = lease
        self._limits = max_messages, max_bytes
        self.connections: tuple[Connection, ...] = ()
        self._server = _Server(url.strip(), self._on_connect)

    def check(self) -> None:
        """Refuse now what waiting cannot mend. A Redis that is away may yet come."""
        try:
            forbidden = self._run(scripts.FORBIDDEN, [PREFIX], *scripts.COMMANDS)
        except _RefusedError as refusal:
            raise SettingsError(str(refusal)) from None
        except UnavailableError:
            return
        if forbidden:
            raise SettingsError(
                f"Redis at {self._server.name} does not give this user enough rights: it needs "
                f"{forbidden.decode()} on keys like {{oddflow*"
            )
        with suppress(UnavailableError):  # INFO may be forbidden
            if self._run(scripts.EVICTS, [PREFIX]):
                log.warning(
                    "Redis at %s may evict flows when it is full; "
                    "set its maxmemory-policy to noeviction",
                    self._server.name,
                )

    def addresses(self) -> list[tuple[str, int]]:
        return self._server.addresses()

    def put(self, queue: Queue, message: Message) -> str:
        sharing = sharing_limit(queue)
        share = MONITORED_SHARE if Queue.MONITOR in sharing else REQUEST_SHARE
        keys = [SIZES, *map(_stream, (queue, *sharing))]
        fields = message.batch_id, message.inbox, message.body
        entry: bytes | int = self._run(scripts.PUT, keys, *self._limits, share, *fields)
        if isinstance(entry, bytes):
            return entry.decode()
        cause = "" if entry == scripts.FULL else ": Redis is near its maxmemory"
        raise OverloadError(f"the bus is full{cause}")

    def holds(self, queue: Queue, entry: str) -> bool:
        return bool(self._run(scripts.HOLDS, [_stream(queue)], entry))

    def depths(self) -> dict[Queue, int]:
        return dict(zip(Queue, self._run(scripts.DEPTHS, [*map(_stream, Queue)]), strict=True))

    def take(self, queues: Sequence[Queue], count: int = 1, wait: float = 0) -> list[Delivery]:
        streams = {_stream(queue): queue for queue in queues}
        block = _milliseconds(min(wait, MAX_BLOCK_SECONDS)) if wait else None
        new = dict.fromkeys(streams, ">")
        found = self._in_group(lambda client: client.xreadgroup(GROUP, CONSUMER, new, count, block))
        return [
            self._delivery(streams[key.decode()], 1, *entry)
            for key, entries in found
            for entry in entries
        ]

    def reclaim(self, queues: Sequence[Queue]) -> Delivery | None:
        return next(filter(None, map(self._reclaim, queues)), None)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        for queue in {delivery.queue for delivery in deliveries}:
            self._set_idle(queue, [each.entry for each in deliveries if each.queue is queue], 0)

    def release(self, delivery: Delivery) -> None:
        self._set_idle(delivery.queue, [delivery.entry], self.lease)

    def ack(
        self, delivery: Delivery, reply: bytes = b"", forward: tuple[Queue, bytes] | None = None
    ) -> bool:
        message, onward = delivery.message, forward[0] if forward else ""
        keys = [SIZES, _stream(delivery.queue), _inbox(message.inbox)]
        ack = f"{delivery.queue} {onward} {message.batch_id}\n".encode() + reply
        values: list[object] = [GROUP, delivery.entry, -len(message.body), message.batch_id]
        values += [message.inbox, int(INBOX_SECONDS), ack]
        if forward:
            keys.append(_stream(forward[0]))
            kept = MAX_DEAD_LETTERS if onward is Queue.DEAD_LETTER else 0
            values += [forward[1], kept, MAX_DEAD_LETTER_BYTES]
        first = bool(self._run(scripts.ACK, keys, *values))
        if delivery.blob:
            with suppress(UnavailableError), self._server.client() as client:  # it expires
                client.delete(delivery.blob)
        return first

    def acks(self, inbox: str, wait: float = 0) -> list[Ack]:
        with self._server.client() as client:
            if wait:
                seconds = _milliseconds(min(wait, MAX_BLOCK_SECONDS)) / 1000
                found = client.blmpop(seconds, 1, _inbox(inbox), direction="LEFT", count=MAX_ACKS)
                bodies = found[1] if found else []
            else:
                bodies = client.lpop(_inbox(inbox), MAX_ACKS) or []
        return [_ack(body) for body in bodies]

    def announce(self, name: str, status: bytes | None, group: Group = Group.WORKERS) -> None:
        if status is None:
            with self._server.client() as client:
                client.hdel(_members(group), name)
        else:
            self._run(scripts.ANNOUNCE, [_members(group)], name, status, _milliseconds(self.lease))

    def members(self, group: Group = Group.WORKERS) -> list[bytes]:
        return list(self._run(scripts.MEMBERS, [_members(group)]))

    def setting(self, name: str) -> bytes | None:
        with self._server.client() as client:
            value: bytes | None = client.get(_setting(name))
        return value

    def set_setting(self, name: str, value: bytes | None) -> None:
        with self._server.client() as client:
            if value is None:
                client.delete(_setting(name))
            else:
                client.set(_setting(name), value)

    def set_default(self, name: str, value: bytes) -> bytes:
        return bytes(self._run(scripts.SET_DEFAULT, [_setting(name)], value))

    def _on_connect(self, link: Any) -> None:
        """NAT, as of a Kubernetes Service, puts other addresses on the wire than those dialled.

        It may rewrite the server's address at one hop, and the client's at a later one.
        """
        link.send_command("CLIENT", "INFO")
        # The command may be forbidden, and a Unix socket has no address.
        with suppress(redis.ResponseError, KeyError, ValueError):
            seen = dict(re.findall(r"(\S+?)=(\S*)", link.read_response().decode()))
            (client, _), (server, port) = _endpoint(seen["addr"]), _endpoint(seen["laddr"])
            clients = client, plain_address(link._sock.getsockname()[0])
            found = [Connection(each, server, port) for each in clients]
            self.connections = tuple(dict.fromkeys([*found, *self.connections]))[:MAX_CONNECTIONS]

    def _reclaim(self, queue: Queue) -> Delivery | None:
        group, lease = (_stream(queue), GROUP), _milliseconds(self.lease)
        lapsed = self._in_group(
            lambda client: client.xpending_range(*group, "-", "+", 1, idle=lease)
        )
        if not lapsed:
            return None
        entry, attempt = lapsed[0]["message_id"], lapsed[0]["times_delivered"] + 1
        # XCLAIM checks the idle time again, so only one of several consumers wins.
        won = self._in_group(lambda client: client.xclaim(*group, CONSUMER, lease, [entry]))
        return self._delivery(queue, attempt, *won[0]) if won else None

    def _set_idle(self, queue: Queue, entries: list[str], seconds: float) -> None:
        claim = _stream(queue), GROUP, CONSUMER, 0, entries
        # JUSTID leaves the count of deliveries as it is.
        self._in_group(lambda client: client.xclaim(*claim, _milliseconds(seconds), justid=True))

    def _delivery(
        self, queue: Queue, attempt: int, entry: bytes, fields: dict[bytes, bytes]
    ) -> Delivery:
        batch_id, inbox, blob = (
            fields.get(name, b"").decode(errors="replace")
            for name in (b"ticket", b"inbox", b"blob")
        )
        body = fields.get(b"body", b"")
        if blob:
            with self._server.client() as client:
                body = client.get(blob) or b""
        return Delivery(queue, entry.decode(), Message(batch_id, inbox, body), attempt, blob)

    def _in_group(self, command: Callable[[Any], T]) -> T:
        """On a new or emptied Redis, make the consumer groups first."""
        with self._server.client() as client:
            try:
                return command(client)
            except redis.ResponseError as error:
                if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
                    raise
            self._run(scripts.MAKE_GROUPS, [*map(_stream, Queue)], GROUP)
            return command(client)

    def _run(self, script: str, keys: Sequence[str], *values: object) -> Any:
        with self._server.client() as client:
            return client.eval(script, len(keys), *keys, *values)


class _RefusedError(UnavailableError):
    """The operator must mend this. It stops a role at its start, and later it is waited out."""


class _Server:
    """Connects at first use, since a role may start before Redis and is not told its kind.

    No command is repeated here: each role knows how long to keep trying.
    """

    def __init__(self, url: str, on_connect: Callable[[Any], None]) -> None:
        self._on_connect = on_connect
        options = _parse(url)
        base = options.get("connection_class", redis.Connection)
        timeouts = {"socket_timeout": SOCKET_SECONDS, "socket_connect_timeout": SOCKET_SECONDS}
        self._options: dict[str, Any] = timeouts | options
        self._options |= {
            "connection_class": type(base.__name__, (_InPieces, base), {}),
            "protocol": 2,
            "decode_responses": False,
            "max_connections": 2**31,
            "retry": Retry(NoBackoff(), 0),
        }
        self._tls = base is redis.SSLConnection
        self._seed = options.get("host", "localhost"), options.get("port", 6379)
        self.name: str = options.get("path") or "{}:{}".format(*self._seed)
        self._client: Any = None
        try:
            redis.ConnectionPool(**self._options).make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise SettingsError(
                "--redis has an unknown option or a wrong value; those for TLS need rediss://"
            ) from None

    def addresses(self) -> list[tuple[str, int]]:
        nodes: list[Any] = getattr(self._client, "get_nodes", list)()  # only a cluster has any
        known = {self._seed, *((node.host, node.port) for node in nodes)}
        return [] if "path" in self._options else sorted(known)

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Turns redis-py's errors into UnavailableError."""
        try:
            self._client = self._client or self._connect()
            yield self._client
        except (redis.RedisError, exceptions.RedisClusterException) as error:
            if isinstance(error, redis.ReadOnlyError):  # by now its name may lead to a new master
                self._client = None
            raise self._explained(error) from None

    def _connect(self) -> Any:
        def log_in(link: Any) -> None:  # a cluster's client logs in by itself
            link.on_connect()
            self._on_connect(link)

        pool = redis.ConnectionPool(**self._options, redis_connect_func=log_in)
        client = redis.Redis.from_pool(pool)
        if b"cluster" not in client.execute_command("HELLO"):  # type: ignore[no-untyped-call]
            return client
        client.close()
        options = {name: value for name, value in self._options.items() if name != "db"}
        options |= {"host": self._seed[0], "port": self._seed[1]}
        return _Cluster(**options, redis_connect_func=self._on_connect)

    def _explained(self, error: BaseException) -> UnavailableError:
        while isinstance(error, exceptions.RedisClusterException) and (inner := _cause(error)):
            error = inner
        words = str(error)
        if password := self._options.get("password"):  # Redis quotes a command that it lacks
            words = words.replace(password, "***")
        cause = _cause(error)
        if isinstance(error, redis.AuthenticationError):
            fault = "refused the login; check the user and the password in --redis"
        elif isinstance(error, exceptions.NoPermissionError):
            fault = "does not give this user enough rights on keys like {oddflow*"
        elif type(error) is redis.ResponseError and error.status_code in ("ERR", "DENIED"):
            fault = "refused; oddflow needs Redis 7 or later, and database 0 on a cluster"
        elif self._tls and _is_tls_fault(cause):
            fault = "cannot be used over TLS; check ssl_ca_certs, ssl_certfile and ssl_keyfile"
        else:
            # A mismatch of TLS looks like a Redis that is frozen, or is starting behind a proxy.
            reached = isinstance(cause, ConnectionResetError | TimeoutError | ssl.SSLError | None)
            doubt = reached and self._client is None
            hint = " (TLS needs rediss://, its port and perhaps ssl_certfile)" if doubt else ""
            return UnavailableError(f"Redis at {self.name} is unavailable: {words}{hint}")
        return _RefusedError(f"Redis at {self.name} {fault}: {words}")


class _Cluster(redis.RedisCluster):
    """Finds a command's key by itself, so that an ACL user needs no right to COMMAND."""

    def command(self, **_: object) -> dict[str, Any]:
        return {}

    def determine_slot(self, *words: object) -> int:
        keys = (word for word in words if isinstance(word, str) and word.startswith("{oddflow"))
        return int(self.keyslot(next(keys)))  # type: ignore[no-untyped-call]


class _InPieces:
    """A socket's timeout is for one whole write, which a model on a slow link would exceed."""

    def send_packed_command(self, command: Sequence[bytes], check_health: bool = True) -> None:
        pieces = [
            memoryview(part)[at : at + MAX_WRITE_BYTES]
            for part in command
            for at in range(0, len(part), MAX_WRITE_BYTES)
        ]
        super().send_packed_command(pieces, check_health)  # type: ignore[misc]


def _cause(error: BaseException) -> BaseException | None:
    return error.__cause__ or error.__context__


def _is_tls_fault(cause: BaseException | None) -> bool:
    faulty = isinstance(cause, ssl.SSLError | FileNotFoundError | PermissionError)
    return faulty and not isinstance(cause, ssl.SSLEOFError)


def _parse(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if "@" not in parts.path + parts.fragment and (parts.password or "@" not in parts.query):
            return dict(parse_url(url))  # type: ignore[no-untyped-call]
    raise SettingsError(
        "--redis must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or "
        "unix://PATH, with special characters in the password percent-encoded"
    )


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return plain_address(host.strip("[]")), int(port)


def _ack(body: bytes) -> Ack:
    line, _, reply = body.partition(b"\n")
    entry, queue, onward, batch_id = line.decode().split(" ", 3)
    return Ack(batch_id, Queue(queue), reply, Queue(onward) if onward else None, entry)


def _stream(queue: Queue) -> str:
    return f"{PREFIX}queue:{queue}"


def _inbox(name: str) -> str:
    return f"{PREFIX}inbox:{name}"


def _members(group: Group) -> str:
    return f"{PREFIX}members:{group}"


def _setting(name: str) -> str:
    return f"{PREFIX}setting:{name}"


def _milliseconds(seconds: float) -> int:
    """At least 1, because 0 means for ever."""
    return max(1, round(seconds * 1000))
