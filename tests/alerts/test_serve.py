"""`oddflow serve` with a tap, as a real process: outages, a full disk and kill -9."""

import os
import stat
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.alerts.scenes import HOST, probes
from tests.outputs.receivers import syslog_ng, web_server
from tests.packets import RAW, pcap
from tests.service.deployment import eventually
from tests.service.doubles import alerts_in
from tests.service.processes import Role, free_port

TOKEN = "open-sesame"


class Sidecar(Role):
    """It follows the folder `tap`."""

    def __init__(self, model, state, tap, *options):
        tap.mkdir(exist_ok=True)
        options = "--model", model, "--state", state, "--follow", tap, "--port", 0, *options
        super().__init__("serve", "--device", "cpu", *options, ODDFLOW_TOKEN=TOKEN)
        self._tap = tap

    def scan(self, src):
        """A later packet ends its flows."""
        number = len(list(self._tap.iterdir()))
        packets = probes(src=src, at=600 * number) + probes(
            [1], src="10.0.0.6", at=600 * number + 300
        )
        (self._tap / f"{number}.pcap").write_bytes(pcap(packets, RAW))

    def ask(self, method, route, **body):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return httpx.request(
            method, self.url + route, json=body or None, headers=headers, timeout=60
        )

    def alerted(self):
        return self.ask("GET", "/alerts?alerted=true").json()["alerts"]


@pytest.fixture
def disk(tmp_path):
    """A small file system."""
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting needs CAP_SYS_ADMIN")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def test_alerts_outlast_an_outage_a_kill_and_a_full_disk(trained_model, program, disk, tmp_path):
    def started():
        outputs = "--webhook", f"http://127.0.0.1:{web}", "--syslog", f"tcp://127.0.0.1:{log}"
        return Sidecar(trained_model, state, tmp_path / "tap", *outputs)

    def states():
        return {each["state"] for incident in serve.alerted() for each in incident["deliveries"]}

    def sources(events):
        return list(dict.fromkeys(event["src_ip"] for event in events))

    state, web, log = disk / "state", free_port(), free_port()
    with started() as serve:
        assert serve.ask("POST", "/suppressions", src_ip="10.0.0.6/31").status_code == 201
        serve.scan(HOST)
        eventually(lambda: states() == {"sent", "waiting"})
        [before] = serve.alerted()

    source = f"network(ip(127.0.0.1) port({log}) flags(syslog-protocol));"
    with (
        web_server(port=web) as (_, posts),
        syslog_ng(program, tmp_path, source, log) as logged,
        started() as serve,
    ):
        eventually(lambda: states() == {"sent"})
        fill(disk)
        serve.scan("10.0.0.7")
        serve.scan("10.0.0.8")
        eventually(lambda: len(sources(logged())) == 2)
        fill(disk)  # the service may have freed a page, by replacing a file
        rule = serve.ask("POST", "/suppressions", dest_port=1)
        verdict = serve.ask("PUT", f"/alerts/{before['id']}/verdict", verdict="normal")
        assert (rule.status_code, verdict.status_code) == (507, 507)
        (disk / "ballast").unlink()
        eventually(lambda: len(serve.alerted()) == 2 and states() == {"sent"})
        for events in (alerts_in(state), logged(), [body for *_, body in posts]):
            assert sources(events) == [HOST, "10.0.0.8"]
        after = serve.ask("GET", f"/alerts/{before['id']}").json()
        assert (after["flows"], after["verdict"]) == (500, None)
        assert len(serve.ask("GET", "/suppressions").json()["suppressions"]) == 1
        assert stat.S_IMODE((state / "eve.json").stat().st_mode) == 0o640
        assert serve.terminate() == 0 and "Traceback" not in serve.log
