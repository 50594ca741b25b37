"""docker-compose.yml without Docker: each service's own command, as a local process.

Volumes become folders, and host names become loopback addresses. It needs a network namespace of
its own, because the ports stay as they are.
"""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack

import yaml

from tests.deploy.files import DEPLOY, image_environment, instructions, output_of
from tests.service.processes import ODDFLOW, START_SECONDS, environment, wait_until

ADDRESSES = {"gateway": "127.0.0.1", "worker": "127.0.0.2", "docker-host": "127.0.0.3"}
CHECK_SECONDS = 0.25


def as_user(user):
    uid, gid = user.split(":")
    return ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups"]


def as_root_with(capabilities):
    """What a container that has dropped all others gets."""
    bounds = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
    return ["setpriv", "--no-new-privs", "--bounding-set", bounds]


class Stack(ExitStack):
    def __init__(self, services, folder, **variables):
        super().__init__()
        self.services, self.folder, self._variables = services, folder, variables
        self._processes = {}
        for name in ("secrets", "state", "redis-socket", "prometheus"):
            (folder / name).mkdir()
        os.chown(folder / "redis-socket", 999, 10001)
        os.chown(folder / "prometheus", 65534, 65534)
        shutil.copytree(DEPLOY / "prometheus", folder / "configuration")
        self._localise_prometheus(folder / "configuration" / "prometheus.yml")

    def run(self, name):
        output_of(*self._command(name), env=self._environment(name))

    def start(self, *names):
        """Returns when each passes its health check."""
        for name in names:
            with (self.folder / f"{name}.log").open("wb") as log:
                process = subprocess.Popen(
                    self._command(name),
                    env=self._environment(name),
                    stdout=log,
                    stderr=log,
                    cwd="/",
                )
            self.callback(process.wait)
            self.callback(process.kill)
            self._processes[name] = process
        for name in names:
            wait_until(lambda name=name: self._is_healthy(name), START_SECONDS)

    def stop(self, name):
        self._processes[name].terminate()
        assert self._processes[name].wait(60) == 0, self.log(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _is_healthy(self, name):
        assert self._processes[name].poll() is None, self.log(name)
        if check := self.services[name].get("healthcheck"):
            command = [self._local(name, word) for word in check["test"][1:]]
        else:
            command = ["sh", "-c", instructions("HEALTHCHECK")[0].partition(" CMD ")[2]]
        failed = subprocess.run(
            command, env=self._environment(name), capture_output=True
        ).returncode
        time.sleep(CHECK_SECONDS if failed else 0)
        return not failed

    def _command(self, name):
        service = self.services[name]
        words = [self._local(name, word) for word in service["command"]]
        if name == "setup":
            return [*as_root_with(service["cap_add"]), *ODDFLOW, *words]
        if service["image"].startswith("oddflow:"):  # only root may be able to read this Python
            return [*ODDFLOW, *words]
        entrypoint = ["prometheus"] if name == "prometheus" else []
        return [*as_user(service["user"]), *entrypoint, *words]

    def _environment(self, name):
        service = self.services[name]
        variables = image_environment() | service.get("environment", {}) | self._variables
        del variables["HOME"]
        host = variables["ODDFLOW_HOST"]
        variables["ODDFLOW_HOST"] = ADDRESSES.get(host) or ADDRESSES.get(name, host)
        return environment(**{key: self._local(name, text) for key, text in variables.items()})

    def _local(self, name, text):
        """Only the service's own volumes are mapped, but setup also names Redis's socket."""
        volumes = self.services["redis" if name == "setup" else name]["volumes"]
        places = {
            volume["target"]: "configuration" if volume["type"] == "bind" else volume["source"]
            for volume in volumes
        }
        pattern = rf"(?<![\w.])({'|'.join(places)})(?=/|$)"
        return re.sub(pattern, lambda found: str(self.folder / places[found[1]]), text)

    def _localise_prometheus(self, path):
        config = yaml.safe_load(path.read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        [job] = config["scrape_configs"]
        credentials = job["authorization"]["credentials_file"]
        job["authorization"]["credentials_file"] = self._local("prometheus", credentials)
        for group in job["static_configs"]:
            targets = (target.split(":") for target in group["targets"])
            group["targets"] = [f"{ADDRESSES[host]}:{port}" for host, port in targets]
        [lookup] = job.pop("dns_sd_configs")
        assert lookup["names"] == self.services["worker"]["networks"]["default"]["aliases"]
        found = {"__meta_dns_name": lookup["names"][0]}
        worker = f"{ADDRESSES['worker']}:{lookup['port']}"
        job["static_configs"].append({"targets": [worker], "labels": found})
        path.write_text(json.dumps(config))
