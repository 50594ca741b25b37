"""Flows for the models' tests."""

import struct
from functools import cache, partial

from oddflow.captures import CaptureReader
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests import packets
from tests.conftest import ROOT

NORMAL, SUSPECT = (ROOT / "samples" / f"{name}.pcap.gz" for name in ("normal", "suspect"))
ODD_HOST = "192.0.2.66"
OPTIONS = TrafficOptions(snap_bytes=1600, windows=False)


heads_of = partial(packets.heads_of, snap_bytes=OPTIONS.snap_bytes)


@cache
def read(path):
    return Heads.concat(list(CaptureReader([path], OPTIONS)))


def dns_query(name, kind=1, ident=7):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b".") if label)
    return struct.pack(">6H", ident, 0x0100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, kind, 1)


def client_hello(name, ciphers, random=bytes(32)):
    suites = struct.pack(f">{len(ciphers) + 1}H", 2 * len(ciphers), *ciphers)
    padding = struct.pack(">HH", 21, 3) + bytes(3)
    server_name = struct.pack(">HHHBH", 0, len(name) + 5, len(name) + 3, 0, len(name)) + name
    extensions = struct.pack(">H", len(padding + server_name)) + padding + server_name
    body = b"\3\3" + random + b"\x20" + random + suites + b"\1\0" + extensions
    return struct.pack(">BHHI", 22, 0x301, len(body) + 4, 1 << 24 | len(body)) + body
