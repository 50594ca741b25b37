"""Remembers the name that each address was resolved from.

An answer is kept twice: for the client that asked, and for any other. Many names share one
address, so a client's own lookup comes first. Programs use an answer long after its TTL, so it is
kept until it has gone unused for a day, or until it is the least recently used of its set.
"""

import numpy as np

from oddflow.traffic.jit import Bytes, Record, Records, fold, inline, le32, le64, prefetch
from oddflow.traffic.names import text

ENTRY = np.dtype([("key", "i8"), ("name", "i4"), ("used", "u4")])  # `used` is in seconds
WAYS = 4  # entries in a set: one cache line
MAX_ENTRIES = 1 << 19
MAX_IDLE_SECONDS = 24 * 3600


@inline
def address_key(address: Bytes, ip_version: int) -> int:
    """The hash is the same in every run, so that the same entries give way."""
    if ip_version == 4:
        return fold(4, le32(address, 0)) | 1
    return fold(fold(6, le64(address, 0)), le64(address, 8)) | 1


@inline
def _keys(client: int, address: int) -> tuple[int, int]:
    return fold(client, address) | 1, address


@inline
def _first_of_set(key: int) -> int:
    return key & (MAX_ENTRIES - WAYS)


@inline
def expect(entries: Records, client: int, address: int) -> None:
    for key in _keys(client, address):
        prefetch(entries, _first_of_set(key))


@inline
def remember(
    pool: Record, cells: Records, entries: Records, client: int, address: int, name: int, now: int
) -> None:
    for key in _keys(client, address):
        chosen = first = _first_of_set(key)
        for index in range(first, first + WAYS):
            if entries[index].key == key:
                chosen = index
                break
            if entries[index].used < entries[chosen].used:
                chosen = index
        entry, replaced = entries[chosen], entries[chosen].name
        entry.key, entry.name, entry.used = key, text.share(cells, name), now
        text.release(pool, cells, replaced)


@inline
def look_up(entries: Records, client: int, address: int, now: int) -> int:
    """The handle of the name, or 0."""
    for key in _keys(client, address):
        for index in range(_first_of_set(key), _first_of_set(key) + WAYS):
            entry = entries[index]
            if entry.key == key and now - entry.used <= MAX_IDLE_SECONDS:
                entry.used = now
                return int(entry.name)
    return 0
