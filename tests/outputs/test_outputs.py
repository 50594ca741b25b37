"""Alerts reach files, syslog servers and webhooks, on real sockets."""

import json
import os
import re
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.outputs import delivery
from oddflow.service.monitor.outputs.delivery import Outputs
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.outputs.trial import trial_event
from oddflow.settings import SettingsError
from tests.service.doubles import alerts_in, sample
from tests.service.processes import free_port, run_oddflow, wait_until

RFC_5424 = re.compile(
    rb"<(\d+)>1 \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00 [!-~]+ oddflow \d+ alert - (\{.*\})"
)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(delivery, "FLUSH_SECONDS", 0.5)


def event_with(*reasons, severity=3):
    event = trial_event()
    event["alert"] |= {"severity": severity, "metadata": {"score": ["9"], "reason": [*reasons]}}
    return event


def reasons_in(events):
    return [event["alert"]["metadata"]["reason"][0] for event in events]


@contextmanager
def sending(state, **options):
    metrics = Metrics(MemoryBus())
    outputs = Outputs(state, metrics, OutputOptions(**options))
    with outputs.running():
        yield outputs.send, metrics


@contextmanager
def web_server(*statuses, gate=None):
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

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(4096), b""))


@pytest.mark.parametrize("method", ["create", "copytruncate"])
def test_eve_follows_logrotate(program, tmp_path, method):
    (rules := tmp_path / "rules").write_text(f"{tmp_path}/eve.json {{\nrotate 1\n{method}\n}}\n")
    with sending(tmp_path) as (send, _):
        send(event_with("before"))
        subprocess.run([program("logrotate"), "-f", "-s", tmp_path / "status", rules], check=True)
        send(event_with("after"))
    assert reasons_in(alerts_in(tmp_path)) == ["after"]
    assert reasons_in([json.loads((tmp_path / "eve.json.1").read_text())]) == ["before"]


def test_alerts_wait_in_order_for_a_full_disk_and_no_line_is_torn(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with web_server() as (url, requests), sending(tmp_path, webhook=[url]) as (send, metrics):
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full)
            send(event_with("first"))
            send(event_with("second"))
            wait_until(lambda: len(requests) == 2)
            assert sample(metrics, "alerts_waiting", output="eve") == 2
        wait_until(lambda: not sample(metrics, "alerts_waiting", output="eve"))
    assert reasons_in(alerts_in(tmp_path)) == ["first", "second"]


