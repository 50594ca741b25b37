"""A real Redis on a free loopback port, which keeps nothing across a restart."""

import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.service.processes import free_port, wait_until


class RedisServer:
    def __init__(self, program, folder, *options, password=None):
        self.port = free_port()
        self._password = password
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), "--requirepass", password or "", *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def client(self):
        return redis.Redis(
            "127.0.0.1", self.port, password=self._password, retry=Retry(NoBackoff(), 0)
        )

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        try:
            return self.client().ping()
        except redis.ConnectionError:
            return False
