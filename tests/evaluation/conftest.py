import gzip
import struct
from pathlib import Path

import pytest

from oddflow.cli import main

SAMPLES = Path(__file__).parents[2] / "samples"
INTRUDER = bytes([192, 0, 2, 66])  # it sends the 12 odd flows of suspect.pcap.gz, and no others


@pytest.fixture
def oddflow(capfd):
    """Runs a command in this process. Returns its status, its output and its notes."""

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        return ended.value.code, *capfd.readouterr()

    return run


@pytest.fixture(scope="session")
def captures(tmp_path_factory):
    """The suspect sample as ordinary.pcap, and the intruder's tunnel.pcap and probe.pcap."""
    data = gzip.decompress((SAMPLES / "suspect.pcap.gz").read_bytes())
    files = {name: [data[:24]] for name in ("ordinary", "tunnel", "probe", "empty")}
    at = 24
    while at < len(data):
        record = data[at : at + 16 + struct.unpack_from("<I", data, at + 8)[0]]
        at += len(record)
        ip = record[16 + 14 :]
        odd = ip[0] >> 4 == 4 and INTRUDER in (ip[12:16], ip[16:20])
        files["ordinary" if not odd else "tunnel" if ip[9] == 17 else "probe"].append(record)
    folder = tmp_path_factory.mktemp("captures")
    for name, records in files.items():
        (folder / f"{name}.pcap").write_bytes(b"".join(records))
    return folder
