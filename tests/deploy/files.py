"""The deployment's files, as the tools that use them read them."""

import json
import re
import shlex
import shutil
import subprocess

import typer
import yaml

from oddflow.cli import COMMANDS, frame
from oddflow.settings import variable_name
from tests.conftest import ROOT

DEPLOY = ROOT / "deploy"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_services(program, folder, *profiles, settings=None):
    """From a copy in `folder`, so that the checkout's own oddflow.env has no say."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    if settings:
        (folder / "oddflow.env").write_text(settings)
    options = [f"--profile={profile}" for profile in profiles]
    config = output_of(program("docker-compose"), *options, "config", "--format=json", cwd=folder)
    return json.loads(config)["services"]


def instructions(keyword):
    """The arguments of each such instruction in the Dockerfile."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def image_environment():
    """What both images have."""
    return dict(pair.split("=", 1) for pair in shlex.split(instructions("ENV")[0]))


def gib_for(role):
    """The memory that the manual says to give it."""
    manual = (ROOT / "docs" / "deploying.md").read_text()
    return float(re.search(rf"^\| `{role}` \| ([\d.]+) \|", manual, re.MULTILINE)[1])


def alert_rules():
    groups = yaml.safe_load((DEPLOY / "prometheus" / "rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboards():
    paths = sorted((DEPLOY / "grafana" / "dashboards").glob("*.json"))
    return [json.loads(path.read_text()) for path in paths]


def panels():
    return [panel for board in dashboards() for panel in board["panels"] if panel["type"] != "row"]


def parse(arguments, variables, monkeypatch):
    """The values that a command would run with. Variables are shared, so any command's will do."""
    group = frame.build(COMMANDS)
    commands, (command, *options) = group.commands, arguments
    known = {variable_name(key) for each in commands.values() for key in frame.options_of(each)}
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            if name.startswith("ODDFLOW_"):
                assert name.removesuffix("_FILE") in known
                if name.endswith("_FILE"):  # which is not here, so its path stands in
                    name = name.removesuffix("_FILE")
                patch.setenv(name, value)
        return commands[command].make_context(command, options, typer.Context(group)).params
