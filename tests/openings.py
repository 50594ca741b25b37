"""Builders for the messages that open a flow: DNS, TLS, QUIC and DHCP. Each returns bytes."""

import struct
from ipaddress import ip_address

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from tests.packets import CLIENT, SERVER, ip, tcp

QUIC_1, QUIC_2 = 1, 0x6B3343CF
QUIC_SALTS = {
    QUIC_1: bytes.fromhex("38762cf7f55934b34d179ae6a4c80cadccbb7f0a"),
    QUIC_2: bytes.fromhex("0dede3def700a6db819381be6e269dcbf9bd2ed9"),
}
MAC = bytes.fromhex("02005e0000ab")


def sized(data, size=2):
    return len(data).to_bytes(size) + data


def shorts(values):
    return b"".join(value.to_bytes(2) for value in values)


def dns_name(name):
    return b"".join(sized(label, 1) for label in name.split(b".") if label) + b"\0"


def dns_query(name, kind=1, ident=7):
    return shorts([ident, 0x0100, 1, 0, 0, 0]) + dns_name(name) + shorts([kind, 1])


def dns_reply(name, *answers, rcode=0, ident=7):
    """An answer is an address as text, or an alias as bytes. Each belongs to the alias before."""
    message, owner = shorts([ident, 0x8180 | rcode, 1, len(answers), 0, 0]), b"\xc0\x0c"
    message += dns_query(name)[12:]
    for answer in answers:
        is_alias = isinstance(answer, bytes)
        data = dns_name(answer) if is_alias else ip_address(answer).packed
        kind = 5 if is_alias else 1 if len(data) == 4 else 28
        message += owner + struct.pack(">HHI", kind, 1, 60) + sized(data)
        owner = data if is_alias else owner
    return message


def server_name(name):
    return 0, sized(b"\0" + sized(name))


def hello(extensions, ciphers=(0x1301,), random=bytes(32)):
    """A ClientHello outside any record. `extensions` has pairs of a type and bytes."""
    listed = b"".join(kind.to_bytes(2) + sized(body) for kind, body in extensions)
    start = b"\3\3" + random + sized(random, 1) + sized(shorts(ciphers)) + b"\1\0"
    return b"\1" + sized(start + sized(listed), 3)


def browser_hello(name, rng):
    """About 1,900 bytes, which differ by chance in all the ways that a browser's do."""
    grease = [0x0A0A + 0x1010 * number for number in rng.sample(range(16), 4)]
    extensions = [
        server_name(name),
        (51, rng.randbytes(1258)),
        (0xFE0D, rng.randbytes(rng.choice([186, 218, 250, 282]))),
        (43, sized(shorts([grease[0], 0x304, 0x303]), 1)),
        (16, sized(sized(b"h2", 1))),
        (13, sized(shorts([0x403, 0x804]))),
    ]
    rng.shuffle(extensions)
    extensions = [(grease[1], b""), *extensions, (grease[2], b"\0")]
    return hello(extensions, [grease[3], 0x1301, 0x1302], rng.randbytes(32))


def records(message, size=1 << 14):
    return b"".join(b"\x16\3\1" + sized(piece) for _, piece in cut(message, size))


def client_hello(name, ciphers=(0x1301,), random=bytes(32)):
    return records(hello([(21, bytes(3)), server_name(name)], ciphers, random))


def server_hello(cipher=0x1301):
    return records(b"\2" + sized(b"\3\3" + bytes(33) + shorts([cipher]) + bytes(3), 3))


def cut(data, size):
    """Pairs of an offset and a piece. `size` is that of each piece, or a list of places."""
    starts = [0, *size] if isinstance(size, list) else range(0, len(data), size)
    return [(at, data[at:end]) for at, end in zip(starts, [*starts[1:], None], strict=True)]


def segments(pieces, reply=b"", port=40000, dest_port=443, start=1000, server=SERVER):
    """IP packets: a handshake, the client's `pieces` as from `cut`, and the server's reply."""

    def packet(side, flags, data, seq):
        way = -1 if side else 1
        segment = tcp(*(port, dest_port)[::way], flags, data, seq=seq % 2**32, ack=1)
        return ip(*(CLIENT, server)[::way], segment)

    last = max(at for at, _ in pieces)
    synack = tcp(dest_port, port, "SA", seq=0, ack=(start + 1) % 2**32)
    return [
        packet(0, "S", b"", start),
        ip(server, CLIENT, synack),
        packet(0, "A", b"", start + 1),
        *(packet(0, "PA" if at == last else "A", piece, start + 1 + at) for at, piece in pieces),
        *([packet(1, "A", b"", 1), packet(1, "PA", reply, 1)] if reply else []),
    ]


def varint(value):
    return (0x4000 | value).to_bytes(2)


def crypto_frames(pieces):
    """With a PING and some padding after each."""
    return b"".join(
        b"\6" + varint(at) + varint(len(data)) + data + b"\1\0\0" for at, data in pieces
    )


def initial(frames, connection_id, number=0, version=QUIC_1, token=b"", first_id=None, size=1150):
    """A client's protected Initial. Its keys come from `first_id`, if it goes to another."""

    def label(text, length):
        return shorts([length]) + sized(b"tls13 " + text, 1) + b"\0"

    secret = HKDF(SHA256(), 32, QUIC_SALTS[version], label(b"client in", 32))
    secret = secret.derive(first_id or connection_id)
    prefix = b"quic " if version == QUIC_1 else b"quicv2 "
    key, iv, mask_key = (
        HKDFExpand(SHA256(), length, label(prefix + name, length)).derive(secret)
        for name, length in ((b"key", 16), (b"iv", 12), (b"hp", 16))
    )
    frames, first = frames.ljust(size, b"\0"), 0xC1 if version == QUIC_1 else 0xD1
    middle = version.to_bytes(4) + sized(connection_id, 1) + b"\0" + varint(len(token)) + token
    middle += varint(2 + len(frames) + 16)
    nonce = (int.from_bytes(iv) ^ number).to_bytes(12)
    sealed = AESGCM(key).encrypt(nonce, frames, bytes([first]) + middle + number.to_bytes(2))
    mask = Cipher(algorithms.AES(mask_key), modes.ECB()).encryptor().update(sealed[2:18])
    hidden = (number ^ int.from_bytes(mask[1:3])).to_bytes(2)
    return bytes([first ^ mask[0] & 15]) + middle + hidden + sealed


def browser_initials(name, rng, version=QUIC_1):
    """Two datagrams with a hello in shuffled pieces."""
    pieces, connection_id = cut(browser_hello(name, rng), rng.randint(70, 120)), rng.randbytes(8)
    rng.shuffle(pieces)
    return [initial(crypto_frames(pieces[n::2]), connection_id, n, version) for n in range(2)]


def dhcp(kind, options=(), *, held="0.0.0.0", given="0.0.0.0"):
    """`kind` is DHCP's message type, and `options` has pairs of a code and bytes."""
    start = bytes([2 if kind in (2, 5, 6) else 1, 1, 6, 0]) + b"xid!" + bytes(4)
    start += ip_address(held).packed + ip_address(given).packed + bytes(8) + MAC
    listed = b"".join(
        bytes([code]) + sized(data, 1) for code, data in [(53, bytes([kind])), *options]
    )
    return start.ljust(236, b"\0") + b"\x63\x82\x53\x63" + listed + b"\xff"
