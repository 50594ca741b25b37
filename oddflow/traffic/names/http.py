"""Reads the start of HTTP/1 requests and replies (RFC 9112)."""

from oddflow.traffic.jit import Bytes, inline, u8
from oddflow.traffic.names.text import COLON, CR, LF, SPACE, constant, find, starts_with
from oddflow.traffic.names.views import returns_view

VERSION = constant(b"http/1.")
_HOST, _ABSOLUTE = constant(b"host:"), constant(b"http://")
MIN_METHOD, MAX_METHOD = 3, 20
_SLASH, _HYPHEN, _TAB, _OPEN, _CLOSE = b"/-\t[]"


@inline
def is_reply(payload: Bytes) -> bool:
    return starts_with(payload, 0, VERSION)


@inline
def target(payload: Bytes) -> int:
    """Where the request's target starts, or 0 if no method comes first."""
    at = 0
    while 65 <= u8(payload, at) <= 90 or u8(payload, at) == _HYPHEN:
        at += 1
    return at + 1 if MIN_METHOD <= at <= MAX_METHOD and u8(payload, at) == SPACE else 0


@inline
def line(payload: Bytes, at: int) -> tuple[int, int]:
    """Where the line's text ends, and where the next starts: past the end, if this one is cut."""
    end = find(payload, at, len(payload), LF)
    return end - (end > at and u8(payload, end - 1) == CR), end + 1


@inline
def is_request(payload: Bytes) -> bool:
    start = target(payload)
    if not start:
        return False
    end, following = line(payload, start)
    if following > len(payload):
        return u8(payload, start) == _SLASH or starts_with(payload, start, _ABSOLUTE)
    return starts_with(payload, end - len(VERSION) - 1, VERSION)


@returns_view
def _without_port(value: Bytes) -> Bytes:
    start, stop = 0, len(value)
    while u8(value, start) in (SPACE, _TAB):
        start += 1
    while u8(value, stop - 1) in (SPACE, _TAB):
        stop -= 1
    if u8(value, start) == _OPEN:
        return value[start + 1 : find(value, start, stop, _CLOSE)]
    colon = find(value, start, stop, COLON)
    is_ipv6 = find(value, colon + 1, stop, COLON) < stop  # some clients leave out the brackets
    return value[start : stop if is_ipv6 else colon]


@inline
def host(request: Bytes) -> tuple[Bytes, bool]:
    """The host that a request names, and whether more of the request could change that."""
    at = line(request, 0)[1]
    while True:
        end, following = line(request, at)
        if following > len(request) or end == at:
            return request[:0], following > len(request)
        if starts_with(request, at, _HOST):
            return _without_port(request[at + len(_HOST) : end]), False
        at = following
