"""Fuzzes readers, decoder, flow table, namer and grid: python -m benchmarks.fuzz [SECONDS].

atheris cannot see into compiled kernels, and these cannot run uncompiled. So two things guide it:
the coverage of the Python that reads files, and what the kernels make of an input, such as a new
reason for a skip, header length or name. Every array access is checked.
"""

import argparse
import contextlib
import gzip
import os
import struct
import sys
import tempfile
import types
import zlib
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import atheris
import zstandard

from oddflow.errors import CaptureError, LimitError
from oddflow.models.encoding import fields, grid
from oddflow.traffic.compression import Member
from oddflow.traffic.framing import Framer
from oddflow.traffic.stream import FlowStream
from tests.traffic import fuzz_openings
from tests.traffic import shorthand as p
from tests.traffic.reading import read, read_on_tap
from tests.traffic.wrappings import EVERY_FRAME

# An input is a whole file after a zero byte, an opening after OPENING and the number of a seed that
# says how to send it, or a script: this header, then events.
HEADER, EVENT = struct.Struct("BB"), struct.Struct("BBB")  # link, limits; pause, repeats, size
LINKS = sorted({101, *(link for link, _ in EVERY_FRAME.values())})
PAUSES = (0, 0.001, 1, 2, 61, 121, 5000, -1, -61, -5000)
REPEATS = (1, 2, 8, 21)
LIMITS = [
    {"max_flows": flows, "pool_bytes": pool, "snap_bytes": snap}
    for flows in (999, 3, 1)
    for pool in (10**6, 2000, 1)
    for snap in (256, 105, 0)
]
OPENING = 0xFF
OUTCOMES = 4096


def _outcome() -> None:
    """Each copy of this is a place of its own to atheris."""


def instrument() -> list:
    for kind in (FlowStream, Framer, Member):
        for method in vars(kind).values():
            if isinstance(method, types.FunctionType):
                atheris.instrument_func(method)
    copies = (types.FunctionType(_outcome.__code__, {}) for _ in range(OUTCOMES))
    return [atheris.instrument_func(copy) for copy in copies]


def events_in(script: bytes) -> list:
    """An event of no size lets time pass."""
    events, now = [], 0.0
    while len(script) >= EVENT.size:
        pause, repeats, size = EVENT.unpack_from(script)
        frame, script = script[EVENT.size : EVENT.size + size], script[EVENT.size + size :]
        now += PAUSES[pause % len(PAUSES)]
        events += [(now, frame or None)] * REPEATS[repeats % len(REPEATS)]
    return events


def opening_outcomes(seed: int, message: bytes) -> list:
    how, port, _ = fuzz_openings.SEEDS[seed % len(fuzz_openings.SEEDS)]
    frames = fuzz_openings.packets_of(how, port, message, 2000 + len(message) % 8)
    result = fuzz_openings.check([(at / 1000, frame) for at, frame in enumerate(frames)])
    labels = result.last.select("app_proto", "name", "ja4", "lease_name", "dns_rcode").rows()
    found = grid.encode(result.heads)[:, fields.APPLICATION : fields.NAME] != fields.ABSENT
    return [found.tobytes(), *((how, label[0], *map(bool, label[1:])) for label in labels)]


def outcomes(data: bytes) -> list:
    if len(data) >= HEADER.size and data[0] == OPENING:
        return opening_outcomes(data[1], data[HEADER.size :])
    if len(data) < HEADER.size or not data[0]:
        with contextlib.suppress(CaptureError, LimitError):
            return list(read(data[1:], max_decompressed_bytes=1 << 20).summary.skipped)
        return []
    link, limits = LINKS[(data[0] - 1) % len(LINKS)], LIMITS[data[1] % len(LIMITS)]
    events = events_in(data[HEADER.size :])
    frames = [event for event in events if event[1]]
    # With a record to a chunk, a read past the frame is a read past the buffer.
    whole = read(p.pcap(frames, link), **limits)
    assert read_on_tap(frames, link, **limits).finals() == whole.finals()
    result = read_on_tap(events, link, **limits)
    summary, flows, packets = result.summary, result.heads.flows, result.heads.packets[:, 0]
    return [
        *((link, reason) for reason in summary.skipped),
        *((link, version) for version in flows["ip_version"].tolist()),
        *flows[["proto", "ip_version"]].tolist(),
        *flows[["window", "packets", "answered"]].tolist(),
        *(("offsets", *offsets) for offsets in packets[["transport_at", "payload_at"]].tolist()),
        *(("tunnel", link, tunnel.bit_length()) for tunnel in flows["tunnel_id"].tolist()),
        ("full", summary.early_heads > 0, summary.evicted_flows > 0, summary.lost_windows > 0),
    ]


def seeds() -> list[bytes]:
    def script(link, frames):
        events = [EVENT.pack(1, 0, len(frame[:255])) + frame[:255] for frame in frames]
        return HEADER.pack(1 + LINKS.index(link), 0) + b"".join(events) + EVENT.pack(3, 0, 0)

    segment, talk = p.udp_segment(bytes(120), 1, 2), p.connection([b"hello"] * 18)
    pieces = [p.fragments(segment, 48), p.fragments(segment, 48, "::1", "::2")[::-1]]
    files = [p.pcap(talk[:3]), p.pcapng(talk[:3]), p.pcapng(talk[:3], order=">")]
    files += [gzip.compress(files[0]), zstandard.compress(files[1])]
    return [
        *(script(link, [frame]) for link, frame in EVERY_FRAME.values()),
        *(script(101, frames) for frames in (talk, *pieces)),
        *(b"\0" + file for file in files),
        *(HEADER.pack(OPENING, at) + seed[2] for at, seed in enumerate(fuzz_openings.SEEDS)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=int, default=120)
    seconds, places = parser.parse_args().seconds, instrument()

    def try_input(data: bytes) -> None:
        for outcome in set(outcomes(data)):
            places[zlib.crc32(repr(outcome).encode()) % OUTCOMES]()

    corpus = Path(tempfile.mkdtemp(prefix="oddflow-fuzz-"))
    for number, seed in enumerate(seeds()):
        outcomes(seed)  # compiles the kernels before the clock starts
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), "-max_len=2048", *flags], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
