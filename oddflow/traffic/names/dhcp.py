"""Reads what a DHCP message says of its client (RFC 2131, 2132 and 4702)."""

from oddflow.traffic.jit import Bytes, be16, be32, inline, u8
from oddflow.traffic.names.views import returns_view

_CLIENT_IP, _YOUR_IP, _HARDWARE, _COOKIE_AT, _OPTIONS_AT = 12, 16, 28, 236, 240
_COOKIE, _ETHERNET = 0x63825363, 0x0106
_PAD, _HOST_NAME, _REQUESTED_IP, _MESSAGE_TYPE, _FULL_NAME, _END = 0, 12, 50, 53, 81, 255
_PARAMETERS = 55
_REQUEST, _ACK, _NAK = 3, 5, 6
_IN_LABELS = 4  # a flag of the full name


@inline
def is_message(message: Bytes) -> bool:
    return u8(message, 0) in (1, 2) and be32(message, _COOKIE_AT) == _COOKIE


@inline
def _find(message: Bytes, wanted: int) -> tuple[int, int]:
    """Where an option's value starts and stops, or zeros."""
    at = _OPTIONS_AT
    while at < len(message) and u8(message, at) != _END:
        end = at + 1 if u8(message, at) == _PAD else at + 2 + u8(message, at + 1)
        if u8(message, at) == wanted and end <= len(message):
            return at + 2, end
        at = end
    return 0, 0


@returns_view
def _option(message: Bytes, wanted: int) -> Bytes:
    start, stop = _find(message, wanted)
    return message[start:stop]


@inline
def parameters(message: Bytes) -> tuple[int, int]:
    """The place of the list of options that the client asks for, which tells its system."""
    return _find(message, _PARAMETERS)


@inline
def mac(message: Bytes) -> int:
    if be16(message, 1) != _ETHERNET:
        return 0
    return be16(message, _HARDWARE) << 32 | be32(message, _HARDWARE + 2)


@inline
def address(message: Bytes, known: int) -> int:
    """The client's address after this message, or 0.

    A request counts until it is refused, since a tap may see only what is broadcast.
    """
    kind, held = u8(_option(message, _MESSAGE_TYPE), 0), be32(message, _CLIENT_IP)
    if kind == _NAK:
        return 0
    if kind == _ACK:
        return be32(message, _YOUR_IP) or held or known
    return held or known or (be32(_option(message, _REQUESTED_IP), 0) if kind == _REQUEST else 0)


@returns_view
def host_name(message: Bytes) -> Bytes:
    name = _option(message, _HOST_NAME)
    if not len(name):
        full = _option(message, _FULL_NAME)
        name = full[4 : 4 + u8(full, 3)] if u8(full, 0) & _IN_LABELS else full[3:]
    size = len(name)
    while size and not u8(name, size - 1):  # Windows ends it with a zero
        size -= 1
    return name[:size]
