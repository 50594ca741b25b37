"""The `default` preset's view of a flow: a grid of named fields, one token each.

Rows 0 to 7 hold one packet each. Then come the fields of the whole flow, the first bytes of the
client's request, and the first bytes of the server's reply. Nothing that is random for each
connection has a field: addresses, IP ID, flow label, checksums, sequence numbers, TCP timestamps,
SACK blocks, the client's port, DNS IDs, TLS randoms, the order of TLS extensions, QUIC's connection
IDs, and the clocks in ping, NTP and HTTP.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import HEAD_PACKETS

ROWS = 16
COLUMNS = 16
POSITIONS = ROWS * COLUMNS
ABSENT = 256  # the token of a field that the flow does not have
UNKNOWN = -1  # and of one that was not captured, until the neighbours fill it in
MAX_VALUE = 0xFFFF


class Scale(IntEnum):
    """How a measured value becomes a token."""

    LOW_BYTE = 0
    HIGH_BYTE = 1
    DIGEST = 2  # both bytes folded: equal values agree, and near ones mean nothing
    FINE = 3  # four steps to a doubling
    COARSE = 4  # one step to a doubling
    DECADE = 5
    COUNT = 6


def _token_table() -> NDArray[np.uint8]:
    value = np.arange(MAX_VALUE + 1)
    return np.array(
        [
            value & 0xFF,
            value >> 8,
            (value + 167 * (value >> 8)) & 0xFF,
            np.round(4 * np.log2(value + 1)),
            np.round(np.log2(value + 1)),
            np.floor(np.log10(np.maximum(value, 1))),
            np.minimum(value, 0xFF),
        ]
    ).astype(np.uint8)


TOKENS = _token_table()  # [scale, value]


@dataclass(frozen=True)
class Field:
    name: str
    scale: Scale = Scale.LOW_BYTE
    reach: int = 1  # tokens this far apart are wholly different; 1 for a category


_packet_fields: list[Field] = []
_flow_fields: list[Field] = []


def _packet(name: str, scale: Scale = Scale.LOW_BYTE, reach: int = 1) -> int:
    """Adds a field to every packet's row, and returns its column."""
    _packet_fields.append(Field(name, scale, reach))
    return len(_packet_fields) - 1


def _flow(name: str, scale: Scale = Scale.LOW_BYTE, reach: int = 1, repeat: int = 1) -> int:
    """Adds a field of the whole flow, and returns its first position."""
    position = HEAD_PACKETS * COLUMNS + len(_flow_fields)
    _flow_fields.extend([Field(name, scale, reach)] * repeat)
    return position


LEAD_BYTES = 3
DIRECTION = _packet("direction")
SIZE = _packet("size", Scale.FINE, 4)
GAP = _packet("gap", Scale.DECADE, 2)
TTL = _packet("ttl", Scale.COUNT, 8)
TOS = _packet("tos")
IP_FLAGS = _packet("ip_flags")
TCP_FLAGS = _packet("tcp_flags")
WINDOW = _packet("tcp_window", Scale.FINE, 4)
OPTIONS = _packet("tcp_options", Scale.DIGEST)
MSS = _packet("tcp_mss", Scale.DIGEST)
WINDOW_SCALE = _packet("tcp_window_scale")
SEQUENCE = _packet("tcp_sequence")
CONTENT = _packet("content")
LEAD = min(_packet("payload") for _ in range(LEAD_BYTES))

PROTOCOL = _flow("protocol")
IP_VERSION = _flow("ip_version")
PORT_HIGH = _flow("dest_port", Scale.HIGH_BYTE)
PORT_LOW = _flow("dest_port")
SOURCE_PORT = _flow("src_port")
APPLICATION = _flow("application")
PACKETS = _flow("packets", Scale.COUNT, 2)
REPLIES = _flow("replies", Scale.COUNT, 2)

NAME_LENGTH = _flow("name_length", Scale.FINE, 4)
NAME_LABELS = _flow("name_labels", Scale.COUNT, 2)
NAME_LONGEST = _flow("name_longest_label", Scale.FINE, 4)
NAME_DIGITS = _flow("name_digits", Scale.COARSE, 2)
NAME_CONSONANTS = _flow("name_consonants", Scale.COUNT, 3)
NAME_ODD = _flow("name_odd_characters", Scale.COARSE, 2)
NAME_SUFFIX = _flow("name_suffix", Scale.DIGEST)
NAME_DOMAIN = _flow("name_domain", Scale.DIGEST)

