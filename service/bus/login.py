"""How to reach Redis: what `--redis` says, and what is wrong with it when Redis refuses.

No message here may quote the URL, or a parser's complaint about it: both hold passwords.
"""

from __future__ import annotations

import socket
import ssl
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from redis.connection import parse_url

from oddflow.settings import SettingsError

SOCKET_SECONDS = 5.0
REDIS_PORT = 6379


class Address(NamedTuple):
    host: str
    port: int  # 0 if `host` is the path of a Unix socket

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host


class Login:
    """The user, the password and the TLS options hold for every node of a cluster."""

    def __init__(self, url: str) -> None:
        options = _parse(url.strip())
        self._tls = options.pop("connection_class", None) is redis.SSLConnection
        host, port = options.pop("host", "localhost"), options.pop("port", REDIS_PORT)
        path = options.pop("path", None)
        self.address = Address(path, 0) if path else Address(host, port)
        timeouts = {"socket_timeout": SOCKET_SECONDS, "socket_connect_timeout": SOCKET_SECONDS}
        self._options: dict[str, Any] = timeouts | options
        self._options |= {"protocol": 2, "decode_responses": False}
        try:
            self.pool(self.address).make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise SettingsError(
                "--redis has an unknown option or a wrong value; those for TLS need rediss://"
            ) from None

    def pool(self, address: Address) -> redis.ConnectionPool:
        """It repeats no command: callers know which are safe to. It replaces stale connections."""
        own: dict[str, Any] = address._asdict()
        if not address.port:
            own = {"path": address.host, "connection_class": redis.UnixDomainSocketConnection}
        elif self._tls:
            own["connection_class"] = redis.SSLConnection
        own["max_connections"] = 2**31
        return redis.ConnectionPool(**self._options | own)

    def without_secrets(self, text: str) -> str:
        """Redis quotes the arguments of a command that it does not know."""
        password = self._options.get("password")
        return text.replace(password, "***") if password else text

    def fault(self, address: Address, error: redis.RedisError) -> str | None:
        """What the operator must mend. None if waiting may help."""
        cause = error.__cause__ or error.__context__
        if isinstance(error, redis.AuthenticationError):
            return "refused the login; check the user and the password in --redis"
        if isinstance(error, redis.exceptions.NoPermissionError):
            return f"does not give this user enough rights: {self.without_secrets(str(error))}"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"has a certificate that is not trusted ({cause.verify_message}); use a name that "
                "it is for, and give a CA of your own as ?ssl_ca_certs=FILE in --redis"
            )
        if self._tls and (unreadable := self._unreadable_tls_file()):
            return f"cannot be reached: {unreadable}"
        if type(error) is redis.ResponseError and error.status_code in ("ERR", "DENIED"):
            return (
                "refused to start (oddflow needs Redis 7 or later, and database 0 on a cluster): "
                + self.without_secrets(str(error))
            )
        if type(error) not in (redis.ConnectionError, redis.TimeoutError) or not address.port:
            return None
        # Each of these three looks like a connection that broke.
        speaks_tls = _speaks_tls(address)
        if speaks_tls and self._tls:
            return (
                "wants a client certificate that it trusts; give one as "
                "?ssl_certfile=FILE&ssl_keyfile=FILE in --redis"
            )
        if speaks_tls:
            return "speaks TLS; start --redis with rediss://"
        if speaks_tls is False and self._tls:
            return "does not speak TLS on this port; check the port, or use redis://"
        return None

    def _unreadable_tls_file(self) -> str | None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ca, certificate, key, password = (
            self._options.get(f"ssl_{name}", "")
            for name in ("ca_certs", "certfile", "keyfile", "password")
        )
        try:
            names = "ssl_ca_certs"
            if ca:
                context.load_verify_locations(ca)
            names = "ssl_certfile and ssl_keyfile"
            if certificate or key:
                context.load_cert_chain(certificate, key or None, password)
        except OSError as error:
            return f"{names} in --redis cannot be read: {error.strerror}"
        return None


def _parse(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if "@" not in parts.path + parts.fragment and (parts.password or "@" not in parts.query):
            return dict(parse_url(url))  # type: ignore[no-untyped-call]
    raise SettingsError(
        "--redis must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or "
        "unix://PATH, with special characters in the password percent-encoded"
    )


def _speaks_tls(address: Address) -> bool | None:
    """None if nothing answers. No secret is sent, so no certificate needs to be trusted."""
    try:
        with socket.create_connection(address, SOCKET_SECONDS) as plain:
            plain.sendall(b"PING\r\n")
            if plain.recv(1) in (b"+", b"-"):
                return False
    except TimeoutError:
        return None
    except OSError:
        pass
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with socket.create_connection(address, SOCKET_SECONDS) as plain, context.wrap_socket(plain):
            return True
    except OSError as error:  # before TLS 1.3, a missing client certificate ends the handshake
        return True if isinstance(error, ssl.SSLError) and "ALERT" in str(error) else None
