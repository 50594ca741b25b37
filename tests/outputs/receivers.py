"""Servers that take alerts, and a sender of alerts with a store of its own."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.outputs.delivery import Outputs
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.outputs.trial import trial_event
from oddflow.service.monitor.store import Changes, IncidentStore
from tests.service.processes import wait_until


def event_with(*reasons, severity=3):
    event = trial_event()
    event["alert"] |= {"severity": severity, "metadata": {"score": ["9"], "reason": [*reasons]}}
    return event


def reasons_in(events):
    return [event["alert"]["metadata"]["reason"][0] for event in events]


@contextmanager
def sending(state, **options):
    metrics = Metrics(MemoryBus())
    store = IncidentStore(state, metrics)
    outputs = Outputs(state, metrics, OutputOptions(**options), store)

    def send(event):
        deliveries, changes = outputs.deliveries(event, None), Changes()
        changes.add_deliveries(deliveries)
        store.save(changes)
        outputs.send(deliveries)

    with store.opened(), outputs.running():
        yield send, metrics


@contextmanager
def web_server(*statuses, gate=None, port=0):
    """Answers with each status in turn, then with 204. Yields its URL and the requests."""
    statuses, requests = list(statuses), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            requests.append((self.path, self.headers, body))
            if gate:
                gate.wait(30)
            self.send_response(statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@contextmanager
def syslog_ng(program, folder, source, port):
    """Listens with this source's options. Yields a function that gives the events so far."""
    (config := folder / "syslog-ng.conf").write_text(
        f"""@version: current
        log {{
            source {{ {source} }};
            destination {{ file("{folder}/received" template("$PROGRAM $MSG\\n")); }};
        }};"""
    )
    places = [f"--{name}={folder}/{name}" for name in ("persist-file", "pidfile", "control")]
    command = [program("syslog-ng"), "--foreground", "--no-caps", "--cfgfile", config, *places]

    def listens():
        assert server.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def events():
        lines = (folder / "received").read_text().splitlines()
        return [json.loads(line.removeprefix("oddflow ")) for line in lines]

    (folder / "received").touch()
    with subprocess.Popen(command) as server:
        try:
            wait_until(listens)
            yield events
        finally:
            server.terminate()
