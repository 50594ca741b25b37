"""Packets and bytes each way, against what tshark counts in the same captures."""

import json
import subprocess
from collections import Counter
from ipaddress import ip_address
from itertools import takewhile

from tests.conftest import ROOT
from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.wrappings import CLOSED_TO_TSHARK, EVERY_FRAME

FIELDS = [
    *("frame.protocols", "ip.src", "ip.dst", "ip.len", "ipv6.src", "ipv6.dst", "ipv6.plen"),
    *("ipv6.opt.jumbo", "tcp.srcport", "udp.srcport"),
]
SETTINGS = ["ip.defragment:FALSE", "ipv6.defragment:FALSE", "tcp.desegment_tcp_streams:FALSE"]
TZSP_PORTS = 37008, 31337
SAMPLE = ROOT / "samples/suspect.pcap.gz"
DIVIDER = "240.1.2.3"


def dissected(program, paths, tmp_path):
    """FIELDS of each file's packets. tshark is slow to start, so it gets the files as one."""
    joined, divider = tmp_path / "joined.pcapng", tmp_path / "divider.pcap"
    divider.write_bytes(p.pcap([p.udp(src=DIVIDER)]))
    files = [file for path in paths for file in (path, divider)]
    subprocess.run([program("mergecap"), "-a", "-w", joined, *files], check=True)
    command = [program("tshark"), "-nr", joined, "-Tfields", f"-dudp.port=={TZSP_PORTS[1]},tzsp"]
    command += [f"-e{field}" for field in FIELDS] + [f"-o{setting}" for setting in SETTINGS]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = (dict(zip(FIELDS, line.split("\t"), strict=True)) for line in lines if "\t" in line)
    return [list(takewhile(lambda row: row["ip.src"] != DIVIDER, rows)) for _ in paths]


def tsharks_counts(rows, with_ports):
    counts = Counter()
    for row in rows:
        layers = row["frame.protocols"].split(":icmp")[0].split(":")  # an error quotes a packet
        if not (ips := [layer for layer in layers if layer in ("ip", "ipv6")]):
            continue
        inner, depth = ips[-1], ips.count(ips[-1]) - 1
        source, dest = (
            ip_address(row[f"{inner}.{end}"].split(",")[depth]) for end in ("src", "dst")
        )
        size = int(row["ip.len" if inner == "ip" else "ipv6.plen"].split(",")[depth])
        size = size if inner == "ip" else 40 + (size or int(row["ipv6.opt.jumbo"] or 0))
        ports = [row[f"{layer}.srcport"] for layer in layers if layer in ("tcp", "udp")]
        key = source, dest, int(ports[-1].split(",")[-1]) if ports and with_ports else None
        counts.update({(*key, "pkts"): 1, (*key, "bytes"): size})
    return counts


def our_counts(result, with_ports):
    counts = Counter()
    for flow in result.last.to_dicts():
        for sender, receiver, way in ("src", "dest", "toserver"), ("dest", "src", "toclient"):
            port = flow[f"{sender}_port"] if with_ports and flow["proto"] in (6, 17) else None
            key = ip_address(flow[f"{sender}_ip"]), ip_address(flow[f"{receiver}_ip"]), port
            counts.update({(*key, unit): flow[f"{unit}_{way}"] for unit in ("pkts", "bytes")})
    return counts


def test_the_projects_own_captures(program, tmp_path):
    """In every link type and tunnel, and with packets that the snap length cut."""
    talk = [*p.connection([bytes(900)] * 30), p.udp(src="::1", dest="::2")]
    captures = {"talk": p.pcap(talk, snap=96), "sample": SAMPLE.read_bytes()}
    for name, (link_type, frame) in EVERY_FRAME.items():
        if name not in CLOSED_TO_TSHARK:
            captures[name] = p.pcap([frame], link_type)
    paths = [tmp_path / str(number) for number in range(len(captures))]
    for path, capture in zip(paths, captures.values(), strict=True):
        path.write_bytes(capture)
    for name, rows in zip(captures, dissected(program, paths, tmp_path), strict=True):
        theirs = tsharks_counts(rows, with_ports=True)
        assert theirs and our_counts(read(captures[name]), with_ports=True) == theirs, name


def test_public_captures(shared, program, tmp_path):
    """By address, since a later fragment has no ports."""
    entries = json.loads((shared / "captures/manifest.json").read_text())["files"]
    paths = [shared / "captures" / entry["file"] for entry in entries]
    for path, rows in zip(paths, dissected(program, paths, tmp_path), strict=True):
        result = read(path.read_bytes(), tzsp_ports=TZSP_PORTS, deduplicate=True)
        ours, theirs = our_counts(result, with_ports=False), tsharks_counts(rows, with_ports=False)
        # tshark gives a tunnel's ARP and later fragments to the tunnel's ends, and keeps copies.
        only_theirs = sum(count for key, count in (theirs - ours).items() if key[-1] == "pkts")
        skipped = Counter(result.summary.skipped)
        assert not ours - theirs, path.name
        assert skipped.total() - skipped["not_ip"] <= only_theirs <= skipped.total(), path.name
        assert only_theirs or ours == theirs, path.name
