"""tshark, given a flow's filter, finds that flow's packets and no others."""

import subprocess

import pytest

from oddflow.display_filter import wireshark_filter
from tests.packets import (
    CLIENT,
    SERVER,
    Payload,
    connection,
    ethernet,
    extension,
    fragments,
    icmp,
    ip,
    pcap,
    read,
    udp,
)

ONE, OTHER = "2001:db8::1", "2001:db8::2"
LOOKUP = ip(CLIENT, SERVER, udp(4000, 9999, b"?"))


def in_gre(packet):
    return ip(CLIENT, SERVER, Payload(47, b"\0\0\x08\0" + packet))


# Each case has its flows' frames, in the order in which the flows begin.
CASES = {
    "tags": [[ethernet(LOOKUP, vlans=tags)] for tags in ((), (10,), (10, 20), (42,))],
    "port reuse": [
        [ethernet(packet) for packet in connection(seq=seq)] for seq in (1, 9000, 70_000)
    ],
    "tunnel, ping and error": [
        [ethernet(ip(CLIENT, SERVER, icmp(8))), ethernet(ip(SERVER, CLIENT, icmp(0)))],
        [ethernet(in_gre(ip("10.0.0.1", "10.0.0.2", icmp(8))))],
        [ethernet(LOOKUP)],
        [ethernet(ip(SERVER, CLIENT, icmp(3, 3, LOOKUP)))],
    ],
    "extensions and fragments": [
        [ethernet(ip(ONE, OTHER, extension(0, Payload(89, bytes(24)))))],
        [ethernet(piece) for piece in fragments(ONE, OTHER, udp(4000, 9999, bytes(300)), 128)],
        [ethernet(piece) for piece in fragments(CLIENT, SERVER, udp(4000, 9999, bytes(300)), 128)],
    ],
}


@pytest.mark.parametrize("flows", CASES.values(), ids=CASES)
def test_a_filter_finds_its_own_flow(program, tmp_path, flows):
    path = tmp_path / "flows.pcap"
    path.write_bytes(pcap([frame for frames in flows for frame in frames]))
    heads = read(path.read_bytes())[0]
    rows = heads.flows["start_ns"].argsort().tolist()
    assert len(rows) == len(flows)
    first = 1
    for row, frames in zip(rows, flows, strict=True):
        wanted = wireshark_filter(heads.slice(row, row + 1), [heads])
        command = [program("tshark"), "-nr", path, "-Y", wanted, "-Tfields", "-eframe.number"]
        found = subprocess.check_output(command, text=True).split()
        assert list(map(int, found)) == list(range(first, first + len(frames))), wanted
        first += len(frames)
