"""Masks well-known credential fields in heads, before they are stored.

A masked byte becomes the stand-in of its kind. The field grid reads payloads through the same
table, so masking changes no score.
"""

import string

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import Heads
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel, u8
from oddflow.traffic.names import http
from oddflow.traffic.names import protocols as app
from oddflow.traffic.names.openings import contents
from oddflow.traffic.names.text import COLON, SPACE, constant, find, starts_with
from oddflow.traffic.names.views import returns_view

# Control bytes and spaces stay, since they give a message its form.
STAND_INS = np.arange(256, dtype=np.uint8)
STAND_INS[constant(string.punctuation.encode())] = ord("*")
STAND_INS[constant((string.ascii_letters + string.digits).encode())] = ord("x")
STAND_INS[127:] = 0x80


def _table(words: str) -> Bytes:
    """A row for each word, which a zero ends."""
    return np.array(words.encode().split(b"|"), "S16").view(np.uint8).reshape(-1, 16)


# The rest of a line that starts so is secret, and after a login all that the client sends.
_COMMANDS = _table("pass |apop |acct |auth |login |authenticate ")
_FIRST_LOGIN = 3  # of those
_REDIS_WORDS = _table("auth\r|requirepass\r|masterauth\r")
_PROMPTS = _table("334 |+ |+\r")
# The value of a header, parameter or JSON member is secret if its name holds one of these.
_SECRET_NAMES = _table("auth|cookie|token|key|secret|pass|pwd|sess|sid|sig|cred|jwt|code|otp")
_AGENT, _PASSWORD, _SCHEME = constant(b"user-agent:"), constant(b"password:"), constant(b"://")
_NTLM_ANSWER = constant(b"ntlmssp\0\3")
_EQUALS, _QUOTE, _AMPERSAND, _SLASH, _AT, _BACKSLASH, _HYPHEN, _UNDERSCORE, _X = b'="&/@\\-_x'
_MQTT_CONNECT, _LDAP_BIND, _PGSQL_PASSWORD, _OCTET_STRING = 0x10, 0x60, ord("p"), 4
_WITHOUT_CREDENTIALS = (*app.DNS_FORMAT, app.TLS, app.QUIC, app.SSH, app.NTP, app.DHCP)


def mask_credentials(heads: Heads) -> Heads:
    """A copy in which every length is as it was."""
    data = heads.data.copy()
    _mask_heads(heads.flows, heads.packets, heads.offsets, data)
    return Heads(heads.flows, heads.packets, data)


@inline
def _mask(secret: Bytes) -> None:
    for at in range(len(secret)):
        secret[at] = STAND_INS[secret[at]]


@inline
def _match(text: Bytes, at: int, words: Bytes) -> tuple[int, int]:
    """Which word stands at `at`, or -1, and where it ends."""
    for index in range(len(words)):
        word = words[index]
        size = find(word, 0, len(word), 0)
        if starts_with(text, at, word[:size]):
            return index, at + size
    return -1, at


@inline
def _secret_name(line: Bytes, stop: int) -> int:
    """Where the name that ends at `stop` starts, or -1 if its value is no secret."""
    start, is_secret = stop, False
    while STAND_INS[u8(line, start - 1)] == _X or u8(line, start - 1) in (_HYPHEN, _UNDERSCORE):
        start -= 1
        is_secret |= _match(line, start, _SECRET_NAMES)[0] >= 0
    return start if is_secret else -1


@inline
def _value_end(line: Bytes, at: int) -> int:
    if u8(line, at) != _QUOTE:
        return min(find(line, at, len(line), _AMPERSAND), find(line, at, len(line), SPACE))
    at += 1
    while at < len(line) and line[at] != _QUOTE:
        at += 1 + (line[at] == _BACKSLASH)
    return at


