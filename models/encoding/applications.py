"""Measures host names and the fields of DNS, TLS and HTTP messages.

`data` is one packet as stored, and `at` is where the message starts in it.
"""

from __future__ import annotations

import numpy as np

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import Sheet, digest_text, mix, put
from oddflow.traffic.jit import Bytes, be16, inline, u8
from oddflow.traffic.names import dhcp, dns, http, tls
from oddflow.traffic.names.text import COLON, CR, DOT, LF, SPACE, constant, find, lower, starts_with

TEXT, MOSTLY_TEXT, STRUCTURED, DENSE = range(4)
CONTENT_BYTES = 64
CLOCKED_STEADY_BYTES = 4  # in NTP clock readings follow, and in DHCP a random ID
DENSE_STEADY_BYTES = 6  # enough for a type and a version
HEADERS_IN_DIGEST = 4  # few enough to lie within the stored bytes of most requests
TLS_SESSION_AT = tls.RECORD_HEADER + tls.SESSION_AT

_DATE, _AGENT = constant(b"date: "), constant(b"user-agent: ")
_DIGIT, _CONSONANT, _PLAIN, _ODD = range(4)
_KIND = np.full(256, _ODD, np.uint8)
_KIND[constant(b"0123456789")] = _DIGIT
_KIND[constant(b"bcdfghjklmnpqrstvwxz")] = _CONSONANT
_KIND[constant(b"aeiouy-_")] = _PLAIN


@inline
def content(data: Bytes, at: int) -> int:
    size = min(len(data) - at, CONTENT_BYTES)
    text = small = 0
    for byte in data[at : at + size]:
        text += 32 <= byte < 127 or byte == 10 or byte == 13 or byte == 9
        small += byte < 4
    if 20 * text >= 19 * size:
        return TEXT
    if 8 * small >= size:
        return STRUCTURED
    return MOSTLY_TEXT if 10 * text >= 7 * size else DENSE


@inline
def steady_bytes(data: Bytes, at: int, is_clocked: bool) -> int:
    """How many of an opening's bytes would be the same in a like flow, on another day."""
    if is_clocked:
        return CLOCKED_STEADY_BYTES
    return DENSE_STEADY_BYTES if content(data, at) == DENSE else f.OPENING_BYTES


@inline
def read_name(sheet: Sheet, packet: int, data: Bytes, start: int, stop: int, coded: bool) -> None:
    """A host name, with dots or, if it is `coded` as in DNS, a length before each label."""
    labels = longest = digits = odd = consonants = run = 0
    label = suffix = domain = start
    next_length = start - 1
    if coded and stop > start:
        next_length += data[start - 1] + 1
    for at in range(start, stop + 1):
        byte = DOT if at == stop else lower(data[at])  # resolvers may randomise the case
        if at == stop or (at == next_length if coded else byte == DOT):
            if coded and at < stop:
                next_length += data[at] + 1
            byte = DOT
            labels += 1
            longest = max(longest, at - label)
            domain, suffix, label, run = suffix, label, at + 1, 0
        else:
            digits += _KIND[byte] == _DIGIT
            odd += _KIND[byte] == _ODD
            run = run + 1 if _KIND[byte] == _CONSONANT else 0
            consonants = max(consonants, run)
        # Last byte first, so that the suffix and the domain keep their places.
        if 0 < stop - at <= f.NAME_BYTES:
            put(sheet, f.NAME + stop - at - 1, byte, packet, at, at + 1)
    put(sheet, f.NAME_LENGTH, stop - start, packet, start, stop)
    put(sheet, f.NAME_LABELS, labels, packet, start, stop)
    put(sheet, f.NAME_LONGEST, longest, packet, start, stop)
    put(sheet, f.NAME_DIGITS, digits, packet, start, stop)
    put(sheet, f.NAME_CONSONANTS, consonants, packet, start, stop)
    put(sheet, f.NAME_ODD, odd, packet, start, stop)
    put(sheet, f.NAME_SUFFIX, digest_text(data, suffix, stop), packet, suffix, stop)
    domain_digest = digest_text(data, domain, max(suffix - 1, domain))
    put(sheet, f.NAME_DOMAIN, domain_digest, packet, domain, stop)


