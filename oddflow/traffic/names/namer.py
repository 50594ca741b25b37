"""Gives heads and flow records their protocol, name, JA4, DNS reply code and DHCP lease."""

from __future__ import annotations

import mmap
import secrets
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from oddflow.traffic.events import END, EVENT, HEAD, OPEN, PAYLOAD
from oddflow.traffic.heads import HEAD_PACKETS, Heads, copied
from oddflow.traffic.jit import Bytes, Record, Records
from oddflow.traffic.names import labels, quic, reassembly, resolutions, text, tls
from oddflow.traffic.names.ja4 import ja4
from oddflow.traffic.names.protocols import APP_PROTOS, DHCP, QUIC
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.protocols import TCP, UDP

if TYPE_CHECKING:
    import polars as pl

SPARE_SLOTS = 64  # more than the flow table keeps for itself
MAX_FINGERPRINTS = 4096
MAX_DATAGRAM = 1 << 16
_LINE_BYTES = 2 * (text.MAX_NAME + 1)  # for each record


def _zeros(count: int, kind: DTypeLike) -> Records:
    """Takes memory a small page at a time, as it is used. NumPy's own would take huge pages."""
    size = count * np.dtype(kind).itemsize
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), kind)


class Namer:
    def __init__(self, options: TrafficOptions) -> None:
        self._memory = labels.Memory(
            state=np.zeros(1, labels.STATE),
            slots=_zeros(options.max_flows + SPARE_SLOTS, labels.SLOT),
            cells=_zeros(text.MAX_CELLS, text.CELL),
            resolutions=_zeros(resolutions.MAX_ENTRIES, resolutions.ENTRY),
            buffers=_zeros(reassembly.MAX_BUFFERS, reassembly.BUFFER),
            streams=_zeros(reassembly.MAX_BUFFERS * reassembly.MAX_BYTES, np.uint8),
            fingerprints=_zeros(MAX_FINGERPRINTS, labels.FINGERPRINT),
            hello=np.zeros(1, tls.HELLO),
            message=np.empty(MAX_DATAGRAM, np.uint8),
            scratch=np.empty(text.SCRATCH_BYTES, np.uint8),
        )
        self._state: Record = self._memory.state[0]
        self._state["seed"], self._state["frames_size"] = secrets.randbits(62), -1
        self._records, self._lines = np.empty(0, labels.RECORD_LABEL), np.empty(0, np.uint8)
        self._made_records, self._made_lines = bytearray(), bytearray()

    def label(self, events: Records, data: Bytes, flows: Records) -> None:
        """Takes EVENTs whose payloads lie in `data`, and fills in the blank labels of `flows`."""
        if not len(events):
            return
        state, memory, heads = self._state, self._memory, text.with_bytes(flows)
        if len(self._records) < len(events):
            self._records = _zeros(2 * len(events), labels.RECORD_LABEL)
            self._lines = _zeros(len(self._records) * _LINE_BYTES, np.uint8)
        state["at"] = state["records"] = state["line_bytes"] = 0
        while need := labels.label(memory, events, data, heads, self._records, self._lines):
            if need == labels.NEEDS_FRAMES:
                self._decrypt(data[state["packet_at"] : state["packet_end"]].tobytes())
            else:
                self._fingerprint(memory.slots[events[state["at"]]["slot"]])
        self._made_records += self._records[: state["records"]].tobytes()
        self._made_lines += self._lines[: state["line_bytes"]].data

    def take_columns(self) -> dict[str, pl.Series]:
        """A row for each RECORD event since the last call."""
        import polars as pl

        records = np.frombuffer(self._made_records, labels.RECORD_LABEL)
        lines = pl.Series([self._made_lines.decode()]).str.split("\n")[0].head(-1).replace("", None)
        self._made_records, self._made_lines = bytearray(), bytearray()
        leases = np.flatnonzero(records["app_proto"] == DHCP)
        clients, rcodes = lines.gather_every(2, 1), pl.Series(records["rcode"].copy())

        def of_leases(values: list[str | None]) -> pl.Series:
            column: pl.Series = clients.clear(len(records))
            return column.scatter(leases, pl.Series(values, dtype=pl.String))

        return {
            "app_proto": pl.Series(APP_PROTOS).gather(records["app_proto"].astype(np.uint32)),
            "name": lines.gather_every(2),
            "lease_name": of_leases(clients.gather(leases).to_list()),
            "ja4": clients.scatter(leases, None),
            "dns_rcode": rcodes.cast(pl.UInt8, strict=False),
            "lease_ip": of_leases(
                [
                    str(IPv4Address(ip)) if ip else None
                    for ip in records["lease_ip"][leases].tolist()
                ]
            ),
            "lease_mac": of_leases(
                [
                    mac.to_bytes(6).hex(":") if mac else None
                    for mac in records["lease_mac"][leases].tolist()
                ]
            ),
        }

    @property
    def memory_bytes(self) -> int:
        """At most: the tables take memory as they are used."""
        state, memory = self._state, self._memory
        used = (
            memory.slots[: state["slots"]],
            memory.cells[: state["cells_made"]],
            memory.resolutions[
                : 2 * state["answers"] * mmap.PAGESIZE // resolutions.ENTRY.itemsize
            ],
            memory.streams[: state["serial"] * reassembly.MAX_BYTES],
        )
        return sum(array.nbytes for array in used) + len(self._made_lines)

    def _decrypt(self, packet: bytes) -> None:
        """The keys come from the first connection ID that the client chose, or from a Retry's."""
        state = self._state
        buffer, number_at = self._memory.buffers[state["buffer"]], int(state["number_at"])
        frames, size = b"", buffer["id_size"]
        if size >= 0:
            frames = quic.decrypt(packet, number_at, buffer["id"][:size].tobytes())
        if not frames:
            connection_id = quic.destination_id(packet)
            if frames := quic.decrypt(
                packet, number_at, connection_id
            ):  # the handshake starts anew
                buffer["id"].data[: len(connection_id)] = connection_id
                buffer["id_size"], buffer["filled"], buffer["waiting"] = len(connection_id), 0, 0
        frames = frames[:MAX_DATAGRAM]
        self._memory.message.data[: len(frames)] = frames
        state["frames_size"] = len(frames)

    def _fingerprint(self, flow: Record) -> None:
        digest = self._state["digest"]
        known = self._memory.fingerprints[(digest >> 1) % MAX_FINGERPRINTS]
        known["digest"] = digest
        known["ja4"].data[:] = ja4(self._memory.hello[0], flow["app_proto"] == QUIC)


