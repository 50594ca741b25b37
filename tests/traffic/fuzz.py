"""Mutated and truncated captures. Run with NUMBA_BOUNDSCHECK=1: `python -m tests.traffic.fuzz`."""

import contextlib
import gzip
import random

import zstandard

from oddflow.errors import CaptureError, LimitError
from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.wrappings import EVERY_FRAME


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
    return bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])


def main():
    rng = random.Random(0)
    segment = p.udp_segment(bytes(400), 1, 2)
    plain = [
        *p.connection([bytes(300)]),
        *p.fragments(segment, 136),
        *p.fragments(segment, 136, "::1", "::2")[::-1],
        *p.fragments(p.vxlan(p.ethernet(p.udp(bytes(99))))[20:], 80),
        p.ip(0, bytes([58, 0, 0, 0, 0, 0, 0, 0, 128, 0, 0, 0]), "::1", "::2"),
        p.ip(132, bytes(12) + b"\1" + bytes(19)),
    ]
    packets = 0
    for link_type, seeds in [
        *((link, [f]) for link, f in EVERY_FRAME.values()),
        *[(101, plain)] * 20,
    ]:
        frames = [seeds[0][:size] for size in range(len(seeds[0]))]
        frames += [mutated(rng, rng.choice(seeds)) for _ in range(600)]
        timed = [(rng.choice([0, at / 2, rng.uniform(0, 9999)]), f) for at, f in enumerate(frames)]
        limits = {"max_flows": rng.choice([1, 20, 999]), "pool_bytes": rng.choice([1, 5000, 10**6])}
        # With a record to a chunk, a read past the frame is a read past the buffer.
        records = [p.pcap([frame])[24:] for frame in timed]
        result = read(p.pcap([], link_type), *records, **limits)
        assert result == read(p.pcap(timed, link_type), **limits)
        packets += result.summary.packets
    files = [p.pcap(plain[:3]), p.pcapng(plain[:3]), p.pcapng(plain[:3], order=">")]
    files += [gzip.compress(files[0], mtime=0), zstandard.compress(files[1])]
    for _ in range(2000):
        with contextlib.suppress(CaptureError, LimitError):
            read(mutated(rng, rng.choice(files) + rng.choice(files)))
    print(packets)


if __name__ == "__main__":
    main()
