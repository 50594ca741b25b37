"""Running oddflow as its users do."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from oddflow.tokens import find_token

ODDFLOW = [sys.executable, "-m", "oddflow"]
# Long enough to compile every kernel on a slow machine.
START_SECONDS = 240
# Making a client takes longer than most requests. Roles come and go, so it keeps no connection.
HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=20, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


def peak_mib(role):
    status = Path(f"/proc/{role.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def own_token(request):
    """For httpx's `auth`: sends the token that a role has made for its tap, if it has."""
    if token := find_token(request.url.host, request.url.port):
        request.headers["Authorization"] = f"Bearer {token}"
    return request


def environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith("ODDFLOW_")} | extra


def run_oddflow(*args, **options):
    options.setdefault("env", environment())
    return subprocess.run([*ODDFLOW, *map(str, args)], capture_output=True, **options)


class Role:
    """A long-running command. Leaving the block kills it if it still runs."""

    def __init__(self, *args, stdin=subprocess.DEVNULL, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*ODDFLOW, *map(str, args)],
                stdin=stdin,
                stdout=log,
                stderr=log,
                env=environment(**variables),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for(r"listening on (\S+)")[1]

    def client(self):
        return httpx.Client(base_url=self.url, auth=own_token, timeout=START_SECONDS)

    def wait_for(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or running, self.log
            return match

        return wait_until(found, START_SECONDS)

    def terminate(self):
        self.process.terminate()
        return self.process.wait(60)
