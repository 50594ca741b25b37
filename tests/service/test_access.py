import errno
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from unittest.mock import patch

import httpx
import pytest

from oddflow.client import Client
from oddflow.service import connections
from oddflow.service.access import Tokens
from oddflow.service.bus.redis import RedisBus
from oddflow.service.http import Listener
from oddflow.settings import SettingsError
from oddflow.tokens import find_token
from tests.service.deployment import PCAP_HEADER, odd_packets
from tests.service.doubles import capture_from, worker_on
from tests.service.processes import Role, free_port

GUARDED = ["/score", "/thresholds", "/model", "/metrics", "/openapi.json", "/absent"]
GUARDED += ["/recent", "/explain/recent", "/alerts", "/docs/", "/static/a/b.js"]


def test_a_token_guards_all_but_the_probes_and_pages(service, caplog):
    http = service(token="t0ken").http
    for shown in ["", "Bearer", "Bearer t0ke", "Bearer t0ken2", "Basic t0ken", b"Bearer \xff"]:
        for path in GUARDED:
            reply = http.get(path, headers={"Authorization": shown})
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert http.get("/healthz").is_success and http.get("/readyz").is_success
    headers = {"Authorization": "bearer t0ken", "Host": "oddflow.example"}
    assert http.get("/model", headers=headers).is_success
    assert "t0ken" not in caplog.text


def test_every_reply_tells_browsers_to_load_and_frame_nothing_else(service):
    http = service(token="t0ken").http
    for path in ("/", "/healthz", "/model", "/static/absent.js"):
        headers = http.get(path).headers
        policy = headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("token", ["t0ken", None])
def test_openapi_says_which_routes_need_the_token(service, token):
    reply = service(token=token).http.get(
        "/openapi.json", headers={"Authorization": "Bearer t0ken"}
    )
    openapi = reply.json()
    assert openapi["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    model, probe = (openapi["paths"][path]["get"] for path in ("/model", "/healthz"))
    assert (model["security"], probe["security"]) == ([{"token": []}] if token else [], [])
    assert ("401" if token else "403") in model["responses"]


def test_without_a_token_only_local_pages_and_programs_are_answered(service):
    front = service()
    for headers in [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Host": "localhost.example:8000"},
        {"Host": "[::1"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ]:
        assert front.http.post("/score", headers=headers).status_code == 403, headers
    for headers in [{}, {"Host": "LocalHost:9"}, {"Host": "[::1]:9"}, {"Origin": front.url}]:
        assert front.http.post("/score", headers=headers).status_code == 200, headers


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "oddflow.example"])
@pytest.mark.parametrize("token", [None, " \n"])
def test_any_address_but_loopback_needs_a_token(host, token):
    with pytest.raises(SettingsError, match="needs a token"):
        Listener.bind(host, 0, token)


def test_a_port_in_use_is_named(service):
    port = int(service().url.rpartition(":")[2])
    with pytest.raises(SettingsError, match=f"port {port}: Address already in use"):
        Listener.bind("127.0.0.1", port, None)


@pytest.mark.parametrize("saved", ["typed\r\n", "\ufefftyped", " typed\n"])
def test_a_folders_token_can_be_replaced_in_an_editor(tmp_path, saved):
    (tmp_path / "token").write_text(saved)
    (tokens := Tokens(None)).keep_in(tmp_path, lambda *_: None)
    assert tokens.current() == "typed"
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")
def test_a_token_that_another_user_left_is_not_used(tmp_path):
    (tmp_path / "token").write_text("planted")
    os.chown(tmp_path / "token", 65534, 65534)
    (tokens := Tokens(None)).keep_in(tmp_path, lambda *_: None)
    assert "planted" != tokens.current() == (tmp_path / "token").read_text()


def test_a_folder_that_has_had_a_tap_is_never_open_again(tmp_path):
    first, beside, later = Tokens("given"), Tokens(None), Tokens(None)
    for tokens in (first, beside):
        tokens.keep_in(tmp_path, lambda *_: None)
    assert beside.current() is None
    first.make()
    assert (first.current(), beside.current()) == ("given", (tmp_path / "token").read_text())
    (tmp_path / "token").write_text("")
    later.keep_in(tmp_path, lambda *_: None)
    assert later.current() not in (None, beside.current())


def test_a_full_disk_does_not_leave_a_tap_open(tmp_path):
    (tokens := Tokens(None)).keep_in(tmp_path, lambda *_: None)
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "full")):
        tokens.make()
    assert tokens.needed_for("/alerts")


@pytest.fixture(scope="module")
def tapped(trained_model, tmp_path_factory):
    """`serve` on a pipe, with no token given."""
    state = tmp_path_factory.mktemp("state")
    options = "--model", trained_model, "--port", 0, "--state", state
    with Role("serve", "-", *options, stdin=subprocess.PIPE) as serve:
        serve.wait_for("listening on")
        yield serve, state


