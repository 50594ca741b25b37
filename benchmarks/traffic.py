"""Large made-up captures: python -m benchmarks.traffic short|bulk|flood FLOWS > FILE.

Each generator yields an Ethernet pcap in blocks, so its memory does not grow with the capture.
Names, sizes, windows and gaps are drawn for each flow, so nearly all heads are distinct.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np

from oddflow.traffic.protocols import ACK, FIN, SYN, TCP, UDP
from tests.packets import MACS, START, pcap

# fmt: off
_COMMON = [
    ("seconds", "<u4"), ("micros", "<u4"), ("kept", "<u4"), ("wire", "<u4"), ("link", "V14"),
    ("version", ">u2"), ("length", ">u2"), ("id", ">u2"), ("fragment", ">u2"), ("ttl", "u1"),
    ("proto", "u1"), ("checksum", ">u2"), ("hosts", ">u4", 2), ("ports", ">u2", 2),
]
HEADERS = {
    UDP: np.dtype([*_COMMON, ("udp_length", ">u2"), ("rest", ">u2")]),
    TCP: np.dtype([
        *_COMMON, ("seq", ">u4"), ("ack", ">u4"), ("flags", ">u2"), ("window", ">u2"),
        ("rest", ">u4"),
    ]),
}
# fmt: on
RECORD_BYTES, LINK_BYTES = 16, 14
PUSH = 0x08 | ACK
# A flow's packets, as (from the server, TCP flags).
OPEN = [(0, SYN), (1, SYN | ACK), (0, ACK)]
CLOSE = [(0, FIN | ACK), (1, FIN | ACK), (0, ACK)]
REQUEST = len(OPEN)  # the index of the request; the reply follows it
SEGMENT_BYTES = 1460
BULK_ROUNDS = 100  # of two full segments and an ACK
SHORT_BLOCK_FLOWS, BULK_BLOCK_FLOWS = 8192, 256

QUERY, ANSWER = bytes.fromhex("0100 0001 0000 0000 0000"), bytes.fromhex("8180 0001 0001 0000 0000")
ZONE = b"\x07example\x03com\x00\x00\x01\x00\x01"
ADDRESS_RECORD = bytes.fromhex("c00c 0001 0001 0000012c 0004 c0000201")
LABEL_AT, LONGEST_LABEL = 13, 20
GET, HOST = b"GET /", b" HTTP/1.1\r\nHost: example.com\r\n\r\n"
STATUS = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n\r\n"


class _Flows:
    """Flows that follow one script. Arrays have a row for each flow and a column for each step."""

    def __init__(self, random, clients, proto, port, script, sizes):
        count, steps = sizes.shape
        server, flags = np.array(script).T
        self.sizes = sizes
        self.texts = []  # (step, offset in its payload, bytes or a row of them for each flow)
        self.micros = np.cumsum(random.integers(20, 400, (count, steps)), axis=1)
        headers = self.headers = np.zeros((count, steps), HEADERS[proto])
        headers["kept"] = headers["wire"] = headers.itemsize - RECORD_BYTES + sizes
        headers["link"], headers["length"] = MACS + b"\x08\x00", headers["wire"] - LINK_BYTES
        headers["version"], headers["fragment"], headers["proto"] = 0x4500, 0x4000, proto
        headers["ttl"] = np.where(server, random.integers(48, 60, (count, 1)), 64)
        for name, ends in {
            "hosts": (0x0A000001 + clients % (1 << 24), 0xC6336400 + clients % 251),
            "ports": (random.integers(32_768, 61_000, count), port),
        }.items():
            ends = np.stack(np.broadcast_arrays(*ends), axis=1)
            headers[name][..., 0], headers[name][..., 1] = ends[:, server], ends[:, 1 - server]
        if proto == UDP:
            headers["udp_length"] = 8 + sizes
            return
        headers["flags"] = 0x5000 | flags
        headers["window"] = random.integers(500, 65_000, (count, 2))[:, server]
        used = sizes + (flags & (SYN | FIN) != 0)
        for side in (0, 1):
            sent = np.where(server == side, used, 0)
            numbers = random.integers(1 << 31, size=(count, 1)) + np.cumsum(sent, axis=1) - sent
            headers["seq"][:, server == side] = numbers[:, server == side]
            acking = (server != side) & (flags & ACK != 0)
            headers["ack"][:, acking] = numbers[:, acking]


def _letters(random, shape):
    return random.integers(ord("a"), ord("z") + 1, shape, np.uint8)


def _lookups(random, clients):
    count = len(clients)
    label = random.integers(4, LONGEST_LABEL + 1, count)
    sizes = (LABEL_AT + label + len(ZONE))[:, None] + [0, len(ADDRESS_RECORD)]
    flows = _Flows(random, clients, UDP, 53, [(0, 0), (1, 0)], sizes)
    start = _letters(random, (count, LABEL_AT + LONGEST_LABEL))
    start[:, LABEL_AT - 1] = label
    for step, (counts, tail) in enumerate([(QUERY, ZONE), (ANSWER, ZONE + ADDRESS_RECORD)]):
        flows.texts += [(step, 0, start), (step, 2, counts), (step, LABEL_AT + label, tail)]
    return flows


def _downloads(random, clients, rounds):
    body = [(1, ACK), (1, ACK), (0, ACK)] * rounds
    script = [*OPEN, (0, PUSH), (1, PUSH), *body, *CLOSE]
    sizes = np.tile([SEGMENT_BYTES * (step == (1, ACK)) for step in script], (len(clients), 1))
    sizes[:, REQUEST] = random.integers(60, 700, len(clients))
    sizes[:, REQUEST + 1] = random.integers(300, SEGMENT_BYTES + 1, len(clients))
    flows = _Flows(random, clients, TCP, 80, script, sizes)
    flows.texts += [(REQUEST, 0, GET), (REQUEST, sizes[:, REQUEST] - len(HOST), HOST)]
    flows.texts += [(REQUEST + 1, 0, STATUS)]
    return flows


def _put(block, offsets, rows):
    """Writes a row of bytes at each offset, or the same bytes at all of them."""
    rows = np.frombuffer(rows, np.uint8) if isinstance(rows, bytes) else rows
    kind = np.dtype(f"V{rows.shape[-1]}")
    places = np.ndarray(len(block) - kind.itemsize + 1, kind, block, strides=(1,))
    places[offsets] = rows.view(kind)[..., 0]


def _block(random, groups, start, span):
    """The records of flows that open in `span` microseconds from `start`, and the last time."""
    times = [start + random.integers(span, size=(len(g.micros), 1)) + g.micros for g in groups]
    sizes = np.concatenate([RECORD_BYTES + g.headers["wire"].ravel() for g in groups], dtype=int)
    order = np.argsort(np.concatenate(times, axis=None))
    offsets = np.empty_like(sizes)
    offsets[order] = np.cumsum(sizes[order]) - sizes[order]
    # Drawing every payload byte would take most of the time, so a stretch of letters repeats.
    block = np.resize(_letters(random, min(sizes.sum(), 99_991)), sizes.sum())
    for group, micros in zip(groups, times, strict=True):
        headers = group.headers
        at, offsets = offsets[: micros.size].reshape(micros.shape), offsets[micros.size :]
        headers["seconds"], headers["micros"] = np.divmod(micros, 10**6)
        _put(block, at, headers[..., None].view(np.uint8))
        for step, offset, text in group.texts:
            _put(block, at[:, step] + headers.itemsize + offset, text)
    return block.data, max(int(micros.max(initial=start)) for micros in times)


def _capture(flows, seed, block_flows, per_second, make_groups) -> Iterator[memoryview]:
    random, now = np.random.default_rng(seed), START * 10**6
    yield memoryview(pcap([]))
    for first in range(0, flows, block_flows):
        clients = np.arange(first, min(first + block_flows, flows))
        span = max(1, len(clients) * 10**6 // per_second)
        block, now = _block(random, make_groups(random, clients), now, span)
        yield block


def short_flows(flows: int, seed: int = 0, per_second: int = 8000) -> Iterator[memoryview]:
    """Half DNS lookups of 2 packets, half HTTP requests of 8: about 1 kB for each flow."""

    def groups(random, clients):
        return [_lookups(random, clients[::2]), _downloads(random, clients[1::2], 0)]

    return _capture(flows, seed, SHORT_BLOCK_FLOWS, per_second, groups)


def web_flows(flows: int, seed: int = 0, per_second: int = 8000) -> Iterator[memoryview]:
    """Only the HTTP requests, whose heads are whole at once and wait for no time-out."""

    def groups(random, clients):
        return [_downloads(random, clients, 0)]

    return _capture(flows, seed, SHORT_BLOCK_FLOWS, per_second, groups)


def bulk_flows(flows: int, seed: int = 0, per_second: int = 8000) -> Iterator[memoryview]:
    """Downloads of 308 packets, 256 at a time: about 1 kB for each packet."""

    def groups(random, clients):
        return [_downloads(random, clients, BULK_ROUNDS)]

    return _capture(flows, seed, BULK_BLOCK_FLOWS, per_second, groups)


def flood_flows(flows: int, seed: int = 0, per_second: int = 8000) -> Iterator[memoryview]:
    """SYNs that get no answer, each from another address. Their flows stay until they time out."""

    def groups(random, clients):
        return [_Flows(random, clients, TCP, 80, OPEN[:1], np.zeros((len(clients), 1), int))]

    return _capture(flows, seed, SHORT_BLOCK_FLOWS, per_second, groups)


KINDS = {"short": short_flows, "bulk": bulk_flows, "flood": flood_flows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("flows", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-second", type=int, default=8000, help="new flows, in packet time")
    args = parser.parse_args()
    sys.stdout.buffer.writelines(KINDS[args.kind](args.flows, args.seed, args.per_second))


if __name__ == "__main__":
    main()
