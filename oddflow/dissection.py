"""One flow's head in Wireshark's terms: a capture file, a display filter and a dissection."""

from __future__ import annotations

import asyncio
import heapq
import logging
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oddflow.errors import OddflowError
from oddflow.traffic.heads import Heads
from oddflow.traffic.protocols import DCCP, ICMP, ICMPV6, SCTP, TCP, UDP, UDP_LITE
from oddflow.traffic.records import flow_records

Layer = dict[str, Any]

# A nanosecond pcap, version 2.4, whose link type is raw IP.
PCAP_HEADER = struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 0xFFFF, 101)
PCAP_RECORD = struct.Struct("<IIII")
TSHARK_SECONDS = 60
WITH_PORTS = {TCP: "tcp", UDP: "udp", SCTP: "sctp", DCCP: "dccp", UDP_LITE: "udp"}
WITHOUT_PORTS = {ICMP: "icmp", ICMPV6: "icmpv6"}


class DissectionError(OddflowError):
    """tshark is missing, or failed."""


def packet_bytes(head: Heads) -> Iterator[tuple[np.void, bytes]]:
    start = 0
    for packet in head.packets[0, : head.flows["packets"][0]]:
        stop = start + int(packet["stored"])
        yield packet, head.data[start:stop].tobytes()
        start = stop


def pcap_of(heads: Heads) -> bytes:
    """The packets of one head or a few, in order of time. Each head's keep their own order."""
    each = (packet_bytes(heads.slice(row, row + 1)) for row in range(len(heads)))
    parts = [PCAP_HEADER]
    for packet, data in heapq.merge(*each, key=lambda pair: int(pair[0]["time_ns"])):
        seconds, nanoseconds = divmod(int(packet["time_ns"]), 10**9)
        length = max(int(packet["length"]), len(data))
        parts += [PCAP_RECORD.pack(seconds % 2**32, nanoseconds, len(data), length), data]
    return b"".join(parts)


def wireshark_filter(head: Heads) -> str:
    """Matches both directions of the flow's addresses, protocol and ports."""
    [record], proto = flow_records(head.flows), int(head.flows["proto"][0])
    ip, next_protocol = ("ip", "proto") if head.flows["ip_version"][0] == 4 else ("ipv6", "nxt")
    transport = WITH_PORTS.get(proto)

    def direction(sender: str, receiver: str) -> str:
        tests = []
        for end, side in (("src", sender), ("dst", receiver)):
            tests.append(f"{ip}.{end} == {record[f'{side}_ip']}")
            if transport:
                tests.append(f"{transport}.{end}port == {record[f'{side}_port']}")
        return f"({' && '.join(tests)})"

    either = f"{direction('src', 'dest')} || {direction('dest', 'src')}"
    if transport:
        return either
    return f"{WITHOUT_PORTS.get(proto, f'{ip}.{next_protocol} == {proto}')} && ({either})"


def dissect(head: Heads) -> list[list[Layer]]:
    """Each packet's layers. Their text comes from the wire, and is not yet safe for a terminal."""
    from pyshark.capture.capture import TSharkCrashException
    from pyshark.tshark.tshark import TSharkNotFoundException

    # pyshark kills a tshark that has just finished, and asyncio warns of the lost exit status.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    with tempfile.NamedTemporaryFile(suffix=".pcap") as file:
        file.write(pcap_of(head))
        file.flush()
        try:
            packets = asyncio.run(_read(Path(file.name)))
        except TSharkNotFoundException:
            raise DissectionError("tshark is not installed. It comes with Wireshark.") from None
        except (TSharkCrashException, TimeoutError):
            packets = []
    if not packets:
        raise DissectionError("tshark failed on this flow.")
    return [[_layer(layer) for layer in p.layers if layer.layer_name != "raw"] for p in packets]


async def _read(path: Path) -> list[Any]:
    import pyshark

    packets: list[Any] = []
    # Left to find a loop itself, pyshark calls functions that Python 3.14 no longer has.
    capture = pyshark.FileCapture(path, eventloop=asyncio.get_running_loop())
    await asyncio.wait_for(capture.packets_from_tshark(packets.append), TSHARK_SECONDS)
    return packets


def _layer(layer: Any) -> Layer:
    """The fields that have bytes, in wire order, without the flags that are not set."""
    names = dict.fromkeys(layer.field_names)
    fields = [field for name in names for field in layer.get_field(name).all_fields]
    shown = [field for field in fields if not field.hide and int(field.size or 0)]
    shown.sort(key=lambda field: int(field.pos))
    lines = [field.showname or field.show for field in shown]
    lines = [line for line in lines if line and not line.endswith(": Not set")]
    return {"name": layer.layer_name, "fields": lines}
