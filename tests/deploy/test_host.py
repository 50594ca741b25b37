"""The files for a plain host: the systemd unit, and what reads and rotates eve.json."""

import json
import re
import shlex
import stat
import tomllib
from xml.etree import ElementTree

import yaml

from oddflow.incidents.signatures import DIGEST, SIGNATURES
from oddflow.service.monitor.outputs.eve_file import EveFile
from tests.deploy.files import DEPLOY, gib_for, output_of, parse
from tests.deploy.wazuh import findings_of, level_of
from tests.service.processes import ODDFLOW, environment

UNIT = (DEPLOY / "systemd" / "oddflow.service").read_text()
SETTINGS = DEPLOY / "systemd" / "oddflow.toml"
EVE = tomllib.loads(SETTINGS.read_text())["eve"]


def directive(name):
    return re.search(rf"^{name}=(.*)", UNIT, re.MULTILINE)[1]


def test_systemd_finds_no_fault_and_little_exposure(program, tmp_path):
    unit, analyse = tmp_path / "oddflow.service", program("systemd-analyze")
    unit.write_text(UNIT.replace("/opt/oddflow/bin/oddflow", " ".join(ODDFLOW)))
    output_of(analyse, "verify", "--recursive-errors=no", unit)  # with that, a warning is an error
    output_of(analyse, "security", "--offline=true", "--threshold=20", unit)  # 2.0 of 10


def test_the_units_settings_parse_and_name_its_folders(tmp_path, monkeypatch):
    settings = tmp_path / "oddflow.toml"
    settings.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", SETTINGS.read_text()))
    command = directive("ExecStart").replace("/etc/oddflow", str(tmp_path))
    values = parse(shlex.split(command)[1:], {}, monkeypatch)
    assert values["interface"] and values["syslog"]
    assert str(values["state"]) == f"/var/lib/{directive('StateDirectory')}"
    assert str(values["eve"]) == f"/var/log/{directive('LogsDirectory')}/eve.json"


def test_the_unit_has_the_memory_that_the_manual_asks_for():
    assert int(directive("MemoryMax").removesuffix("G")) > gib_for("serve")


def test_shippers_read_the_file_that_the_unit_writes():
    [module] = yaml.safe_load((DEPLOY / "siem" / "filebeat-suricata.yml").read_text())
    assert module["eve"]["var.paths"] == [EVE]
    agent = ElementTree.parse(DEPLOY / "siem" / "wazuh-agent.xml")
    assert agent.findtext("localfile/location") == EVE


def test_logrotate_loses_no_alert(root, program, open_folder):
    eve, config = open_folder / "eve.json", open_folder / "config"
    text = (DEPLOY / "systemd" / "oddflow.logrotate").read_text().replace(EVE, str(eve))
    config.write_text(text.replace("oddflow oddflow", "root root"))
    file = EveFile(eve)
    file.deliver({"number": 1})
    output_of(program("logrotate"), "--force", "--state", open_folder / "status", config)
    file.deliver({"number": 2})
    kept = [json.loads(path.read_text()) for path in (open_folder / "eve.json.1", eve)]
    assert kept == [{"number": 1}, {"number": 2}]
    assert stat.S_IMODE(eve.stat().st_mode) == 0o640


def test_wazuh_ranks_alerts_by_severity(tmp_path):
    output_of(*ODDFLOW, "test-alert", "--state", tmp_path, env=environment())
    event = json.loads((tmp_path / "eve.json").read_text())

    def ranks(**fields):
        changed = event | {"alert": event["alert"] | fields}
        return level_of(changed), [level for level, _ in findings_of(changed)]

    assert ranks() == (3, ["informational"])
    for signature in (*SIGNATURES.values(), DIGEST):
        ranked = [ranks(signature_id=signature.id, severity=each) for each in (1, 2, 3)]
        assert ranked == [(12, ["high"]), (8, ["medium"]), (5, ["low"])]
    assert ranks(signature="a local Suricata rule", category="not ODDFLOW itself") == (None, [])
    assert ranks(signature_id=2_019_236, severity=1)[0] is None
