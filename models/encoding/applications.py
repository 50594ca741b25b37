"""Reads DNS, TLS and HTTP openings, by their content and never by their port.

`data` is one packet as stored, `at` is where its payload starts, and every read is checked
against its length. A reader returns False, and leaves the sheet alone, if the payload is not its.
"""

from __future__ import annotations

import numpy as np

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import Sheet, digest_text, lower, mix, put
from oddflow.traffic.jit import Bytes, be16, inline

UNKNOWN, DNS, TLS, HTTP = range(4)
TEXT, MOSTLY_TEXT, STRUCTURED, DENSE = range(4)
CONTENT_BYTES = 64

DNS_HEADER = 12
MAX_LABEL = 63
NTP_SIZE = 48
TLS_HANDSHAKE = 22
TLS_SESSION_AT = 43  # after the record header, handshake header, version and random
HEADERS_IN_DIGEST = 4  # few enough to lie within the stored bytes of most requests
DOT, SPACE, COLON, CR, LF = b". :\r\n"


def _text(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8).copy()


_HTTP = _text(b"http/1.")
_HOST = _text(b"host: ")
_DATE = _text(b"date: ")
_AGENT = _text(b"user-agent: ")
_DIGIT, _CONSONANT, _PLAIN, _ODD = range(4)
_KIND = np.full(256, _ODD, np.uint8)
_KIND[_text(b"0123456789")] = _DIGIT
_KIND[_text(b"bcdfghjklmnpqrstvwxz")] = _CONSONANT
_KIND[_text(b"aeiouy-_")] = _PLAIN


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
def _read_name(sheet: Sheet, packet: int, data: Bytes, start: int, stop: int, dns: bool) -> None:
    """A host name, written with dots or (DNS) with a length before each label."""
    labels = longest = digits = odd = consonants = run = 0
    label = suffix = domain = start
    next_length = start - 1
    if dns and stop > start:
        next_length += data[start - 1] + 1
    for at in range(start, stop + 1):
        byte = DOT if at == stop else lower(data[at])  # resolvers may randomise the case
        if at == stop or (at == next_length if dns else byte == DOT):
            if dns and at < stop:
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
def read_dns(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    name = at + DNS_HEADER
    if name >= len(data) or not 1 <= be16(data, at + 4) <= 8:
        return False
    if data[at + 6] or data[at + 8] or data[at + 10]:  # 256 records or more in one section
        return False
    end = name
    while end < len(data) and data[end]:
        if data[end] > MAX_LABEL:
            return False
        end += data[end] + 1
    whole = end + 5 <= len(data)
    if not whole and end - name < MAX_LABEL:  # only a long name can outrun the stored bytes
        return False
    _read_name(sheet, packet, data, name + 1, max(min(end, len(data)), name + 1), True)
    if whole:
        put(sheet, f.DNS_TYPE, be16(data, end + 1), packet, end + 1, end + 3)
    put(sheet, f.DNS_EXTRAS, be16(data, at + 10), packet, at + 10, at + 12)
    return True


@inline
def read_dns_reply(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    if at + DNS_HEADER > len(data):
        return False
    put(sheet, f.DNS_RCODE, data[at + 3] & 0x0F, packet, at + 3, at + 4)
    put(sheet, f.DNS_ANSWERS, be16(data, at + 6), packet, at + 6, at + 8)
    put(sheet, f.DNS_AUTHORITIES, be16(data, at + 8), packet, at + 8, at + 10)
    return True


@inline
def is_tls_record(data: Bytes, at: int) -> bool:
    return at + 5 <= len(data) and 20 <= data[at] <= 23 and data[at + 1] == 3 and data[at + 2] <= 4


@inline
def _after_hello(data: Bytes, at: int, kind: int) -> int:
    """Where the cipher suites start in a client's (1) or server's (2) hello, or 0."""
    session = at + TLS_SESSION_AT
    if session >= len(data) or data[at] != TLS_HANDSHAKE or data[at + 5] != kind:
        return 0
    ciphers = session + 1 + int(data[session])
    return ciphers if ciphers + 2 <= len(data) else 0


@inline
def read_tls(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    if not is_tls_record(data, at):
        return False
    start = _after_hello(data, at, 1)
    if not start:
        return True
    put(sheet, f.TLS_VERSION, be16(data, at + 9), packet, at + 9, at + 11)
    put(sheet, f.TLS_SESSION, data[at + TLS_SESSION_AT], packet, at + TLS_SESSION_AT, start)
    stop = start + 2 + be16(data, start)
    count = digest = 0
    for place in range(start + 2, min(stop, len(data) - 1), 2):
        cipher = be16(data, place)
        if cipher & 0x0F0F != 0x0A0A:  # RFC 8701's random fillers
            if not count:
                put(sheet, f.TLS_FIRST_CIPHER, cipher, packet, place, place + 2)
            count += 1
            digest = mix(digest, cipher)
    put(sheet, f.TLS_CIPHER_COUNT, count, packet, start, stop)
    put(sheet, f.TLS_CIPHERS, digest, packet, start, stop)
    extension = stop + data[stop] + 3 if stop < len(data) else len(data)
    while extension + 9 <= len(data):
        if be16(data, extension) == 0:  # server_name
            name = extension + 9
            end = min(name + be16(data, name - 2), len(data))
            _read_name(sheet, packet, data, name, end, False)
            break
        extension += 4 + be16(data, extension + 2)
    return True


@inline
def read_tls_reply(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    if not is_tls_record(data, at):
        return False
    cipher = _after_hello(data, at, 2)
    if cipher:
        put(sheet, f.TLS_CHOSEN, be16(data, cipher), packet, cipher, cipher + 2)
    return True


@inline
def _find(data: Bytes, at: int, stop: int, byte: int) -> int:
    while at < stop and data[at] != byte:
        at += 1
    return at


@inline
def _starts_with(data: Bytes, at: int, text: Bytes) -> bool:
    if at + len(text) > len(data):
        return False
    matched = 0
    while matched < len(text) and lower(data[at + matched]) == text[matched]:
        matched += 1
    return matched == len(text)


@inline
def read_http(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    size = len(data)
    path = at
    while path < size and (65 <= data[path] <= 90 or data[path] == 45):
        path += 1
    if path - at < 3 or path + 1 >= size or data[path] != SPACE:
        return False
    path += 1
    version = _find(data, path, size, SPACE) + 1
    cut = version + len(_HTTP) >= size
    if not (data[path] == 47 if cut else _starts_with(data, version, _HTTP)):
        return False
    put(sheet, f.HTTP_PATH, version - 1 - path, packet, path, version - 1)
    if cut:
        return True
    minor = version + len(_HTTP)
    put(sheet, f.HTTP_VERSION, data[minor], packet, version, minor + 1)
    first = line = named = _find(data, minor, size, LF) + 1
    headers = digest = 0
    while line < size and data[line] != CR:
        end = _find(data, line, size, CR)
        if headers < HEADERS_IN_DIGEST:
            digest = mix(digest, digest_text(data, line, _find(data, line, end, COLON)))
            named = end
        if _starts_with(data, line, _HOST):
            name = line + len(_HOST)
            _read_name(sheet, packet, data, name, _find(data, name, end, COLON), False)
        elif _starts_with(data, line, _AGENT):
            agent = line + len(_AGENT)
            put(sheet, f.HTTP_AGENT, digest_text(data, agent, end), packet, agent, end)
        headers += 1
        line = end + 2
    put(sheet, f.HTTP_HEADERS, digest, packet, first, named)
    return True


@inline
def before_date(data: Bytes, at: int) -> int:
    """How many bytes of an HTTP reply come before a leading Date header's value."""
    header = _find(data, at, len(data), LF) + 1
    return header + len(_DATE) - at if _starts_with(data, header, _DATE) else len(data) - at


@inline
def is_ntp(data: Bytes, at: int) -> bool:
    if len(data) - at < NTP_SIZE:
        return False
    version, mode, stratum, poll = data[at] >> 3 & 7, data[at] & 7, data[at + 1], data[at + 2]
    return bool(1 <= version <= 4 and 1 <= mode <= 5 and stratum <= 16 and poll <= 17)


@inline
def read_http_reply(sheet: Sheet, packet: int, data: Bytes, at: int) -> bool:
    code = at + len(_HTTP) + 2
    if code + 3 > len(data) or not _starts_with(data, at, _HTTP):
        return False
    status = (data[code] & 15) * 100 + (data[code + 1] & 15) * 10 + (data[code + 2] & 15)
    put(sheet, f.HTTP_STATUS, status, packet, code, code + 3)
    return True
