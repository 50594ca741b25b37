"""Schemathesis calls every route of a real service with what its OpenAPI allows, and forbids."""

import subprocess
import sys
from pathlib import Path

import httpx

from tests.conftest import ROOT
from tests.service.processes import Role, wait_until

TOKEN = "not-a-secret"
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
)


def test_no_request_breaks_the_service_or_its_description(trained_model, tmp_path):
    options = ["--model", trained_model, "--state", tmp_path / "state", "--port", 0]
    (watched := tmp_path / "captures").mkdir()
    (watched / "odd.pcap.gz").write_bytes((ROOT / "samples/suspect.pcap.gz").read_bytes())
    with Role("serve", *options, "--follow", watched, ODDFLOW_TOKEN=TOKEN) as serve:
        http = httpx.Client(base_url=serve.url, headers={"Authorization": f"Bearer {TOKEN}"})
        # With a real incident's ID, the routes get past their 404.
        alerts = wait_until(lambda: http.get("/alerts").json()["alerts"], 60)
        (settings := tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\n"path.id" = {alerts[0]["id"]}\n'
        )
        command = [Path(sys.executable).with_name("schemathesis"), "--config-file", settings, "run"]
        command += [f"{serve.url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"]
        command += ["--checks", ",".join(CHECKS), "--phases", "coverage,fuzzing", "--seed", "0"]
        command += ["--max-examples", "15", "--generation-database", "none", "--no-shrink"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert http.get("/readyz").is_success and "Traceback" not in serve.log
