"""Damaged openings, through the namer, the masking, both grids and the reasons.

Run with NUMBA_BOUNDSCHECK=1: `python -m tests.traffic.fuzz_openings [ROUNDS]`.
"""

import random
import sys
from functools import cache

import numpy as np

from oddflow.models.encoding import fields, grid, raw
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.reasons import Explainer
from oddflow.traffic.heads import Heads, copied
from oddflow.traffic.names.credentials import mask_credentials
from oddflow.traffic.names.namer import with_labels
from oddflow.traffic.names.text import MAX_NAME
from tests import openings as o
from tests.traffic.reading import read
from tests.traffic.shorthand import connection, pcap, udp
from tests.traffic.test_credentials import OVER_TCP

NAME = b"www.example.com"
FLOWS_IN_A_ROUND = 500
STREAM, TALK, DATAGRAM, QUIC_FRAMES = range(4)  # how a message is sent

_RNG = random.Random(0)
_REPLY = o.dns_reply(NAME, b"cdn.example", "10.0.0.9", "2001:db8::9")
SEEDS = [  # how, to which port, and the message
    (STREAM, 443, o.records(o.browser_hello(NAME, _RNG))),
    (STREAM, 443, o.records(o.hello([o.server_name(NAME), (16, b"\0\3\2h2")]), 30)),
    (STREAM, 80, b"GET /a?key=1 HTTP/1.1\r\nUser-Agent: a\r\nHost: [::1]:80\r\n\r\n"),
    (STREAM, 53, o.sized(o.dns_query(NAME))),
    (TALK, 53, o.sized(_REPLY)),
    (TALK, 443, o.client_hello(NAME)),
    (TALK, 443, o.server_hello()),
    (TALK, 80, b"HTTP/1.1 200 OK\r\nDate: now\r\n\r\n"),
    *((TALK, port, b"".join(talk)) for port, talk in OVER_TCP.values()),
    (DATAGRAM, 53, o.dns_query(b".".join([b"\xff" * 62] * 4))),
    (DATAGRAM, 53, _REPLY),
    (DATAGRAM, 67, o.dhcp(3, [(12, b"pc"), (50, bytes(4)), (55, b"\1\3\6")])),
    (DATAGRAM, 67, o.dhcp(3, [(81, b"\5\0\0\2pc\0")])),
    (DATAGRAM, 88, b"\x6a\x81\xa0\x30\x81\x9d\xa1\3\2\1\5\xa2\3\2\1\x0a"),
    (DATAGRAM, 161, b"\x30\x26\2\1\1\4\6public\xa0\x19"),
    (DATAGRAM, 443, o.initial(b"", b"12345678", token=b"token", size=30)),
    (QUIC_FRAMES, 443, b"\3\5\0\1\0\1\2\0\0\0" + o.crypto_frames([(0, o.hello([]))])),
    (QUIC_FRAMES, 443, o.crypto_frames(o.cut(o.hello([o.server_name(NAME)]), 9)[::-1])),
]


def packets_of(how, port, message, source=40000):
    """QUIC's frames are protected after they were damaged, or none would be read."""
    if how == STREAM and message:
        pieces = o.cut(message, 1 + len(message) // (1 + source % 4))
        return o.segments(pieces[:: 1 if source % 8 < 4 else -1], port=source, dest_port=port)
    if how in (STREAM, TALK):
        return connection([message] * 3, sport=source, dport=port)
    if how == QUIC_FRAMES:
        message = o.initial(message, b"12345678", size=20)
    return [udp(message, source, port, reply) for reply in (False, True)]


@cache
def _explainers():
    frames = [frame for at, seed in enumerate(SEEDS) for frame in packets_of(*seed, 2000 + at)]
    heads = _with_windows(read(pcap(frames)).heads)
    return [Explainer(Neighbours.fit(heads, version)) for version in (1, fields.VERSION)]


def _with_windows(heads):
    flows = copied(heads.flows)
    flows["window"] = 1
    return Heads.concat([heads, Heads(flows, heads.packets, heads.data)])


def check(frames, snap=1 << 18):
    """Returns what was read of the frames."""
    capture = pcap(frames, snap=snap)
    result = read(capture)
    # With a record to a chunk, a read past the frame is a read past the buffer.
    assert result == read(capture[:24], *(pcap([frame], snap=snap)[24:] for frame in frames))
    for name in (*result.frame["name"].drop_nulls(), *result.frame["lease_name"].drop_nulls()):
        assert name.isascii() and name.isprintable() and name == name.lower()
        assert 0 < len(name) <= MAX_NAME
    heads = _with_windows(result.heads)
    raw.encode(heads)
    grid.encode(with_labels(mask_credentials(heads)))
    for explainer in _explainers():
        tokens = grid.encode(heads, explainer.grid_version)
        assert np.isin(tokens, range(fields.ABSENT + 1)).all()
        assert all(reason["text"] for reasons in explainer.reasons(heads) for reason in reasons)
    return result


def damaged(rng, message):
    message = bytearray(message)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(message), rng.choice([20, 200, 9999])) or 1)
        byte = rng.choice([0, 1, 10, 32, 63, 0x84, 0xC0, 255, rng.randrange(256)])
        message[at : at + rng.choice([1, 1, 1, 0, 9])] = [byte] * rng.choice([1, 1, 1, 2, 300])
    return bytes(message[: rng.choice([None, None, rng.randrange(len(message) + 1)])])


def main(rounds=8):
    rng, named = random.Random(0), 0
    for _ in range(rounds):
        frames = []
        for source in range(2000, 2000 + FLOWS_IN_A_ROUND):
            how, port, message = rng.choice(SEEDS)
            sent = packets_of(how, port, damaged(rng, message), source)
            frames += [frame for frame in sent if rng.random() > 0.05]
        timed = [(at / 1000, frame) for at, frame in enumerate(frames)]
        result = check(timed, rng.choice([1 << 18, rng.randrange(20, 300)]))
        named += result.last["name"].count()
    print(named)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
