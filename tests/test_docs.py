"""The manual's links lead somewhere, and its commands run as they are written."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from oddflow.cli import COMMANDS, frame
from tests.conftest import ROOT
from tests.service.processes import START_SECONDS, environment, wait_until
from tests.service.redis_server import RedisServer
from tests.tap.wire import Namespace

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = {
    r"make |pip |\. \.venv|\.ci/run|\.venv/bin/pytest": "runs these tests, or installs them",
    r"python -m benchmarks|benchmarks/|python -m oddflow.training.starter": "takes minutes",
    r".*--device cuda": "needs a GPU",
    r"docker |kubectl ": "needs an engine or a cluster; tests/deploy checks the files",
    r"sudo |python3 -m venv|/opt/|useradd|install |editor|systemctl": "changes the machine",
    r"journalctl ": "needs the unit to run",
    r"tcpdump -i \w+ .*-w [^-]": "records until it is stopped",
    r"curl -X POST \S+/model/": "needs a day's baseline; tests/learning calls these routes",
    r".* (/opt/zeek|/var/log/suricata)/": "needs a site's logs; tests/logs reads both kinds",
    r"export |ODDFLOW_\w+=\S+$": "only sets a variable",
}
SERVICE = r"(.*\| )?oddflow (serve|gateway|worker|capture) "
READY = r"INFO (listening on|capturing)|is ready on"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    lines = [re.sub(r"\s+(#.*|&.*)?$", "", f"{line} ").split("  #")[0].strip() for line in lines]
    wanted = [line for line in lines if line and not any(re.match(p, line) for p in NOT_RUN)]
    return list(dict.fromkeys(wanted))


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_the_manual_every_option_of_the_service():
    readme, manual = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    group = frame.build(COMMANDS)
    for name in ("serve", "gateway", "worker", "capture", "score"):
        options = [f"--{key.replace('_', '-')}" for key in frame.options_of(group.commands[name])]
        assert [option for option in options if f"`{option}" not in manual] == []


class Reader:
    """Someone with the files that the manual speaks of, in a network namespace of their own."""

    def __init__(self, network, folder, model):
        self.network, self.folder = network, folder
        normal, odd = (ROOT / "samples" / f"{name}.pcap.gz" for name in ("normal", "suspect"))
        names = "tuesday suspect first second attacks/odd rotated/1 captures/1"
        for name, source in [("monday", normal), *((name, odd) for name in names.split())]:
            (path := folder / f"{name}.pcap").parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.decompress(source.read_bytes()))
        with (folder / "attacks/odd.pcap").open("r+b") as attack:  # evaluate refuses a twin
            attack.truncate(attack.seek(0, os.SEEK_END) // 2)
        (folder / "samples").symlink_to(ROOT / "samples")
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nnoproxy = *\n")
        shutil.copytree(model, folder / "model")
        network.ip("link add eth1 up type veth peer name eth2")
        network.ip("link set eth2 up")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._variables = environment(HOME=str(folder), PATH=path, ODDFLOW_EFFORT="0.01")

    def run(self, line):
        command = "bash", "-o", "pipefail", "-c", line
        return self.network.run(*command, cwd=self.folder, env=self._variables)

    def start(self, line, **variables):
        log = self.folder / f"log-{uuid4()}"
        with self.network.inside(), log.open("wb") as file:
            process = subprocess.Popen(
                ["bash", "-c", line],
                cwd=self.folder,
                env=self._variables | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=file,
                start_new_session=True,
            )
        wait_until(lambda: re.search(READY, log.read_text()) or process.poll(), START_SECONDS)
        assert not process.poll(), f"{line}: {log.read_text()}"
        return process


def stop(process):
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate(timeout=60)  # ends when all of a pipeline has, and not only its shell


@pytest.fixture
def reader(program, trained_model, tmp_path):
    for name in ("curl", "tcpdump", "ethtool"):
        program(name)
    with Namespace() as network:
        yield Reader(network, tmp_path, trained_model)


def test_the_commands_that_start_a_service(reader, program, tmp_path):
    with reader.network.inside(), RedisServer(program("redis-server"), tmp_path) as redis:
        worker = reader.start("oddflow worker", ODDFLOW_REDIS=redis.url)
        try:
            for line in filter(re.compile(SERVICE).match, commands()):
                over_redis = {} if " serve " in line else {"ODDFLOW_REDIS": redis.url}
                stop(reader.start(line.replace("redis://127.0.0.1:6379", redis.url), **over_redis))
        finally:
            stop(worker)


def test_the_other_commands_and_the_python(reader):
    flows = map(json.loads, reader.run("oddflow score suspect.pcap --json").splitlines())
    flow = next(flow for flow in flows if flow["window"])
    serve = reader.start("oddflow serve --model model")
    try:
        for line in commands():
            if not re.match(SERVICE, f"{line} "):
                reader.run(line.replace("FLOW_ID", str(flow["flow_id"])))
        for page in PAGES:
            for block in blocks(page, "python"):
                (reader.folder / "example.py").write_text(block)
                reader.run("python example.py")
    finally:
        stop(serve)
