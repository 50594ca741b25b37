"""The sidecar's memory over time, as root: python -m benchmarks.soak [--minutes N].

`oddflow serve --interface` starts with no model, learns, and then watches. The sample of normal
traffic is replayed again and again, with each of 40 shifts of its addresses in turn. Every half
minute there is also a scan, an upload, and the requests of an open console.
"""

import argparse
import gzip
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.packets import ethernet, ip, pcap, tcp
from tests.tap.wire import FEED, TAP, Wire

SAMPLES = Path(__file__).parent.parent / "samples"
SPEED = 15  # times that of the recording
SHIFTS = 40  # so many that a flow has timed out when its addresses and ports come again
ROUND_SECONDS = 30
ROUNDS_A_ROW = 4
PORTS = 2000
PAGES = ("/alerts", "/recent", "/recent/flows", "/model", "/taps")
COLUMNS = {
    "Flows": "flows_total",
    "Incidents": "incidents_total",
    "Packets lost": "packets_dropped_total",
    "Flows lost": "flows_dropped_total",
    "Open files": "process_open_fds",
}


def scan(number: int) -> bytes:
    source = f"198.51.100.{number % 250 + 1}"
    return pcap(ethernet(ip(source, "192.0.2.10", tcp(45_000, port, "S"))) for port in range(PORTS))


def soak(wire: Wire, sidecar, folder: Path, rounds: int) -> list[float]:
    """Prints a table, and returns the megabytes in use after each round."""
    print("| Minute | MB |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    started, megabytes = time.monotonic(), []
    for number in range(1, rounds + 1):
        time.sleep(max(0, started + number * ROUND_SECONDS - time.monotonic()))
        if wire.get(f"{sidecar.url}/model").json()["calibrated"]:
            (folder / "scan").write_bytes(scan(number))
            wire.replay(folder / "scan")
        upload = (SAMPLES / "suspect.pcap.gz").read_bytes()
        wire.request("POST", f"{sidecar.url}/score", content=upload).raise_for_status()
        for page in PAGES:
            wire.get(sidecar.url + page)
        value = wire.metrics(sidecar)
        megabytes.append(value("process_resident_memory_bytes") / 1e6)
        if number % ROUNDS_A_ROW == 0:
            row = number * ROUND_SECONDS / 60, megabytes[-1], *map(value, COLUMNS.values())
            print("|", " | ".join(f"{cell:,.0f}" for cell in row), "|", flush=True)
    return megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    rounds = parser.parse_args().minutes * 60 // ROUND_SECONDS
    with tempfile.TemporaryDirectory() as name, Wire() as wire:
        folder = Path(name)
        normal = folder / "normal"
        normal.write_bytes(gzip.decompress((SAMPLES / "normal.pcap.gz").read_bytes()))
        options = "--state", folder / "state", "--learn-time", "3m", "--learn-effort", 0.1
        replay = f"tcpreplay -i {FEED} -K --unique-ip --loop={SHIFTS} --timer=nano -x {SPEED} $0"
        with wire.role("serve", "--interface", TAP, "--port", 0, *options) as sidecar:
            sidecar.wait_for("listening")
            with wire.inside():
                feed = subprocess.Popen(
                    ["sh", "-c", f"while {replay}; do :; done", normal],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
            try:
                late = soak(wire, sidecar, folder, rounds)[rounds // 2 :]
            finally:
                os.killpg(feed.pid, signal.SIGKILL)
            print(f"\nExit status {sidecar.terminate()}. The log:\n{sidecar.log}")
    slope = np.polyfit(np.arange(len(late)) * ROUND_SECONDS / 60, late, 1)[0]
    print(f"Second half: {min(late):.0f} to {max(late):.0f} MB, trend {slope:+.2f} MB a minute")


if __name__ == "__main__":
    main()