@inline
def read_dns_query(sheet: Sheet, packet: int, data: Bytes, at: int, name_end: int) -> None:
    if name_end + 5 <= len(data):
        put(sheet, f.DNS_TYPE, be16(data, name_end + 1), packet, name_end + 1, name_end + 3)
    put(sheet, f.DNS_EXTRAS, be16(data, at + 10), packet, at + 10, at + 12)


@inline
def read_dns_reply(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    if at + dns.HEADER > len(data):
        return False
    put(sheet, f.DNS_RCODE, dns.rcode(data[at:]), packet, at + 3, at + 4)
    put(sheet, f.DNS_ANSWERS, be16(data, at + 6), packet, at + 6, at + 8)
    put(sheet, f.DNS_AUTHORITIES, be16(data, at + 8), packet, at + 8, at + 10)
    return True


@inline
def read_dhcp_request(sheet: Sheet, packet: int, data: Bytes, at: int) -> None:
    start, stop = dhcp.parameters(data[at:])
    digest = 0
    for place in range(at + start, at + stop):
        digest = mix(digest, u8(data, place))
    if stop:
        put(sheet, f.FIRST_WORD, digest & 0xFF, packet, at + start, at + stop)


@inline
def ciphers_at(data: Bytes, at: int, kind: int) -> int:
    """Where the cipher suites start in a client's or server's hello, or 0."""
    session = at + TLS_SESSION_AT
    if session >= len(data) or data[at] != tls.HANDSHAKE or data[at + 5] != kind:
        return 0
    ciphers = session + 1 + int(data[session])
    return ciphers if ciphers + 2 <= len(data) else 0


@inline
def read_server_hello(sheet: Sheet, packet: int, data: Bytes, at: int) -> None:
    cipher = ciphers_at(data, at, tls.SERVER_HELLO)
    if cipher:
        put(sheet, f.TLS_CHOSEN, be16(data, cipher), packet, cipher, cipher + 2)


@inline
def read_http(sheet: Sheet, packet: int, data: Bytes, at: int) -> int:
    """Reads a request. Returns where its headers start."""
    size, path = len(data), at + http.target(data[at:])
    version = find(data, path, size, SPACE) + 1
    put(sheet, f.HTTP_PATH, version - 1 - path, packet, path, version - 1)
    minor = version + len(http.VERSION)
    if minor >= size:
        return size
    put(sheet, f.HTTP_VERSION, data[minor], packet, version, minor + 1)
    first = line = named = find(data, minor, size, LF) + 1
    headers = digest = 0
    while line < size and data[line] != CR:
        end = find(data, line, size, CR)
        if headers < HEADERS_IN_DIGEST:
            digest = mix(digest, digest_text(data, line, find(data, line, end, COLON)))
            named = end
        if starts_with(data, line, _AGENT):
            agent = line + len(_AGENT)
            put(sheet, f.HTTP_AGENT, digest_text(data, agent, end), packet, agent, end)
        headers += 1
        line = end + 2
    is_cut = headers < HEADERS_IN_DIGEST and line >= size
    put(sheet, f.HTTP_HEADERS, digest, packet, first, size if is_cut else named)
    return first


@inline
def read_http_reply(sheet: Sheet, packet: int, data: Bytes, at: int) -> int:
    """Returns how many of a reply's first bytes are steady, or 0 if this is no reply."""
    code = at + len(http.VERSION) + 2
    if code + 3 > len(data) or not http.is_reply(data[at:]):
        return 0
    status = (
        (u8(data, code) & 15) * 100 + (u8(data, code + 1) & 15) * 10 + (u8(data, code + 2) & 15)
    )
    put(sheet, f.HTTP_STATUS, status, packet, code, code + 3)
    header = find(data, at, len(data), LF) + 1
    is_dated = starts_with(data, header, _DATE)
    return min(header + len(_DATE) - at, f.OPENING_BYTES) if is_dated else f.OPENING_BYTES