def test_a_tap_gets_a_token_that_guards_every_route_to_its_traffic(tapped):
    serve, state = tapped
    token = (state / "token").read_text()
    assert f"{serve.url}/#token={token}\n" in serve.log and len(token) >= 32
    assert (state / "token").stat().st_mode & 0o777 == 0o600
    with serve.client() as owner, httpx.Client(base_url=serve.url) as other:
        paths = owner.get("/openapi.json").json()["paths"]
        opened = {
            path
            for path, operations in paths.items()
            for method in operations
            if other.request(method, re.sub(r"{\w+}", "1", path)).status_code != 401
        }
        assert opened == {"/score", "/metrics", "/healthz", "/readyz"}
        assert paths["/alerts"]["get"]["security"] == [{"token": []}]
        assert {} in paths["/score"]["post"]["security"]
        proxied = {"Host": "oddflow.example"}
        assert other.get("/metrics", headers=proxied).status_code == 403
        assert owner.get("/metrics", headers=proxied).is_success


def test_the_owners_client_finds_the_token_for_that_port_alone(tapped):
    url = httpx.URL(tapped[0].url)
    with Client(f"localhost:{url.port}") as client:
        assert client.set_thresholds(0.01)["false_alarm_rate"] == 0.01
    assert find_token(url.host, free_port()) is find_token("oddflow.example", url.port) is None


def test_a_gateway_asks_for_a_token_once_a_capture_worker_taps(redis_url, tmp_path):
    with Role("gateway", "--redis", redis_url, "--port", 0, "--state", tmp_path) as gateway:
        assert httpx.get(f"{gateway.url}/alerts").is_success
        with (
            worker_on(RedisBus(redis_url)),
            Role("capture", "-", "--live", "--redis", redis_url, stdin=subprocess.PIPE) as tap,
            gateway.client() as owner,
        ):
            tap.process.stdin.write(PCAP_HEADER + odd_packets([1099]))
            tap.process.stdin.flush()
            gateway.wait_for("/#token=")
            assert httpx.get(f"{gateway.url}/alerts").status_code == 401
            assert owner.get("/alerts").is_success
            port = owner.base_url.port
        assert gateway.terminate() == 0
    assert find_token("127.0.0.1", port) is None


def connect(url, sent=b""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)
    connection.sendall(sent)
    return connection


def until_closed(connection):
    parts = []
    with connection, suppress(ConnectionResetError):
        while part := connection.recv(1 << 16):
            parts.append(part)
    return b"".join(parts)


OPENING = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
REFUSED = b"POST /alerts HTTP/1.1\r\nHost: localhost\r\n"


def test_huge_headers_get_431(tapped):
    url = tapped[0].url
    assert httpx.get(f"{url}/healthz", headers={"Cookie": "a" * 60_000}).is_success
    for start in (OPENING + b"Cookie: ", b"GET /"):
        for size in (connections.MAX_HEADER_BYTES, 8 << 20):
            with connect(url, start + b"a" * size + b"\r\n\r\n") as connection:
                assert connection.recv(1000).startswith(b"HTTP/1.1 431 ")
    trailer = REFUSED + b"Transfer-Encoding: chunked\r\n\r\n0\r\nTrailer: " + b"a" * (1 << 20)
    assert until_closed(connect(url, trailer)).count(b"HTTP/1.1 4") == 1
    assert until_closed(connect(url, b"nonsense\r\n\r\n")).startswith(b"HTTP/1.1 400 ")
    assert "Traceback" not in tapped[0].log


@pytest.fixture
def hasty(service, monkeypatch):
    for name in ("HEADER_SECONDS", "REPLY_SECONDS", "LINGER_SECONDS"):
        monkeypatch.setattr(connections, name, 0.3)
    return service(token="t0ken")


@pytest.mark.parametrize(
    "start",
    [OPENING, OPENING + b"\r\n" + OPENING, REFUSED + b"Content-Length: 999999\r\n\r\n"],
    ids=["the first request", "the second", "a refused body"],
)
def test_a_request_that_trickles_is_cut_off(hasty, start):
    with connect(hasty.url, start) as connection, pytest.raises(ConnectionError):
        for _ in range(400):
            connection.sendall(b"A: b\r\n")
            time.sleep(0.05)


def test_silence_gets_408_and_unread_pages_are_dropped(hasty):
    unread = connect(
        hasty.url, b"GET /static/swagger-ui-bundle.js HTTP/1.1\r\nHost: a\r\n\r\n" * 99
    )
    assert until_closed(connect(hasty.url)).startswith(b"HTTP/1.1 408 ")
    with unread, pytest.raises(ConnectionError):
        for _ in range(400):
            unread.sendall(b"\r\n")
            time.sleep(0.05)


def test_an_admitted_upload_may_be_slow_and_is_not_crowded_out(hasty, monkeypatch):
    def slowly():
        yield capture[:30]
        time.sleep(1.5)
        monkeypatch.setattr(connections, "HEADER_SECONDS", 600)
        monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
        crowd.extend(connect(hasty.url, OPENING) for _ in range(8))
        assert hasty.http.get("/healthz").is_success
        yield capture[30:]

    capture, crowd = capture_from([1, 2]), []
    reply = hasty.http.post("/score", content=slowly(), headers={"Authorization": "Bearer t0ken"})
    assert len(reply.json()["flows"]) == 2
    assert [until_closed(connection) for connection in crowd[:6]] == [b""] * 6
    for connection in crowd[6:]:
        connection.close()
