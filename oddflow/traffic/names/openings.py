"""Knows an application protocol by the first bytes that either side sends.

A port counts only where those bytes are too few to tell.
"""

import numpy as np

from oddflow.traffic.events import DNS_PORT
from oddflow.traffic.jit import Bytes, be16, be32, inline, le64, u8
from oddflow.traffic.names import dhcp, dns, http, quic, tls
from oddflow.traffic.names import protocols as app
from oddflow.traffic.protocols import TCP, UDP

OPENING_BYTES = 16  # enough for any protocol but DNS to be known
_ANY_PORT = -1
_MDNS_PORT, _LLMNR_PORT, _NTP_PORT, _MODBUS_PORT = 5353, 5355, 123, 502
_NTP_SIZE = 48
_MODBUS_FUNCTIONS = (1, 2, 3, 4, 5, 6, 15, 16, 23, 43)


def _text(*texts: str) -> list[str]:
    return [text.encode().hex() for text in texts]


# A protocol, its transport, a port, and openings in hex, where a dot stands for any digit.
_OPENINGS = [
    ("ssh", TCP, _ANY_PORT, _text("SSH-1.", "SSH-2.")),
    ("smb", TCP, _ANY_PORT, ["00...... f. 534d42", "8100 0044 20"]),
    ("rdp", TCP, _ANY_PORT, ["0300.... ..e0 0000....00 436f6f6b69", "03000013 0ee0 0000....00 01"]),
    ("rdp", TCP, 3389, ["0300.... ..e0", "0300.... ..d0"]),
    ("mqtt", TCP, _ANY_PORT, [f"10{'..' * size} 0004 4d515454" for size in (1, 2, 3)]),
    ("mqtt", TCP, _ANY_PORT, [f"10{'..' * size} 0006 4d5149736470" for size in (1, 2, 3)]),
    ("smtp", TCP, _ANY_PORT, _text("EHLO ", "HELO ", "ehlo ", "helo ")),
    ("smtp", TCP, 25, _text("220")),
    ("smtp", TCP, 587, _text("220")),
    ("ftp", TCP, 21, _text("220", "USER ")),
    ("pop3", TCP, _ANY_PORT, _text("+OK ")),
    ("imap", TCP, _ANY_PORT, _text("* OK ")),
    ("telnet", TCP, 23, ["fff."]),
    ("dcerpc", TCP, _ANY_PORT, ["05000b.. 10000000", "05000c.. 10000000"]),
    ("rfb", TCP, _ANY_PORT, _text("RFB 00")),
    ("pgsql", TCP, _ANY_PORT, ["00000008 04d216..", "0000.... 00030000 75736572"]),
    ("http2", TCP, _ANY_PORT, _text("PRI * HTTP/2.0")),
    ("dnp3", TCP, 20000, ["0564"]),
    ("enip", TCP, 44818, ["6.00"]),
    ("enip", UDP, 44818, ["6.00"]),
    ("dhcp", UDP, 67, ["0. 0106"]),  # for a message whose cookie was not captured
    ("tftp", UDP, 69, ["0001", "0002"]),
    ("bittorrent-dht", UDP, _ANY_PORT, _text("d1:ad2:id20:", "d1:rd2:id20:")),
    *(
        ("sip", proto, _ANY_PORT, _text("SIP/2.0 ", "INVITE sip", "REGISTER sip", "OPTIONS sip"))
        for proto in (TCP, UDP)
    ),
]


def _signature(name: str, proto: int, port: int, opening: str) -> list[int]:
    digits = opening.replace(" ", "")
    size, digits = len(digits) // 2, digits.ljust(2 * OPENING_BYTES, ".")
    mask = "".join("0" if digit == "." else "f" for digit in digits)
    words = np.frombuffer(bytes.fromhex(mask + digits.replace(".", "0")), "<i8")
    return [app.APP_PROTOS.index(name), proto, port, size, *words.tolist()]


_SIGNATURES = np.array([_signature(*row[:3], opening) for row in _OPENINGS for opening in row[3]])


