"""Opens a QUIC client's Initial packets, whose keys follow from the wire (RFC 9001, 9369)."""

import hmac
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from oddflow.traffic.jit import Bytes, be32, inline, u8

VERSION_2 = 0x6B3343CF
MAX_CONNECTION_ID = 20
_SAMPLE_AT, _SAMPLE = 4, 16  # from the packet number's start
_PADDING, _PING, _ACK, _ACK_ECN, _CRYPTO = 0, 1, 2, 3, 6

_SALTS = {
    version: bytes.fromhex(salt)
    for salt, versions in {
        "38762cf7f55934b34d179ae6a4c80cadccbb7f0a": [1, 0xFF000021, 0xFF000022],
        "0dede3def700a6db819381be6e269dcbf9bd2ed9": [VERSION_2],
        # Drafts 29 to 32, then drafts 23 to 28 with Meta's variants. Old apps still use them.
        "afbfec289993d24c9e9786f19c6111e04390a899": range(0xFF00001D, 0xFF000021),
        "c3eef712c72ebb5a11a7d2432bb46365bef9f502": [
            *range(0xFF000017, 0xFF00001D),
            *(0xFACEB002, 0xFACEB00E),
        ],
    }.items()
    for version in versions
}
_VERSIONS = np.array(list(_SALTS))


@inline
def _has_salt(version: int) -> bool:
    at = 0
    while at < len(_VERSIONS) and _VERSIONS[at] != version:
        at += 1
    return at < len(_VERSIONS)


@inline
def is_long_header(packet: Bytes) -> bool:
    version = be32(packet, 1)
    is_googles = version >> 16 in (0x5130, 0x5430) and 48 <= version >> 8 & 0xFF <= 57  # "Q046"
    return u8(packet, 0) >= 0x80 and (
        is_googles or (_has_salt(version) and u8(packet, 5) <= MAX_CONNECTION_ID)
    )


@inline
def _varint(data: Bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value, end = u8(data, at) & 0x3F, at + (1 << (u8(data, at) >> 6))
    for place in range(at + 1, end):
        value = value << 8 | u8(data, place)
    return value, end


@inline
def initial(packet: Bytes) -> tuple[int, int]:
    """Where a whole Initial's packet number starts and where the packet ends, or zeros."""
    version = be32(packet, 1)
    if u8(packet, 0) & 0xB0 != (0x90 if version == VERSION_2 else 0x80) or not _has_salt(version):
        return 0, 0
    source_at = 6 + u8(packet, 5)
    token, at = _varint(packet, source_at + 1 + u8(packet, source_at))
    size, at = _varint(packet, at + min(token, len(packet)))
    if u8(packet, 5) > MAX_CONNECTION_ID or not _SAMPLE_AT + _SAMPLE <= size <= len(packet) - at:
        return 0, 0
    return at, at + size


@inline
def next_crypto(frames: Bytes, at: int) -> tuple[int, Bytes, int]:
    """The next CRYPTO frame's offset, data and end. After the last, the data is empty."""
    while at < len(frames):
        kind, at = u8(frames, at), at + 1
        if kind == _CRYPTO:
            offset, at = _varint(frames, at)
            size, at = _varint(frames, at)
            if size:
                return offset, frames[at : at + size], at + size
        elif kind in (_ACK, _ACK_ECN):
            ranges, at = _varint(frames, _varint(frames, _varint(frames, at)[1])[1])
            for _ in range(1 + 2 * min(ranges, len(frames)) + 3 * (kind == _ACK_ECN)):
                at = _varint(frames, at)[1]
        elif kind not in (_PADDING, _PING):
            break
    return 0, frames[:0], len(frames)


class _Keys(NamedTuple):
    payload: AESGCM
    iv: int
    header: CipherContext


def _expand(secret: bytes, label: bytes, size: int) -> bytes:
    """TLS 1.3's HKDF-Expand-Label, for no more than one block."""
    info = b"\0%c%ctls13 %b\0" % (size, 6 + len(label), label)
    return hmac.digest(secret, info + b"\1", "sha256")[:size]


@lru_cache(256)
def _keys(version: int, connection_id: bytes) -> _Keys:
    secret = _expand(hmac.digest(_SALTS[version], connection_id, "sha256"), b"client in", 32)
    prefix = b"quicv2 " if version == VERSION_2 else b"quic "
    return _Keys(
        AESGCM(_expand(secret, prefix + b"key", 16)),
        int.from_bytes(_expand(secret, prefix + b"iv", 12)),
        Cipher(algorithms.AES(_expand(secret, prefix + b"hp", 16)), modes.ECB()).encryptor(),
    )


def destination_id(packet: bytes) -> bytes:
    return packet[6 : 6 + packet[5]]


def decrypt(packet: bytes, number_at: int, connection_id: bytes) -> bytes:
    """The frames of an Initial, or nothing if that connection ID did not make its keys."""
    keys, sample = _keys(int.from_bytes(packet[1:5]), connection_id), number_at + _SAMPLE_AT
    mask = keys.header.update(packet[sample : sample + _SAMPLE])
    first = packet[0] ^ mask[0] & 0x0F
    size = (first & 3) + 1
    end = number_at + size
    number = int.from_bytes(packet[number_at:end]) ^ int.from_bytes(mask[1 : 1 + size])
    header = bytes([first]) + packet[1:number_at] + number.to_bytes(size)
    try:
        return keys.payload.decrypt((keys.iv ^ number).to_bytes(12), packet[end:], header)
    except InvalidTag:
        return b""
