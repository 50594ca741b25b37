"""A wire of a test's own: a veth pair in a new network namespace.

    with Wire() as wire, wire.role("serve", "--interface", TAP, "--port", 0, ...) as serve:
        serve.wait_for("capturing")
        wire.replay(capture)
        wire.get(f"{serve.url}/alerts")

The namespace has no way out. Its loopback is its own, so only `inside` reaches a role's port.
"""

import ctypes
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.processes import Role, own_token, wait_until

TAP, FEED = "tap0", "feed0"  # what is sent on FEED arrives on TAP
MTU = 65_535  # so that any frame of a capture can be replayed
CLONE_NEWNET = 0x40000000
_THIS_THREAD = "/proc/thread-self/ns/net"


def _libc(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _cannot(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Namespace:
    """It has no name, so it goes with the last process in it, however the test ends."""

    def __enter__(self):
        if sys.platform != "linux":
            _cannot("network namespaces need Linux")
        with self._returning():
            try:
                _libc("unshare", CLONE_NEWNET)
            except PermissionError:
                _cannot("making a network namespace needs CAP_SYS_ADMIN")
            self._file = os.open(_THIS_THREAD, os.O_RDONLY)
            # Or every new interface sends neighbour discovery.
            ipv6 = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
            if ipv6.exists():
                ipv6.write_text("1")
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self.ip("link set lo up")
        return self

    def __exit__(self, *_):
        os.close(self._file)

    @contextmanager
    def inside(self):
        """Sockets, threads and processes that this thread makes in the block belong here."""
        with self._returning():
            _libc("setns", self._file, CLONE_NEWNET)
            yield

    def run(self, *command, **options):
        """Returns what the command printed."""
        with self.inside():
            try:
                done = subprocess.run([*map(str, command)], capture_output=True, **options)
            except FileNotFoundError:
                _cannot(f"{command[0]} is not installed")
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def ip(self, words):
        return self.run("ip", *words.split())

    def role(self, *args, **options):
        with self.inside():
            return Role(*args, **options)

    def request(self, method, url, **options):
        with self.inside():
            return httpx.request(
                method, url, auth=own_token, timeout=60, trust_env=False, verify=False, **options
            )

    def get(self, url, **options):
        return self.request("GET", url, **options).raise_for_status()

    def metrics(self, role):
        return Samples(self.get(f"{role.url}/metrics").text)

    @staticmethod
    @contextmanager
    def _returning():
        home = os.open(_THIS_THREAD, os.O_RDONLY)
        try:
            yield
        finally:
            if os.fstat(home).st_ino != Path(_THIS_THREAD).stat().st_ino:
                _libc("setns", home, CLONE_NEWNET)
            os.close(home)


class Wire(Namespace):
    def __enter__(self):
        super().__enter__()
        self.plug()
        return self

    def plug(self):
        self.ip(f"link add {TAP} mtu {MTU} type veth peer name {FEED} mtu {MTU}")
        self.ip(f"link set {FEED} up")
        self.bring_up()

    def bring_up(self):
        """Until both ends show as up, frames may be discarded."""
        self.ip(f"link set {TAP} up")
        wait_until(lambda: all("state UP" in self.ip(f"link show {end}") for end in (TAP, FEED)))

    def replay(self, capture, *options):
        """Without options, as fast as it goes. Returns the packets sent, and how many a second."""
        report = self.run("tcpreplay", "-i", FEED, *(options or ["--topspeed"]), capture)
        sent = re.search(r"Successful packets:\s+(\d+)", report)[1]
        return int(sent), float(re.search(r"([\d.]+) pps", report)[1])

    def send(self, frames, interface=FEED):
        with self.inside(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as feed:
            feed.bind((interface, 0))
            for frame in frames:
                feed.send(frame)


class Samples:
    """A page of metrics. Calling it sums the series of a name that have the given labels."""

    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        values = [
            sample.value
            for sample in self._samples
            if sample.name in (name, f"oddflow_{name}") and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)