def with_labels(heads: Heads) -> Heads:
    """Labels heads that were stored without any, from as much of their packets as they kept."""
    flows, packets = copied(heads.flows), heads.packets
    events = np.zeros((len(flows), 1 + HEAD_PACKETS + 2), EVENT)
    events["kind"] = [OPEN, *[PAYLOAD] * HEAD_PACKETS, HEAD, END]
    events["row"], events["midstream"] = np.arange(len(flows))[:, None], True
    for name in ("src_ip", "dest_ip", "src_port", "dest_port", "ip_version", "proto"):
        events[name] = flows[name][:, None]
    payloads, stored = events[:, 1:-2], packets["stored"].astype(np.int64)
    has_ports = np.isin(flows["proto"], (TCP, UDP))[:, None]
    has_header = has_ports & (packets["payload_at"] > packets["transport_at"])
    sent = packets["payload"] * (packets["from_server"] == 0)
    payloads["at"] = stored.cumsum().reshape(stored.shape) - stored + packets["payload_at"]
    payloads["size"] = (stored - packets["payload_at"]).clip(0) * has_header
    payloads["length"], payloads["from_server"] = packets["payload"], packets["from_server"]
    payloads["sequence"] = sent.cumsum(1) - sent
    events = events[(events["kind"] != PAYLOAD) | (events["size"] > 0)]
    data = np.frombuffer(np.ascontiguousarray(heads.data).data.toreadonly(), np.uint8)
    Namer(TrafficOptions(max_flows=1)).label(events, data, flows)
    return Heads(flows, packets, heads.data)
