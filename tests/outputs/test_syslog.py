"""Syslog, against syslog-ng and sockets of our own. "Sent" means that the receiver took it."""

import json
import re
import socket
import subprocess
import threading

import pytest

from oddflow.errors import OddflowError
from oddflow.service.monitor.outputs import syslog
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.outputs.receiver import DeliveryError
from oddflow.settings import SettingsError
from tests.outputs.receivers import event_with, sending, syslog_ng
from tests.service.doubles import sample
from tests.service.processes import free_port, wait_until

RFC_5424 = re.compile(
    rb"<(\d+)>1 \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00 [!-~]+ oddflow \d+ alert - (\{.*\})"
)


def receiver_at(url, **options):
    options = OutputOptions(syslog=[url], **options)
    return syslog.Syslog(options.syslog_urls()[0], options)


@pytest.fixture(scope="module")
def certificates(program, tmp_path_factory):
    """Each is signed by itself, and has its key beside it."""
    folder = tmp_path_factory.mktemp("certificates")
    request = "req -x509 -newkey ed25519 -nodes -addext subjectAltName=IP:127.0.0.1"
    for name in ("server", "client", "stranger"):
        files = "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", name
        command = [program("openssl"), *request.split(), *files]
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
    return folder


@pytest.mark.parametrize(("severity", "priority"), [(1, 170), (2, 172), (3, 173)])
def test_udp_is_one_whole_message_whatever_the_text(severity, priority):
    hostile = 'a\r\n<13>1 forged\0"]'
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        receiver = receiver_at(f"127.0.0.1:{server.getsockname()[1]}")
        receiver.deliver(event := event_with(hostile, *["long " * 40] * 30, severity=severity))
        message = server.recv(65536)
    assert len(message) <= 2048 and min(message) >= 32
    number, text = RFC_5424.fullmatch(message).groups()
    metadata = json.loads(text)["alert"]["metadata"]
    assert (int(number), metadata["reason"][0], metadata["score"]) == (priority, hostile, ["9"])
    assert len(event["alert"]["metadata"]["reason"]) == 31
    with pytest.raises(ConnectionRefusedError):
        receiver.deliver(event)


def test_a_local_socket_gets_the_form_that_journald_parses(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
        local.bind(path := str(tmp_path / "log"))
        receiver_at(path).deliver(event := event_with("why"))
        form = rb"<173>[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d oddflow\[\d+\]: (.*)"
        assert json.loads(re.fullmatch(form, local.recv(65536))[1]) == event


def test_syslog_ng_over_tcp_gets_what_waited_through_a_restart(program, tmp_path):
    port, event = free_port(), event_with("why")
    with sending(tmp_path, syslog=[f"TCP://127.0.0.1:{port}"]) as (send, _):
        send(event)
    source = f"network(ip(127.0.0.1) port({port}) flags(syslog-protocol));"
    with (
        syslog_ng(program, tmp_path, source, port) as events,
        sending(tmp_path, syslog=[f"tcp://127.0.0.1:{port}"]) as (_, metrics),
    ):
        wait_until(lambda: sample(metrics, "alerts_delivered_total", output="syslog"))
        assert wait_until(events) == [event]


def test_syslog_ng_over_tls_takes_only_a_trusted_client_and_each_failure_has_its_cause(
    program, tmp_path, certificates
):
    def deliver(client, authority="server"):
        files = {
            "syslog_ca": authority,
            "syslog_cert": client,
            "syslog_key": client and f"{client}.key",
        }
        options = {name: certificates / file for name, file in files.items() if file}
        receiver_at(f"tls://127.0.0.1:{port}", **options).deliver(event)

    port, event = free_port(), event_with("why")
    tls = f'key-file("{certificates}/server.key") cert-file("{certificates}/server")'
    tls += f' ca-file("{certificates}/client") ssl-options(no-tlsv1, no-tlsv11, no-tlsv12)'
    source = f'syslog(ip(127.0.0.1) port({port}) transport("tls") tls({tls}));'
    with syslog_ng(program, tmp_path, source, port) as events:
        for client in (None, "stranger"):
            with pytest.raises(DeliveryError, match=r"wants a client certificate.*--syslog-cert"):
                deliver(client)
        with pytest.raises(DeliveryError, match=r"not trusted.*--syslog-ca"):
            deliver("client", authority=None)
        deliver("client")
        assert wait_until(events) == [event]


def test_a_certificate_that_cannot_be_used_is_refused_at_the_start(certificates):
    for key, cause in (("server.key", "its own key"), ("none", "No such file")):
        with pytest.raises(SettingsError, match=f"--syslog-cert.*{cause}"):
            files = {"syslog_cert": certificates / "client", "syslog_key": certificates / key}
            receiver_at("tls://127.0.0.1", **files)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_server_that_reads_nothing_has_not_taken_the_alert(monkeypatch, hangs_up):
    monkeypatch.setattr(syslog, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        if hangs_up:
            threading.Thread(target=lambda: server.accept()[0].close()).start()
        with pytest.raises((OddflowError, OSError)):
            receiver_at(f"tcp://127.0.0.1:{server.getsockname()[1]}").deliver(event_with("why"))
