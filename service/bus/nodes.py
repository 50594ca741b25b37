"""Sends each command to the Redis node that has its key, on one server or on a cluster.

redis-py's cluster client must reach a cluster when it is made, and cannot turn out to have a
single server. The roles start before Redis does, and are not told which kind it is.
"""

from __future__ import annotations

import time
from typing import Any

import redis
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, TryAgainError

from oddflow.service.bus import UnavailableError
from oddflow.service.bus.login import Address, Login

# A command with several keys cannot run while their slot is between two nodes.
REDIRECT_SECONDS = 2.0
REDIRECT_PAUSE_SECONDS = 0.01
# The socket's timeout is for one whole write, so a model on a slow link goes in pieces.
PIECE_BYTES = 256 << 10

Word = str | bytes | int | float


class NodeError(UnavailableError):
    def __init__(self, address: Address, error: redis.RedisError, login: Login) -> None:
        super().__init__(f"Redis at {address} is unavailable: {login.without_secrets(str(error))}")
        self.address = address
        self.error = error


class Nodes:
    """Threads share it without a lock: its lists are replaced, and never changed."""

    def __init__(self, login: Login) -> None:
        self._login = login
        self._pools: dict[Address, redis.ConnectionPool] = {}
        self.addresses = [login.address]  # replicas too; those that failed last come last
        self._masters: list[tuple[range, Address]] = []  # empty for a single server
        self._stale = True

    def masters(self) -> list[tuple[range, Address]]:
        """The slots of a cluster, and who has them."""
        if self._stale:
            self._survey()
        return self._masters

    def call(self, key: str, *command: Word) -> Any:
        """Raises NodeError. Only a command that Redis says it did not run is sent again."""
        address, asking = self._owner(key), False
        deadline = time.monotonic() + REDIRECT_SECONDS
        while True:
            try:
                return self.ask(address, *command, asking=asking)
            except NodeError as failure:
                error = failure.error
                if not isinstance(error, AskError | TryAgainError) or time.monotonic() > deadline:
                    raise
            if isinstance(error, AskError):  # MOVED is a kind of it
                address = Address(error.host or address.host, error.port)
                asking = not isinstance(error, MovedError)
            else:
                time.sleep(REDIRECT_PAUSE_SECONDS)
                address, asking = self._owner(key), False

    def ask(self, address: Address, *command: Word, asking: bool = False) -> Any:
        """Run a command on this node. `asking` lets it use a slot that it is still importing."""
        if (pool := self._pools.get(address)) is None:
            pool = self._pools[address] = self._login.pool(address)
        try:
            connection: Any = pool.get_connection()
            try:
                if asking:
                    _exchange(connection, "ASKING")
                return _exchange(connection, *command)
            finally:
                pool.release(connection)
        except redis.RedisError as error:
            if isinstance(error, redis.ReadOnlyError):  # by now its name may lead to a new master
                self._pools.pop(address, None)
            if type(error) not in (redis.ResponseError, redis.OutOfMemoryError, AskError):
                self.addresses = sorted(self.addresses, key=lambda known: known == address)
                self._stale = True
            raise NodeError(address, error, self._login) from None

    def _owner(self, key: str) -> Address:
        if masters := self.masters():
            slot = key_slot(key.encode())
            return next((node for slots, node in masters if slot in slots), self.addresses[0])
        return self.addresses[0]

    def _survey(self) -> None:
        """Learn the slots from the first node that answers."""
        *others, last = self.addresses
        for address in others:
            try:
                return self._learn(address)
            except NodeError:
                continue
        return self._learn(last)

    def _learn(self, address: Address) -> None:
        clustered = b"cluster" in self.ask(address, "HELLO")  # which every user may run
        masters, present = [], {self._login.address}
        for first, last, *nodes in self.ask(address, "CLUSTER", "SLOTS") if clustered else []:
            # A node that does not know its own address gives none.
            named = [Address((host or b"").decode() or address.host, p) for host, p, *_ in nodes]
            masters.append((range(first, last + 1), named[0]))
            present.update(named)
        known = self.addresses
        if clustered and not masters:  # this node is in no cluster yet, or no longer
            present.update(known)
        self.addresses = [node for node in known if node in present] + list(present - set(known))
        self._pools = {node: pool for node, pool in self._pools.copy().items() if node in present}
        self._masters, self._stale = masters, False


def _exchange(connection: Any, *command: Word) -> Any:
    parts = [memoryview(part) for part in connection.pack_command(*command)]
    connection.send_packed_command(
        [part[at : at + PIECE_BYTES] for part in parts for at in range(0, len(part), PIECE_BYTES)]
    )
    return connection.read_response()
