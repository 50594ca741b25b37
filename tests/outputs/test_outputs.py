"""Alerts reach files and webhooks through outages and restarts, on real sockets."""

import json
import os
import shutil
import subprocess
import threading

import pytest

from oddflow.service.monitor.outputs import delivery
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.settings import SettingsError
from tests.outputs.receivers import event_with, reasons_in, sending, web_server
from tests.service.doubles import alerts_in, sample
from tests.service.processes import free_port, run_oddflow, wait_until


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(delivery, "MIN_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(delivery, "SHUTDOWN_SECONDS", 0.5)


@pytest.mark.parametrize("method", ["create", "copytruncate"])
def test_eve_follows_logrotate(program, tmp_path, method):
    (rules := tmp_path / "rules").write_text(f"{tmp_path}/eve.json {{\nrotate 1\n{method}\n}}\n")
    with sending(tmp_path) as (send, _):
        send(event_with("before"))
        wait_until(lambda: alerts_in(tmp_path))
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
    ("status", "reason"), [(404, "refused"), (307, "refused"), (503, "unreachable")]
)
def test_a_loss_is_counted_even_after_a_restart_and_the_next_alert_goes(
    tmp_path, monkeypatch, status, reason
):
    monkeypatch.setattr(delivery, "MAX_WAIT_SECONDS", 0)
    with web_server(status) as (url, requests), sending(tmp_path, webhook=[url]) as out:
        send, metrics = out
        send(event_with("lost"))
        send(event_with("next"))
        wait_until(lambda: sample(metrics, "alerts_delivered_total", output="webhook"))
    assert reasons_in(body for *_, body in requests) == ["lost", "next"]
    with sending(tmp_path, webhook=[url]) as (_, metrics):
        assert sample(metrics, "alerts_lost_total", output="webhook", reason=reason) == 1
        assert sample(metrics, "alerts_lost_total") == 1 and not sample(metrics, "alerts_waiting")


def test_each_output_gets_what_it_missed_after_a_crash(tmp_path, tmp_path_factory):
    port = free_port()
    with web_server() as (steady, all_along):
        urls = [f"http://127.0.0.1:{port}/hush", steady, f"http://127.0.0.1:{free_port()}"]
        with sending(tmp_path, webhook=urls) as (send, metrics):
            send(event_with("first"))
            send(event_with("second"))
            wait_until(lambda: sample(metrics, "alerts_delivered_total") == 4)
            # The files of a process that is still running are what kill -9 leaves.
            state = shutil.copytree(tmp_path, tmp_path_factory.mktemp("crashed") / "state")
        with web_server(port=port) as (_, later), sending(state, webhook=urls[:2]) as (_, metrics):
            wait_until(lambda: not sample(metrics, "alerts_waiting"))
    for events in (alerts_in(state), *([body for *_, body in r] for r in (all_along, later))):
        assert reasons_in(events) == ["first", "second"]
    assert sample(metrics, "alerts_lost_total", reason="stopped") == 2
    assert b"hush" not in (state / "alerts.sqlite").read_bytes()


def test_a_receiver_that_hangs_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_WAITING", 3)
    gate = threading.Event()
    with web_server(gate=gate) as (stuck, _), web_server() as (url, _):
        with sending(tmp_path, webhook=[stuck, url]) as (send, metrics):
            for count in range(1, 6):
                send(event_with("why"))
                wait_until(
                    lambda count=count: sample(metrics, "alerts_delivered_total") == 2 * count
                )
        gate.set()
    assert len(alerts_in(tmp_path)) == 5
    assert sample(metrics, "alerts_lost_total", output="webhook", reason="queue_full") == 2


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


def test_a_link_never_passes_on_the_token():
    options = OutputOptions(
        console_url="https://me:hush@ids.example/oddflow/?token=hush#token=hush"
    )
    assert options.console() == "https://ids.example/oddflow"


def test_the_command_tries_every_output_and_names_those_that_fail(tmp_path):
    dead = f"127.0.0.1:{free_port()}"
    with web_server() as (url, requests):
        options = ["--state", tmp_path, "--syslog", f"tcp://{dead}", "--webhook", url]
        done = run_oddflow("test-alert", *options, text=True)
    assert done.returncode == 1 and f"syslog {dead}: failed: Connection refused" in done.stderr
    for event in (*alerts_in(tmp_path), requests[0][2]):
        assert event["alert"]["signature_id"] == 1900000
