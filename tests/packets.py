"""Small builders for packets and capture files. Each returns bytes, and they nest:

    pcap([ethernet(ip("10.0.0.1", "10.0.0.2", tcp(40000, 80, "S")))])

Transport checksums are left at zero, as offload leaves them.
"""

import struct
from ipaddress import ip_address

from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream

CLIENT, SERVER = "10.0.0.5", "10.0.0.9"
CLIENT6, SERVER6 = "2001:db8::5", "2001:db8::9"
START = 1_700_000_000  # seconds
ETHERNET, RAW = 1, 101  # link types
MACS = bytes.fromhex("020000000002 020000000001")
TCP_FLAGS = "FSRPAUEC"


class Payload(bytes):
    """Bytes that know their IP protocol number."""

    def __new__(cls, proto, data=b""):
        self = super().__new__(cls, data)
        self.proto = proto
        return self


def padded(data, unit=4):
    return data + bytes(-len(data) % unit)


def tcp(source, dest, flags="A", data=b"", *, seq=1000, ack=0, window=64240, options=b""):
    bits = sum(1 << TCP_FLAGS.index(flag) for flag in flags)
    options = padded(options)
    words = 5 + len(options) // 4
    header = struct.pack(">HHIIBBHHH", source, dest, seq, ack, words << 4, bits, window, 0, 0)
    return Payload(6, header + options + data)


def udp(source, dest, data=b""):
    return Payload(17, struct.pack(">HHHH", source, dest, 8 + len(data), 0) + data)


def icmp(kind, code=0, data=b"", *, ident=0, seq=0):
    return Payload(1, struct.pack(">BBHHH", kind, code, 0, ident, seq) + data)


def icmp6(kind, code=0, data=b"", *, ident=0, seq=0):
    return Payload(58, icmp(kind, code, data, ident=ident, seq=seq))


def sctp(source, dest, chunk=0, *, tag=0, data=bytes(16)):
    header = struct.pack(">HHIIBBH", source, dest, tag, 0, chunk, 0, 4 + len(data))
    return Payload(132, header + data)


def extension(proto, payload, size=8):
    """An IPv6 options or routing header before `payload`."""
    return Payload(proto, padded(bytes([payload.proto, size // 8 - 1]), size) + payload)


def ipv4(source, dest, payload, *, ttl=64, tos=0, ident=0, fragment=0, options=b"", length=None):
    """`fragment` is the whole field of flags and offset."""
    options = padded(options)
    size = 20 + len(options)
    length = size + len(payload) if length is None else length
    fields = 0x40 | size // 4, tos, length, ident, fragment, ttl, payload.proto, 0
    header = struct.pack(">BBHHHBBH", *fields)
    header += ip_address(source).packed + ip_address(dest).packed + options
    checksum = -int.from_bytes(header) % 0xFFFF
    return Payload(4, header[:10] + checksum.to_bytes(2) + header[12:] + payload)


def ipv6(source, dest, payload, *, ttl=64, tos=0, label=0, length=None):
    length = len(payload) if length is None else length
    header = struct.pack(">IHBB", 6 << 28 | tos << 20 | label, length, payload.proto, ttl)
    return Payload(41, header + ip_address(source).packed + ip_address(dest).packed + payload)


def ip(source, dest, payload, **fields):
    return (ipv6 if ":" in source else ipv4)(source, dest, payload, **fields)


def fragments(source, dest, payload, size, ident=7):
    """`payload` in pieces of `size` bytes, a multiple of 8."""
    packets = []
    for at in range(0, len(payload), size):
        piece, more = payload[at : at + size], at + size < len(payload)
        if ":" in source:
            header = struct.pack(">BxHI", payload.proto, at | more, ident)
            packets.append(ipv6(source, dest, Payload(44, header + piece)))
        else:
            piece, field = Payload(payload.proto, piece), more << 13 | at // 8
            packets.append(ipv4(source, dest, piece, ident=ident, fragment=field))
    return packets


def ethertype(packet):
    return b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"


def ethernet(payload, *, vlans=(), kind=None):
    """Without `kind`, an EtherType, the payload is an IP packet."""
    tags = b"".join(struct.pack(">HH", 0x8100, vlan) for vlan in vlans)
    return MACS + tags + (ethertype(payload) if kind is None else kind.to_bytes(2)) + payload


def connection(port=40000, dest_port=80, data=(), *, client=CLIENT, server=SERVER, seq=1000):
    """IP packets: a handshake, `data` from each side in turn, then FIN, FIN and ACK."""
    next_seq = [seq, 5000]
    packets = []
    steps = [(0, "S", b""), (1, "SA", b""), (0, "A", b"")]
    steps += [(turn % 2, "PA", text) for turn, text in enumerate(data)]
    for side, flags, text in [*steps, (0, "FA", b""), (1, "FA", b""), (0, "A", b"")]:
        way = -1 if side else 1
        ack = next_seq[1 - side] if "A" in flags else 0
        segment = tcp(*(port, dest_port)[::way], flags, text, seq=next_seq[side], ack=ack)
        packets.append(ip(*(client, server)[::way], segment))
        next_seq[side] += len(text) + (flags[0] in "SF")
    return packets


def timed(frames):
    """(nanoseconds, frame) for each frame, or pair of seconds after START and frame.

    A frame with no time comes a millisecond after the one before.
    """
    time_ns = START * 10**9 - 10**6
    for frame in frames:
        if isinstance(frame, tuple):
            time_ns = START * 10**9 + round(frame[0] * 10**9)
            yield time_ns, frame[1]
        else:
            time_ns += 10**6
            yield time_ns, frame


def pcap(frames, link_type=ETHERNET, *, order="<", nano=False, snap=1 << 18):
    magic = 0xA1B23C4D if nano else 0xA1B2C3D4
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, snap, link_type)]
    for time_ns, frame in timed(frames):
        seconds, rest = divmod(time_ns, 10**9)
        fields = seconds, rest if nano else rest // 1000, min(len(frame), snap), len(frame)
        parts += [struct.pack(order + "4I", *fields), frame[:snap]]
    return b"".join(parts)


def block(kind, body, order="<"):
    size = struct.pack(order + "I", 12 + len(padded(body)))
    return struct.pack(order + "I", kind) + size + padded(body) + size


def section(order="<"):
    return block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def interface(link_type=ETHERNET, order="<", *, snap=0, options=()):
    """`options` has pairs of a code and bytes."""
    body = struct.pack(order + "H2xI", link_type, snap)
    for code, value in options:
        body += struct.pack(order + "HH", code, len(value)) + padded(value)
    return block(1, body, order)


def packet_block(frame, ticks=START * 10**6, number=0, order="<"):
    fields = number, *divmod(ticks, 1 << 32), len(frame), len(frame)
    return block(6, struct.pack(order + "5I", *fields) + frame, order)


def pcapng(frames, link_type=ETHERNET, *, order="<"):
    blocks = [packet_block(frame, time_ns // 1000, 0, order) for time_ns, frame in timed(frames)]
    return b"".join([section(order), interface(link_type, order), *blocks])


def read(*chunks, **options):
    """The heads in the bytes of a capture, and the summary. A packet given twice counts twice."""
    stream = FlowStream(TrafficOptions(**{"deduplicate": False} | options))
    batches = [heads for chunk in chunks for heads in stream.feed(chunk)]
    return Heads.concat([*batches, *stream.finish()]), stream.summary()


def heads_of(packets, **options):
    """The heads of IP packets, which may have times as for `timed`."""
    return read(pcap(packets, RAW), **options)[0]
