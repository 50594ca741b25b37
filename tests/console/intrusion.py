"""The suspect sample, and then a laptop that calls home for an hour."""

import gzip
from random import Random

from tests.conftest import ROOT
from tests.openings import client_hello, dhcp, dns_query, server_hello
from tests.packets import START, connection, ethernet, ip, pcap, udp

SUSPECT = ROOT / "samples" / "suspect.pcap.gz"
HOME_NET = ["192.0.2.0/24", "2001:db8::/64"]
INTRUDER, LAPTOP, OUTSIDER = "192.0.2.66", "192.0.2.77", "203.0.113.9"
SITE = "sync.cdn-updates.example"
CALLS, CALL_SECONDS = 60, 60
_PCAP_HEADER_BYTES = 24


def intrusion(laptop_name="reception-laptop", looks_up=b"www.example"):
    sample, rng = gzip.decompress(SUSPECT.read_bytes()), Random(0)
    begins = int.from_bytes(sample[_PCAP_HEADER_BYTES:][:4], "little") + 120 - START
    request = dhcp(3, [(12, laptop_name.encode())], held=LAPTOP)
    packets = [(begins, ip(LAPTOP, "192.0.2.1", udp(68, 67, request)))]
    packets += [(begins + 1, ip(LAPTOP, "192.0.2.53", udp(50_000, 53, dns_query(looks_up))))]
    for call in range(CALLS):
        turns = [client_hello(SITE.encode()), server_hello(), b"\x17\3\3\0\x5a" + rng.randbytes(90)]
        at = begins + 10 + CALL_SECONDS * (call + rng.uniform(0, 0.15))
        talk = connection(41_000 + call, 443, turns, client=LAPTOP, server=OUTSIDER)
        packets += [(at + number / 100, packet) for number, packet in enumerate(talk)]
    return sample + pcap([(at, ethernet(packet)) for at, packet in packets])[_PCAP_HEADER_BYTES:]
