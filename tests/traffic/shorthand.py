"""Whole IP packets between two default hosts, and raw-IP files of them."""

import struct
from functools import partial

from tests import packets
from tests.packets import CLIENT, RAW, SERVER, START, Payload, block, ethernet, section

__all__ = ["CLIENT", "SERVER", "START", "block", "ethernet", "section"]

pcapng = partial(packets.pcapng, link_type=RAW)
packet_block = packets.packet_block


def pcap(frames, link_type=RAW, **options):
    return packets.pcap(frames, link_type, **options)


def interface(link_type=RAW, resolution=6, offset=0):
    options = (9, bytes([resolution])), (14, struct.pack("<q", offset))
    return packets.interface(link_type, options=options)


def ip(proto, data, src=CLIENT, dest=SERVER, reply=False, **fields):
    return packets.ip(*(src, dest)[:: -1 if reply else 1], Payload(proto, data), **fields)


def dns(name, reply=False, ident=1, kind=1, **fields):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    header = struct.pack(">HHH6x", ident, 0x8180 if reply else 0x0100, 1)
    return udp(header + labels + struct.pack(">xHH", kind, 1), reply=reply, **fields)


def udp(data=b"hello", sport=40000, dport=53, reply=False, **fields):
    return ip(17, packets.udp(*(sport, dport)[:: -1 if reply else 1], data), reply=reply, **fields)


def tcp(flags, data=b"", sport=40000, dport=80, reply=False, seq=0, **fields):
    segment = packets.tcp(*(sport, dport)[:: -1 if reply else 1], flags, data, seq=seq)
    return ip(6, segment, reply=reply, **fields)


def connection(data=(), seq=100, sport=40000, dport=80):
    return packets.connection(sport, dport, data, seq=seq)


def udp_segment(data, sport, dport):
    return packets.udp(sport, dport, data)


def fragments(segment, size, src=CLIENT, dest=SERVER, proto=17):
    return packets.fragments(src, dest, Payload(proto, segment), size)


def vxlan(frame, vni=1):
    header = struct.pack(">II", 8 << 24, vni << 8)
    return udp(header + frame, 50000, 4789, src="1.1.1.1", dest="2.2.2.2")
