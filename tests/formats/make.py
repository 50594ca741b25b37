"""Makes the fixture of a new format version: python -m tests.formats.make VERSION.

A real service learns generated traffic and is then used, so that its state folder has everything
that one can have. The fixtures of earlier versions are never made again.
"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import oddflow
from oddflow.models.model import load
from oddflow.models.results import Thresholds
from oddflow.service.bus.messages import HeadBatch, Origin, ScoredBatch, encode, rows_with_packets
from oddflow.traffic.heads import Heads
from tests.packets import RAW, ip, pcap, read, tcp
from tests.service.doubles import alerts_in
from tests.service.processes import Role, wait_until
from tests.training.office import Office, capture

LEARNED_FLOWS = 600
SCAN = [(86_400 + port / 100, ip("10.9.9.9", "10.0.0.9", tcp(9, port, "S"))) for port in range(200)]


def use_a_service(state: Path, captures: Path) -> dict:
    """Returns what its API says after a restart."""
    (captures / "1.pcap").write_bytes(capture(Office(0).normal(LEARNED_FLOWS)))
    options = "--learn-flows", LEARNED_FLOWS, "--learn-effort", 0.1, "--port", 0, "--state", state
    with Role("serve", "--follow", captures, *options) as serve:
        http = serve.client()
        wait_until(lambda: http.get("/model").json()["calibrated"], 600, pause=0.5)
        (captures / "2.pcap").write_bytes(pcap(SCAN, RAW))
        incident = wait_until(lambda: alerts_in(state), 60)[0]["alert"]["metadata"]["incident"][0]
        http.put(f"/alerts/{incident}/verdict", json={"verdict": "confirmed"}).raise_for_status()
        rule = {"src_ip": "10.8.0.0/16", "dest_port": 873, "comment": "backups"}
        http.post("/suppressions", json=rule).raise_for_status()
        http.put("/thresholds", json={"false_alarm_rate": 0.0005}).raise_for_status()
        assert serve.terminate() == 0
    with Role("serve", *options) as serve:
        http = serve.client()
        said = {name: http.get(f"/{name}").json() for name in ("thresholds", "suppressions")}
        said["incident"] = http.get(f"/alerts/{incident}").json()
        said["model"] = http.get("/model").json()["id"]
        said["flows_learned"] = http.get("/learning").json()["flows"]
        assert serve.terminate() == 0
    packets = sorted(read(path.read_bytes())[1].packets for path in captures.iterdir())
    return said | {"made_at": time.time(), "packets_read": packets}


def queued(out: Path, heads: Heads) -> None:
    """What may wait in Redis during an upgrade."""
    model = load(out / "model", "cpu")
    results = model.judge(heads, Thresholds())
    rows = rows_with_packets(results, 0)
    scored = ScoredBatch("1", model.card.id, Origin.TAP, 0.001, results, rows, heads.take(rows))
    (out / "batch").write_bytes(encode(HeadBatch(heads, Origin.TAP, 0)))
    (out / "findings").write_bytes(encode(scored))


def main(version: str) -> None:
    (out := Path(__file__).with_name(version)).mkdir()
    with tempfile.TemporaryDirectory() as captures, chdir(out):  # so that no full path is stored
        expected = use_a_service(Path("state"), Path(captures))
    for name in ("*lock", "token"):
        for path in (out / "state").glob(name):
            path.unlink()
    shutil.copytree(out / "state/models/current", out / "model")
    probe = capture(Office(1).normal(5)) + pcap(SCAN[:2], RAW)
    (out / "probe.pcap").write_bytes(probe)
    expected["flows"] = oddflow.load(out / "model", "cpu").score(out / "probe.pcap")
    queued(out, read(probe, snap_bytes=load(out / "model").card.snap_bytes)[0])
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
