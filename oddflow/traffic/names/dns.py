"""Reads DNS messages (RFC 1035), which multicast DNS and LLMNR use too."""

from oddflow.traffic.jit import Bytes, be16, inline, u8
from oddflow.traffic.names import text
from oddflow.traffic.names.views import returns_view

HEADER = 12
MAX_LABEL, MAX_NAME = 63, 255
A, AAAA = 1, 28
_POINTER = 0xC0
_CLASSES = (1, 3, 4, 254, 255)  # Internet, Chaos, Hesiod, none and any
_NETBIOS_TYPES, _NETBIOS_LABEL = (32, 33), 32


@returns_view
def in_stream(payload: Bytes) -> Bytes:
    """The message in a TCP segment. Its length comes first, unless that had its own segment."""
    return payload if question_end(payload) > 0 >= question_end(payload[2:]) else payload[2:]


@inline
def is_reply(message: Bytes) -> bool:
    return u8(message, 2) >= 0x80


@inline
def rcode(message: Bytes) -> int:
    return u8(message, 3) & 0x0F


@inline
def answers(message: Bytes) -> int:
    return be16(message, 6)


@inline
def name_end(message: Bytes) -> int:
    """The place of the zero that ends the first question's name, or 0 if it is no name.

    If the name is cut off, the place lies past the end.
    """
    at = HEADER
    while u8(message, at):
        if u8(message, at) > MAX_LABEL:
            return 0
        at += u8(message, at) + 1
        if at - HEADER >= MAX_NAME:
            return 0
    return at


@inline
def question_end(message: Bytes) -> int:
    """Where the first question ends. 0 if there is none, and -1 if it is cut off."""
    end = name_end(message) if 1 <= be16(message, 4) < 256 else 0
    if end + 5 > len(message):
        return -1 if end else 0
    return end + 5 if end and be16(message, end + 3) & 0x7FFF in _CLASSES else 0


@inline
def is_message(message: Bytes, on_its_port: bool, is_cut: bool) -> bool:
    """Away from its port, a message must prove itself by a whole question."""
    opcode, end = u8(message, 2) >> 3 & 0x0F, question_end(message)
    if len(message) < HEADER or opcode > 5 or u8(message, 8) or u8(message, 10):
        return False
    if on_its_port:
        return end > 0 or (end < 0 and is_cut) or (be16(message, 4) == 0 and is_reply(message))
    if u8(message, HEADER) == _NETBIOS_LABEL and be16(message, end - 4) in _NETBIOS_TYPES:
        return False
    return end > HEADER + 5 and be16(message, 4) == 1 and u8(message, 6) == 0


@returns_view
def question(message: Bytes, out: Bytes) -> Bytes:
    """The text of the first question's name, in `out`. It is empty unless that is whole."""
    at, size, end = HEADER, 0, question_end(message) - 5
    while at < end:
        stop = at + 1 + u8(message, at)
        size = text.append(out, size, message[at + 1 : stop], True)
        out[size] = text.DOT
        at, size = stop, size + 1
    return text.finish(out, size)


@inline
def _past_name(message: Bytes, at: int) -> int:
    while 0 < u8(message, at) < _POINTER:
        at += u8(message, at) + 1
    return at + (2 if u8(message, at) else 1)


@inline
def answer(message: Bytes, at: int) -> tuple[Bytes, int]:
    """The address in the record at `at`, which is empty if it has none, and the record's end."""
    at = _past_name(message, at)
    kind, size, start = be16(message, at), be16(message, at + 8), at + 10
    is_address = (kind == A and size == 4) or (kind == AAAA and size == 16)
    whole = start + size <= len(message)
    return message[start : start + size * (is_address and whole)], start + size