def test_a_pipe_that_nobody_reads_holds_up_nothing(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with sending(tmp_path, eve=pipe) as (send, metrics):
        send(event_with("first"))
        assert sample(metrics, "alerts_waiting", output="eve") == 1
        assert reasons_in([json.loads(pipe.read_text())]) == ["first"]


def test_a_path_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(FileNotFoundError), sending(tmp_path, eve=tmp_path / "none" / "eve.json"):
        pass


@pytest.mark.parametrize(("severity", "priority"), [(1, 170), (2, 172), (3, 173)])
def test_syslog_over_udp_is_one_whole_message_whatever_the_text(tmp_path, severity, priority):
    hostile = 'a\r\n<13>1 forged\0"]'
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(20)
        with sending(tmp_path, syslog=[f"127.0.0.1:{server.getsockname()[1]}"]) as (send, _):
            send(event_with(hostile, *["long " * 40] * 30, severity=severity))
            message = server.recv(65536)
    assert len(message) <= 2048 and min(message) >= 32
    number, text = RFC_5424.fullmatch(message).groups()
    metadata = json.loads(text)["alert"]["metadata"]
    assert (int(number), metadata["reason"][0], metadata["score"]) == (priority, hostile, ["9"])
    assert len(alerts_in(tmp_path)[0]["alert"]["metadata"]["reason"]) == 31


def test_syslog_over_tcp_and_a_local_socket(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
    ):
        local.bind(path := str(tmp_path / "log"))
        with sending(tmp_path, syslog=[f"TCP://127.0.0.1:{server.getsockname()[1]}", path]) as out:
            out[0](event := event_with("why"))
            with server.accept()[0] as connection:
                line = read_all(connection)
            assert line.endswith(b"\n")
            for message in (line[:-1], local.recv(65536)):
                assert json.loads(RFC_5424.fullmatch(message)[2]) == event


def test_syslog_over_tls_checks_the_certificate(program, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=log -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        sending(tmp_path, syslog=[f"tls://127.0.0.1:{server.getsockname()[1]}"]) as (send, _),
    ):
        send(event_with("why"))
        with server.accept()[0] as untrusting:
            untrusting.recv(1, socket.MSG_PEEK)  # the client has chosen whom it trusts
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            with pytest.raises(OSError):
                context.wrap_socket(untrusting, server_side=True)
        with context.wrap_socket(server.accept()[0], server_side=True) as connection:
            length, _, message = read_all(connection).partition(b" ")
    assert int(length) == len(message) and RFC_5424.fullmatch(message)


def test_a_webhook_is_tried_again_and_its_url_stays_out_of_the_log(tmp_path, caplog):
    with web_server(500, 429) as (url, requests):
        secret = url.replace("//", "//user:hush@") + "/hush?key=hush"
        with sending(tmp_path, webhook=[secret]) as (send, metrics):
            send(event := event_with("<!channel>"))
            wait_until(lambda: sample(metrics, "alerts_delivered_total", output="webhook"))
    assert len(requests) == 3
    path, headers, body = requests[-1]
    assert (path, headers["authorization"]) == ("/hush?key=hush", "Basic dXNlcjpodXNo")
    assert body == event | {"text": "ODDFLOW test alert: 192.0.2.1 to 198.51.100.1 (severity 3)"}
    assert "answered 500" in caplog.text and "hush" not in caplog.text


@pytest.mark.parametrize(
    ("statuses", "tries", "reason"),
    [([404], 1, "refused"), ([307], 1, "refused"), ([503] * 10, 10, "unreachable")],
)
def test_retries_are_bounded_and_the_next_alert_goes(tmp_path, statuses, tries, reason):
    with web_server(*statuses) as (url, requests), sending(tmp_path, webhook=[url]) as out:
        send, metrics = out
        send(event_with("lost"))
        send(event_with("next"))
        wait_until(lambda: sample(metrics, "alerts_delivered_total", output="webhook"))
    assert reasons_in(body for *_, body in requests) == ["lost"] * tries + ["next"]
    assert sample(metrics, "alerts_lost_total", output="webhook", reason=reason) == 1


def test_a_receiver_that_hangs_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "QUEUE_LIMIT", 3)
    gate = threading.Event()
    with web_server(gate=gate) as (stuck, _), web_server() as (url, requests):
        with sending(tmp_path, webhook=[stuck, url]) as (send, metrics):
            for count in range(1, 6):
                send(event_with("why"))
                wait_until(lambda count=count: len(requests) == count)
        gate.set()
    assert len(alerts_in(tmp_path)) == 5
    for reason, count in {"queue_full": 2, "stopped": 3}.items():
        assert sample(metrics, "alerts_lost_total", output="webhook", reason=reason) == count


@pytest.mark.parametrize(
    "text", ["hush", "ftp://hush", "http://", "http://hush:port", "http://[hush", "http://a..hush/"]
)
def test_a_bad_url_is_refused_and_not_quoted(text):
    with pytest.raises(SettingsError, match="--webhook must") as refusal:
        OutputOptions(webhook=[text])
    assert "hush" not in str(refusal.value)


def test_receivers_have_their_usual_ports():
    options = OutputOptions(None, [" log ", "tls://[::1]", "/dev/log"], ["https://a/b"])
    assert options.receivers() == [("log", 514), ("::1", 6514), ("a", 443)]


def test_the_command_tries_every_output_and_names_those_that_fail(tmp_path):
    dead = f"127.0.0.1:{free_port()}"
    with web_server() as (url, requests):
        options = ["--state", tmp_path, "--syslog", f"tcp://{dead}", "--webhook", url]
        done = run_oddflow("test-alert", *options, text=True)
    assert done.returncode == 1 and f"syslog {dead}: failed: Connection refused" in done.stderr
    for event in (*alerts_in(tmp_path), requests[0][2]):
        assert event["alert"]["signature_id"] == 1900000
