"""Passwords, ACL users and TLS: right ones work, and wrong ones are named and never shown."""

import traceback
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import pytest

from oddflow.service.bus import UnavailableError, scripts
from oddflow.service.bus.redis import RedisBus
from oddflow.service.runtime import repeating
from oddflow.settings import SettingsError
from tests.conftest import ROOT
from tests.service.processes import run_oddflow, wait_until
from tests.service.redis_server import RIGHTS, Certificates, RedisServer, reserved_port, round_trip

PASSWORD = "s3cret/@#? :%é"
TYPED = quote(PASSWORD, safe="")


@dataclass
class Secure:
    server: RedisServer
    tls: Certificates
    plain_port: int
    socket: str

    def url(self, login=f"ids:{TYPED}@", host="127.0.0.1", port=None, path="", **changes):
        options = {name: value for name, value in (self.tls.options | changes).items() if value}
        return f"rediss://{login}{host}:{port or self.server.port}{path}?{urlencode(options)}"


@pytest.fixture(scope="module")
def secure(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    tls, port, socket = Certificates(program("openssl"), folder), reserved_port(), str(folder / "s")
    options = ["--port", str(port), "--unixsocket", socket]
    login = {"user": "ids", "password": PASSWORD, "tls": tls}
    with RedisServer(program("redis-server"), folder, *options, **login) as server:
        yield Secure(server, tls, port, socket)


def refusal(url):
    with pytest.raises(SettingsError) as refused:
        RedisBus(url).check()
    assert "s3cret" not in "".join(traceback.format_exception(refused.value))
    return str(refused.value)


def test_every_kind_of_login_works(secure):
    for url in (
        secure.url(),
        secure.url(f":{TYPED}@", path="/3"),
        f" redis://ids:{TYPED}@127.0.0.1:{secure.plain_port}/2\n",
        f"unix://:{TYPED}@{secure.socket}",
    ):
        bus = RedisBus(url)
        bus.check()
        round_trip(bus)
    assert bus.addresses() == []
    assert RedisBus(secure.url()).addresses() == [("127.0.0.1", secure.server.port)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"login": "ids:s3cret2@"}, "refused the login"),
        ({"login": f"other:{TYPED}@"}, "refused the login"),
        ({"login": "s3cret@"}, "refused the login"),
        ({"login": ""}, "refused the login"),
        ({"ssl_ca_certs": None}, "certificate verify failed"),
        ({"host": "localhost"}, "not valid for 'localhost'"),
        ({"ssl_ca_certs": "missing.pem"}, "No such file"),
        ({"ssl_keyfile": __file__, "ssl_password": "s3cret"}, "check ssl_ca_certs, ssl_certfile"),
        ({"ssl_ca_cert": "misspelt.pem"}, "unknown option"),
        ({"path": "/99"}, "out of range"),
    ],
)
def test_a_wrong_login_is_named(secure, change, cause):
    assert cause in refusal(secure.url(**change))


def test_a_mismatch_of_tls_is_named(secure, program, tmp_path):
    other = Certificates(program("openssl"), tmp_path)
    for url in (
        secure.url(ssl_certfile=None, ssl_keyfile=None),
        secure.url(ssl_certfile=other.certificate, ssl_keyfile=other.key),
        f"redis://:{TYPED}@127.0.0.1:{secure.server.port}",
        secure.url(port=secure.plain_port, socket_connect_timeout=0.3, socket_timeout=0.3),
    ):
        with pytest.raises(UnavailableError, match=r"TLS.*ssl_certfile"):
            RedisBus(url).members()
    assert "need rediss://" in refusal(secure.url().replace("rediss", "redis", 1))


@pytest.mark.parametrize(
    ("rule", "cause"), [("-rpush", "RPUSH"), ("resetkeys", "{oddflow*"), ("-eval", "'eval'")]
)
def test_a_missing_right_is_named(secure, rule, cause):
    secure.server.grant(rule)
    try:
        assert cause in refusal(secure.url()).partition("enough rights")[2]
    finally:
        secure.server.grant(*RIGHTS)


def test_the_check_covers_every_command_and_the_docs_give_enough_rights(secure):
    needed = [f"+{command.split()[0]}" for command in scripts.COMMANDS]
    secure.server.grant("-@all", "+eval", *needed)
    try:
        round_trip(RedisBus(secure.url()))
    finally:
        secure.server.grant(*RIGHTS)
    assert " ".join(RIGHTS) in (ROOT / "docs" / "service.md").read_text()


def test_a_password_that_redis_quotes_is_hidden(program, tmp_path):
    with RedisServer(program("redis-server"), tmp_path, "--rename-command", "AUTH", "") as server:
        assert "'***'" in refusal(server.url.replace("//", "//:s3cret@"))


def test_a_redis_that_comes_late_and_refuses_the_password_is_logged(program, tmp_path, caplog):
    server = RedisServer(program("redis-server"), tmp_path, password="right")
    bus = RedisBus(server.url.replace("right", "s3cret"))
    bus.check()
    with repeating("a role", bus.members, 0):
        wait_until(lambda: "Connection refused" in caplog.text)
        with server:
            wait_until(lambda: "invalid username-password" in caplog.text)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret/x@127.0.0.1:1",
        "redis://:1#s3cret@127.0.0.1:1",
        "redis://:1?s3cret@127.0.0.1:1",
        "redis://:s3cret",
        "http://:s3cret@127.0.0.1:1",
        ":s3cret@127.0.0.1:1",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    assert "must look like" in refusal(url)


def test_a_role_stops_at_a_wrong_password(secure):
    done = run_oddflow("worker", "--redis", secure.url("ids:s3cret2@"), text=True)
    assert done.returncode != 0
    assert "refused the login" in done.stderr
    assert "s3cret" not in done.stdout + done.stderr