@inline
def _mask_values(line: Bytes) -> None:
    for at in range(len(line)):
        start = stop = at + 1
        if line[at] == _EQUALS:
            if _secret_name(line, at) >= 0:
                stop = _value_end(line, start)
        elif starts_with(line, at, _SCHEME):  # scheme://user:password@host
            start = at + len(_SCHEME)
            end = min(find(line, start, len(line), _SLASH), find(line, start, len(line), SPACE))
            stop = find(line, start, end, _AT)
            stop = stop if stop < end else start
        elif line[at] == COLON:
            in_json = u8(line, at - 1) == _QUOTE
            name = _secret_name(line, at - in_json)
            if in_json and name >= 0:
                start += u8(line, start) == SPACE
                stop = _value_end(line, start)
            elif name == 0:
                stop = len(line)
        _mask(line[start + (u8(line, start) == _QUOTE) : stop])


@inline
def _mask_text(payload: Bytes, has_commands: bool) -> bool:
    """Returns whether a login has begun."""
    at = 0
    while at < len(payload):
        end, following = http.line(payload, at)
        line = payload[at:end]
        if has_commands:
            if _match(payload, at, _REDIS_WORDS)[0] >= 0:
                _mask(payload[following:])
                return False
            command, rest = _match(line, 0, _COMMANDS)
            if command < 0:  # IMAP's commands follow a tag
                command, rest = _match(line, find(line, 0, len(line), SPACE) + 1, _COMMANDS)
            if command >= _FIRST_LOGIN:
                _mask(payload[at + rest :])
                return True
            if command >= 0:
                _mask(line[rest:])
        if not starts_with(line, 0, _AGENT):
            _mask_values(line)
        at = following
    return False


@inline
def _past_value(message: Bytes, at: int) -> int:
    start, size = contents(message, at)
    return start + size


@returns_view
def _binary_secret(payload: Bytes, app_proto: int, from_server: bool) -> Bytes:
    second = _past_value(payload, contents(payload, 0)[0])  # in an ASN.1 sequence
    start, size = contents(payload, second)
    if app_proto == app.SNMP:
        return payload[start : start + size * (u8(payload, second) == _OCTET_STRING)]
    if app_proto == app.LDAP and u8(payload, second) == _LDAP_BIND:
        return payload[_past_value(payload, _past_value(payload, start)) :]  # version, and name
    if app_proto == app.MQTT and u8(payload, 0) == _MQTT_CONNECT:
        return payload[12:]  # what follows the protocol's name and flags
    if app_proto == app.PGSQL and not from_server and u8(payload, 0) == _PGSQL_PASSWORD:
        return payload[5:]
    at = 0
    while at < len(payload) and not starts_with(payload, at, _NTLM_ANSWER):
        at += 1
    return payload[at + len(_NTLM_ANSWER) :]


@inline
def _asks_for_secret(reply: Bytes) -> bool:
    size = len(reply) - (u8(reply, len(reply) - 1) == SPACE)
    return _match(reply, 0, _PROMPTS)[0] >= 0 or starts_with(
        reply, size - len(_PASSWORD), _PASSWORD
    )


@inline
def _mask_flow(flow: Record, packets: Records, data: Bytes) -> None:
    is_http, in_login, in_line, start = flow.app_proto == app.HTTP, False, False, 0
    for index in range(flow.packets):
        packet = packets[index]
        payload = data[start + packet.payload_at : start + packet.stored]
        start += packet.stored
        if not len(payload):
            continue
        from_client = not packet.from_server
        if from_client and in_login:
            _mask(payload)
        elif from_client and in_line and not http.is_request(payload):  # perhaps in a cookie
            _mask(payload[: http.line(payload, 0)[0]])
        in_login |= not from_client and not is_http and _asks_for_secret(payload)
        in_login |= _mask_text(payload, not is_http and (from_client or flow.midstream != 0))
        _mask(_binary_secret(payload, 0 + flow.app_proto, not from_client))
        if from_client:
            in_line = is_http and (len(payload) < packet.payload or payload[-1] > SPACE)


@kernel
def _mask_heads(flows: Records, packets: Records, offsets: NDArray[np.int64], data: Bytes) -> None:
    for row in range(len(flows)):
        if flows[row].app_proto not in _WITHOUT_CREDENTIALS:
            _mask_flow(flows[row], packets[row], data[offsets[row] : offsets[row + 1]])
