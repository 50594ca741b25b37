"""What names cost, on one core: python -m benchmarks.names [--nfstream].

Each capture is nothing but openings of one kind, which is the worst case: a flow's later packets
never reach the namer. Rates are for each second of CPU time, with heads and records on.
"""

import argparse
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.capture import cpu_seconds
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests import openings as o
from tests.traffic.shorthand import pcap, udp

FLOWS, RUNS, CHUNK_BYTES = 10_000, 5, 1 << 19


def dns(name, port, rng):
    reply = o.dns_reply(name, f"198.51.{rng.randrange(256)}.{rng.randrange(256)}")
    return [udp(o.dns_query(name), port), udp(reply, port, reply=True)]


def http(name, port, rng):
    request = b"GET /%d HTTP/1.1\r\nHost: %b\r\n\r\n" % (rng.getrandbits(64), name)
    return o.segments([(0, request)], b"HTTP/1.1 204 No Content\r\n\r\n", port, 80)


def tls(name, port, rng):
    return o.segments(o.cut(o.records(o.browser_hello(name, rng)), 1448), o.server_hello(), port)


def quic(name, port, rng):
    return [udp(datagram, port, 443) for datagram in o.browser_initials(name, rng)]


def with_oddflow(path):
    """Returns how many flows were named."""
    stream = FlowStream(TrafficOptions(snap_bytes=512, records=True))
    with Path(path).open("rb") as file:
        for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
            list(stream.feed(chunk))
    list(stream.finish())
    return stream.take_records().drop_nulls("name")["flow_id"].n_unique()


def with_nfstream(path):
    from nfstream import NFStreamer

    return sum(bool(flow.requested_server_name) for flow in NFStreamer(path, n_meters=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nfstream", action="store_true", help="compare; needs the bench extra")
    readers = {"oddflow": with_oddflow}
    if parser.parse_args().nfstream:
        readers["NFStream"] = with_nfstream
    print("opening  reader     named    flows/s")
    for kind in (dns, http, tls, quic):
        rng = random.Random(0)
        flows = (kind(b"host%d.example.com" % n, 10_000 + n, rng) for n in range(FLOWS))
        with tempfile.NamedTemporaryFile(suffix=".pcap") as file:
            file.write(pcap([packet for flow in flows for packet in flow]))
            file.flush()
            for name, reader in readers.items():
                seconds = []
                for _ in range(RUNS):
                    started = cpu_seconds()
                    named = reader(file.name)
                    seconds.append(cpu_seconds() - started)
                rate = FLOWS / statistics.median(seconds)
                print(f"{kind.__name__:9}{name:9}{named:7,}{rate:11,.0f}", flush=True)


if __name__ == "__main__":
    main()