DNS_TYPE = _flow("dns_type", Scale.DIGEST)
DNS_EXTRAS = _flow("dns_additional", Scale.COUNT)
DNS_RCODE = _flow("dns_rcode")
DNS_ANSWERS = _flow("dns_answers", Scale.COARSE, 2)
DNS_AUTHORITIES = _flow("dns_authorities", Scale.COARSE, 2)

TLS_VERSION = _flow("tls_version", Scale.DIGEST)
TLS_CIPHER_COUNT = _flow("tls_cipher_count", Scale.FINE, 4)
TLS_CIPHERS = _flow("tls_ciphers", Scale.DIGEST)
TLS_ALPN = _flow("tls_alpn", Scale.DIGEST)
FIRST_WORD = _flow("first_word")  # in DHCP, the options that the client asks for
TLS_CHOSEN = _flow("tls_chosen_cipher", Scale.DIGEST)

HTTP_PATH = _flow("http_path_length", Scale.FINE, 8)
HTTP_VERSION = _flow("http_version")
HTTP_HEADERS = _flow("http_headers", Scale.DIGEST)
HTTP_AGENT = _flow("http_user_agent", Scale.DIGEST)
HTTP_STATUS = _flow("http_status", Scale.DIGEST)

NAME_BYTES = 32
OPENING_BYTES = 32
NAME = _flow("name", repeat=NAME_BYTES)
REQUEST = _flow("payload", repeat=OPENING_BYTES)
REPLY = _flow("payload", repeat=OPENING_BYTES)

FIELDS = tuple(_packet_fields * HEAD_PACKETS + _flow_fields)  # by position
SCALES = np.array([field.scale for field in FIELDS], np.uint8)
REACH = np.array([field.reach for field in FIELDS], np.int16)
NAMES = tuple(field.name for field in FIELDS)

# A window is always full and has no TLS hello, so it puts those positions to other uses.
WINDOW_MARK = 0xFF  # in place of the count of packets
CLIENT_CONTENT, SERVER_CONTENT, MEAN_SIZE = TLS_VERSION, TLS_CHOSEN, TLS_CIPHER_COUNT
_IN_WINDOW = {
    PACKETS: "window",
    CLIENT_CONTENT: "client_content",
    SERVER_CONTENT: "server_content",
    MEAN_SIZE: "mean_size",
}
# Version 1 of the grid has the same layout, but for two fields.
VERSION = 2
TLS_FIRST_CIPHER, TLS_SESSION = TLS_ALPN, FIRST_WORD
_IN_VERSION_1 = {TLS_FIRST_CIPHER: "tls_first_cipher", TLS_SESSION: "tls_session"}


def name_at(position: int, in_window: bool, version: int = VERSION) -> str:
    others = _IN_WINDOW if in_window else _IN_VERSION_1 if version == 1 else {}
    return others.get(position, NAMES[position])


# For a packet's field, its position in the first packet. Any other position is its own.
FIRST_OF_ITS_KIND = np.arange(POSITIONS)
FIRST_OF_ITS_KIND[: HEAD_PACKETS * COLUMNS] %= COLUMNS


def are_windows(tokens: NDArray[np.int16]) -> NDArray[np.bool_]:
    marked: NDArray[np.bool_] = tokens[:, PACKETS] == WINDOW_MARK
    return marked


def _importance() -> NDArray[np.float32]:
    """How much each position counts in every detector's score.

    One byte of text says less than a field. Later packets count less, because loss and
    reordering move them about.
    """
    packet = np.ones(COLUMNS)
    packet[LEAD:] = 0.2
    packets = np.outer(0.7 ** np.arange(HEAD_PACKETS), packet).ravel()
    flow = np.full(NAME - len(packets), 3.0)
    return np.concatenate([packets, flow, np.full(POSITIONS - NAME, 0.125)], dtype=np.float32)


IMPORTANCE = _importance()
