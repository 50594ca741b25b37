"""`oddflow hunt` through each of its interfaces, and training on logs."""

import gzip
import json
import stat

import pytest

import oddflow
from oddflow.hunting import HuntOptions, hunt_files
from oddflow.incidents.eve import eve_event
from tests.conftest import ROOT
from tests.logs.writing import CLIENT, conn, line, tsv
from tests.packets import RAW, connection, ip, pcap, tcp
from tests.service.doubles import alerts_in
from tests.service.processes import Role, run_oddflow, wait_until

SUSPECT = ROOT / "samples/suspect.pcap.gz"
HOME = "192.0.2.0/24,2001:db8::/32"
MARKUP = "<script>alert(1)</script>\x1b[2J.example.net"


def usual(start):
    hosts = [CLIENT, "10.0.0.6", "10.0.0.7"]
    return [
        conn(f"C{start}.{n}", start + n**1.5, client=hosts[n % 3], server=f"198.51.100.{n % 5}")
        for n in range(200)
    ]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A day to learn from, its model, and a day with an upload."""
    folder = tmp_path_factory.mktemp("logs")
    (folder / "monday.log").write_bytes(tsv(usual(0)))
    (tuesday := folder / "tuesday").mkdir()
    ends = {"uid": "UP", "at": 87_000, "server": "203.0.113.9"}
    rows = [*usual(86_400), conn(**ends, service="ssl", orig_ip_bytes=300_000_000)]
    (tuesday / "conn.log.gz").write_bytes(gzip.compress(tsv(rows)))
    (tuesday / "ssl.log").write_bytes(tsv([line(**ends, server_name=MARKUP)], "ssl"))
    trained = run_oddflow("train", folder / "monday.log", "--out", folder / "model", text=True)
    assert "profiles only" in trained.stderr, trained.stderr
    return folder


def test_a_model_of_logs_has_private_profiles_and_no_networks(logs):
    [profiles] = (logs / "model").glob("*.safetensors")
    assert profiles.name.startswith("profiles") and stat.S_IMODE(profiles.stat().st_mode) == 0o600
    assert not oddflow.load(logs / "model", "cpu").card.calibrated


def test_the_command_and_python_give_the_same_incidents(logs):
    done = run_oddflow("hunt", logs / "tuesday", "--model", logs / "model", "--json")
    [incident] = found = list(map(json.loads, done.stdout.splitlines()))
    assert found == oddflow.hunt(logs / "tuesday", model=logs / "model")
    ends = [incident[name] for name in ("src_ip", "dest_ip", "dest_port", "alerted")]
    assert ends == [CLIENT, "203.0.113.9", 443, True] and len(incident["names"]) == 1


def test_names_stay_text_in_the_table_and_the_report(logs, tmp_path):
    done = run_oddflow("hunt", logs / "tuesday", "--html", tmp_path / "report.html", text=True)
    assert "sent 300 MB" in done.stdout and "\x1b" not in done.stdout
    assert "its own baseline" in done.stderr
    page = (tmp_path / "report.html").read_text()
    assert "sent 300 MB" in page and "Timeline" in page
    assert "<script" not in page and "src=" not in page


def test_what_cannot_be_read_is_named_and_a_wrong_home_network_is_noted(logs, tmp_path):
    (junk := tmp_path / "notes.txt").write_text("not traffic\n" * 9)
    with pytest.warns(UserWarning) as notes:
        assert oddflow.hunt(logs / "tuesday", junk, home_net="172.16.0.0/12")
    assert all(
        word in "".join(str(each.message) for each in notes) for word in ("notes.txt", "--home-net")
    )
    refused = run_oddflow("hunt", junk, text=True)
    assert refused.returncode == 1 and "notes.txt" in refused.stderr


def intrusion():
    """An hour of a beacon, with a scan in its middle."""
    calls = [
        (60 * beat + step / 100, packet)
        for beat in range(60)
        for step, packet in enumerate(
            connection(
                41000 + beat, 8443, [b"hi", b"no"], client="192.0.2.103", server="203.0.113.7"
            )
        )
    ]
    probes = [
        (1800 + port / 50, ip("192.0.2.101", "192.0.2.10", tcp(45000, port, "S")))
        for port in range(1000, 1400)
    ]
    return pcap(sorted(calls + probes, key=lambda pair: pair[0]), RAW)


def test_hunt_the_route_and_a_followed_folder_give_the_same_alerts(trained_model, tmp_path):
    (tap := tmp_path / "tap").mkdir()
    (capture := tap / "1.pcap").write_bytes(intrusion())
    found, summary = hunt_files([capture], trained_model, HuntOptions([HOME]), "cpu")
    options = "--model", trained_model, "--state", tmp_path / "state", "--home-net", HOME
    with Role("serve", "--follow", tap, "--port", 0, "--device", "cpu", *options) as serve:
        http = serve.client()
        reply = http.post("/hunt", content=capture.read_bytes()).raise_for_status().json()
        sample = http.post("/hunt", files={"a": SUSPECT.read_bytes(), "b": ("b.txt", b"x" * 99)})
        refusals = http.post("/hunt", content=b"x" * 99), http.post("/hunt?home_net=here")
        wait_until(lambda: len(alerts_in(tmp_path / "state")) >= len(found.alerts), 60)
        assert serve.terminate() == 0

    def gist(event):
        metadata = event["alert"]["metadata"]
        facts = [metadata[name] for name in ("summary", "occasion", "flows", "severity_score")]
        return event["timestamp"], event["alert"]["signature_id"], facts

    assert {each.detectors[0] for each in found.incidents if each.alerted} >= {"fan_out", "beacon"}
    assert list(map(gist, alerts_in(tmp_path / "state"))) == [
        gist(eve_event(a)) for a in found.alerts
    ]
    assert reply["incidents"] == [each.model_dump(mode="json") for each in found.incidents]
    assert reply["summary"]["flows"] == summary.flows == len(reply["flows"])
    assert reply["hosts"][0]["ip"] == reply["incidents"][0]["host"]
    assert sample.json()["incidents"][0]["host"] == "192.0.2.66"
    assert "b.txt" in sample.json()["summary"]["notes"][0]
    assert [each.status_code for each in refusals] == [400, 422]
