"""Reads TLS records, and a ClientHello's server name and fingerprint (RFC 8446)."""

import numpy as np

from oddflow.traffic.jit import Bytes, Record, be16, be32, copy, fold, inline, u8
from oddflow.traffic.names.views import returns_view

HANDSHAKE, CLIENT_HELLO, SERVER_HELLO = 22, 1, 2
RECORD_HEADER = 5
SESSION_AT = 38  # in a hello: after its header, version and random
SERVER_NAME, SIGNATURE_ALGORITHMS, ALPN, SUPPORTED_VERSIONS = 0, 13, 16, 43
MAX_RECORD = (1 << 14) + 2048
MAX_VALUES = 512  # in each list; a longer one gives no fingerprint

CIPHERS, EXTENSIONS, SIGNATURES = range(3)
# What JA4 reads of a hello, without GREASE.
HELLO = np.dtype(
    [
        ("version", "i8"),
        ("alpn", "i8"),  # the first protocol's first and last bytes, or -1
        ("counts", "i8", 3),
        ("lists", "u2", (3, MAX_VALUES)),
    ]
)


@inline
def is_record(payload: Bytes) -> bool:
    kind, version, size = u8(payload, 0), be16(payload, 1), be16(payload, 3)
    return 20 <= kind <= 23 and 0x300 <= version <= 0x304 and 0 < size <= MAX_RECORD


@inline
def is_hello(payload: Bytes, kind: int) -> bool:
    return u8(payload, 0) == HANDSHAKE and is_record(payload) and u8(payload, 5) == kind


@returns_view
def handshake(stream: Bytes, out: Bytes) -> Bytes:
    """The contents of the leading handshake records, joined in `out`."""
    at = size = 0
    while u8(stream, at) == HANDSHAKE and at + RECORD_HEADER < len(stream):
        start = at + RECORD_HEADER
        at = start + be16(stream, at + 3)
        count = min(min(at, len(stream)) - start, len(out) - size)
        copy(out, size, stream, start, count)
        size += count
    return out[:size]


@inline
def is_whole(message: Bytes) -> bool:
    return len(message) >= 4 + (be32(message, 0) & 0xFFFFFF)


@inline
def is_grease(value: int) -> bool:
    """RFC 8701's fillers, which a client draws anew for each connection."""
    return value & 0x0F0F == 0x0A0A and value >> 8 == value & 0xFF


@inline
def _note(hello: Record, kind: int, value: int) -> None:
    if not is_grease(value):
        hello.lists[kind, min(hello.counts[kind], MAX_VALUES - 1)] = value
        hello.counts[kind] += 1


@returns_view
def _vector(data: Bytes, at: int) -> Bytes:
    """What follows a length of two bytes."""
    return data[at + 2 : at + 2 + be16(data, at)]


@returns_view
def read_client_hello(message: Bytes, hello: Record) -> Bytes:
    """Fills in a HELLO from as much of the message as there is, and returns its server name."""
    message, name = message[: 4 + (be32(message, 0) & 0xFFFFFF)], message[:0]
    hello.version, hello.alpn = be16(message, 4), -1
    hello.counts[CIPHERS] = hello.counts[EXTENSIONS] = hello.counts[SIGNATURES] = 0
    at = SESSION_AT + 1 + u8(message, SESSION_AT)
    ciphers = _vector(message, at)
    for place in range(0, len(ciphers) - 1, 2):
        _note(hello, CIPHERS, be16(ciphers, place))
    at += 2 + be16(message, at)
    extensions, at = _vector(message, at + 1 + u8(message, at)), 0
    while at + 4 + be16(extensions, at + 2) <= len(extensions):
        kind, body = be16(extensions, at), _vector(extensions, at + 2)
        at += 4 + len(body)
        _note(hello, EXTENSIONS, kind)
        if kind == SERVER_NAME and not len(name):
            name = _vector(body, 3)
        elif kind == ALPN and u8(body, 2):
            hello.alpn = u8(body, 3) << 8 | u8(body, 2 + u8(body, 2))
        elif kind == SIGNATURE_ALGORITHMS:
            for place in range(2, len(body) - 1, 2):
                _note(hello, SIGNATURES, be16(body, place))
        elif kind == SUPPORTED_VERSIONS:
            highest = 0
            for place in range(1, len(body) - 1, 2):
                if not is_grease(be16(body, place)):
                    highest = max(highest, be16(body, place))
            hello.version = highest or hello.version
    return name


@inline
def digest(hello: Record, seed: int) -> int:
    """A hash that hellos with the same JA4 share, or 0 if a list is too long."""
    total = fold(fold(seed, hello.version), hello.alpn)
    for kind in range(3):
        if hello.counts[kind] > MAX_VALUES:
            return 0
        for place in range(hello.counts[kind]):  # only the signatures' order counts
            rank = kind + (place if kind == SIGNATURES else 0)
            total += fold(seed, rank << 16 | hello.lists[kind, place]) >> 12
    return total | 1