@inline
def _word(payload: Bytes, at: int) -> int:
    """Eight bytes, of which those past the end are zero."""
    if at + 8 <= len(payload):
        return le64(payload, at)
    word = 0
    for place in range(at, len(payload)):
        word |= u8(payload, place) << 8 * (place - at)
    return word


@inline
def _by_signature(payload: Bytes, proto: int, ports: tuple[int, int]) -> int:
    first, second = _word(payload, 0), _word(payload, 8)
    for index in range(len(_SIGNATURES)):
        row = _SIGNATURES[index]
        if (
            first & row[4] == row[6]
            and second & row[5] == row[7]
            and proto == row[1]
            and (row[2] == _ANY_PORT or row[2] in ports)
            and len(payload) >= row[3]
        ):
            return int(row[0])
    return app.UNKNOWN


@inline
def contents(data: Bytes, at: int) -> tuple[int, int]:
    """Where the contents of the ASN.1 value at `at` start, and their size."""
    size = u8(data, at + 1)
    if size < 0x80:
        return at + 2, size
    start, size = at + 2 + min(size & 0x7F, 4), 0
    for place in range(at + 2, start):
        size = size << 8 | u8(data, place)
    return start, size


@inline
def _by_asn1(message: Bytes) -> int:
    tag, inner = u8(message, 0), contents(message, 0)[0]
    if (0x6A <= tag <= 0x6D or tag == 0x7E) and u8(message, inner) == 0x30:
        version = contents(message, inner)[0]
        return app.KRB5 if be32(message, version + 1) == 0x03020105 else app.UNKNOWN
    if tag != 0x30 or u8(message, inner) != 2 or not 1 <= u8(message, inner + 1) <= 4:
        return app.UNKNOWN
    following = u8(message, inner + 2 + u8(message, inner + 1))  # after a version, or a message ID
    if following in (0x04, 0x30) and be16(message, inner + 1) in (0x100, 0x101, 0x103):
        return app.SNMP
    return app.LDAP if 0x60 <= following <= 0x79 else app.UNKNOWN


@inline
def _is_ntp(payload: Bytes, length: int, ports: tuple[int, int]) -> bool:
    version, mode = u8(payload, 0) >> 3 & 7, u8(payload, 0) & 7
    if _NTP_PORT in ports:
        return 1 <= version <= 4 and (length >= _NTP_SIZE or mode >= 6)
    plausible = u8(payload, 1) <= 16 and u8(payload, 2) <= 17  # stratum, and poll
    return length == _NTP_SIZE and version in (3, 4) and mode in (3, 4) and plausible


@inline
def _is_modbus(payload: Bytes, length: int, ports: tuple[int, int]) -> bool:
    size, function = be16(payload, 4), u8(payload, 7) & 0x7F
    if be16(payload, 2) or not 2 <= size <= 254 or not function:
        return False
    return _MODBUS_PORT in ports or (size + 6 == length and function in _MODBUS_FUNCTIONS)


@inline
def recognise(payload: Bytes, length: int, proto: int, ports: tuple[int, int]) -> int:
    """`length` is the payload's size on the wire."""
    over_tcp = proto == TCP
    family = app.MDNS if _MDNS_PORT in ports else app.LLMNR if _LLMNR_PORT in ports else app.DNS
    on_its_port = family != app.DNS or DNS_PORT in ports
    # DNS comes first, because its random ID can look like the start of anything.
    message = payload[2:] if over_tcp else payload
    if dns.is_message(message, on_its_port, length > len(payload)):
        return app.DNS if DNS_PORT in ports else family
    if over_tcp:
        if tls.is_record(payload):
            return app.TLS
        if http.is_reply(payload) or http.is_request(payload):
            return app.HTTP
    elif quic.is_long_header(payload):
        return app.QUIC
    elif dhcp.is_message(payload):
        return app.DHCP
    elif _is_ntp(payload, length, ports):
        return app.NTP
    # Over TCP, Kerberos sends its length first.
    found = _by_signature(payload, proto, ports) or _by_asn1(
        payload[4:] if over_tcp and be16(payload, 0) == 0 else payload
    )
    return found or (app.MODBUS if over_tcp and _is_modbus(payload, length, ports) else app.UNKNOWN)
