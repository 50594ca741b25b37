"""Alerts as syslog messages, whose text is the EVE event."""

import os
import re
import socket
import ssl
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import SplitResult

import orjson

from oddflow.output import Record
from oddflow.service.monitor.outputs.options import OutputOptions, address_of
from oddflow.service.monitor.outputs.receiver import TIMEOUT_SECONDS, DeliveryError, cause_of
from oddflow.settings import SettingsError

LOCAL5 = 21  # the facility that Suricata uses
CRITICAL, WARNING, NOTICE = 2, 4, 5
SEVERITIES = {1: CRITICAL, 2: WARNING}
# RFC 5424 lets a receiver cut a message past 2,048 bytes, and common ones do past 8 KiB.
MAX_UDP_BYTES, MAX_BYTES = 2048, 8096
# A server that turns a client away does so once it is connected. This is added to the round trip.
REJECTION_SECONDS = 0.05


def message(event: Record, scheme: str) -> bytes:
    """JSON escapes every control character, so no text from the wire can end the message."""
    priority = 8 * LOCAL5 + SEVERITIES.get(event["alert"]["severity"], NOTICE)
    if scheme == "unix":  # as syslog(3) writes it, which is all that journald parses
        header = f"<{priority}>{time.ctime()[4:19]} oddflow[{os.getpid()}]: "
    else:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        host = re.sub(r"[^!-~]", "", socket.gethostname())[:255] or "-"
        header = f"<{priority}>1 {now} {host} oddflow {os.getpid()} alert - "
    metadata = {name: list(values) for name, values in event["alert"]["metadata"].items()}
    event = {**event, "alert": {**event["alert"], "metadata": metadata}}
    limit = MAX_UDP_BYTES if scheme == "udp" else MAX_BYTES
    # JSON that is cut does not parse, so the longest lists give up their last entries instead.
    while len(text := header.encode() + orjson.dumps(event)) > limit and any(metadata.values()):
        max(metadata.values(), key=lambda values: (len(values) > 1, len("".join(values)))).pop()
    return text


class Syslog:
    """Syslog has no acknowledgement. So each alert has a connection of its own, and has been taken
    when the server, having read to its end, closes it cleanly.
    """

    kind = "syslog"

    def __init__(self, url: SplitResult, options: OutputOptions) -> None:
        self._url = url
        self._options = options
        self.address = url.geturl()
        self.place = "{}:{}".format(*address_of(url)) if url.netloc else url.path
        if url.scheme == "tls":
            self._tls_context()

    def deliver(self, event: Record) -> None:
        text = message(event, scheme := self._url.scheme)
        if scheme == "unix":
            _send_datagram(socket.AF_UNIX, self._url.path, text)
        elif scheme == "udp":
            family, *_, address = socket.getaddrinfo(
                *address_of(self._url), type=socket.SOCK_DGRAM
            )[0]
            _send_datagram(family, address, text)
        else:
            started = time.monotonic()
            with socket.create_connection(address_of(self._url), TIMEOUT_SECONDS) as plain:
                wait = time.monotonic() - started + REJECTION_SECONDS
                try:
                    (self._send_tls if scheme == "tls" else _send_tcp)(plain, text, wait)
                except TimeoutError:
                    raise DeliveryError("it accepts connections, but does not read them") from None
                except ssl.SSLError as error:
                    raise DeliveryError(_tls_cause(error)) from None

    def _send_tls(self, plain: socket.socket, text: bytes, wait: float) -> None:
        with self._tls_context().wrap_socket(plain, server_hostname=self._url.hostname) as secured:
            # In TLS 1.3, the client's handshake is over before the server has checked it.
            _await_rejection(secured, wait)
            secured.sendall(b"%d %b" % (len(text), text))  # as in RFC 5425
            with suppress(ssl.SSLEOFError):  # few servers say goodbye
                secured.unwrap()

    def _tls_context(self) -> ssl.SSLContext:
        """Made for each alert, so that a renewed certificate needs no restart."""
        options, option = self._options, "--syslog-ca"
        try:
            context = ssl.create_default_context(cafile=options.syslog_ca)
            if options.syslog_cert:
                option = "--syslog-cert"
                context.load_cert_chain(options.syslog_cert, options.syslog_key, lambda: b"")
        except ssl.SSLError:
            key = ", with its own key and no passphrase" if option == "--syslog-cert" else ""
            raise SettingsError(f"{option} must be a certificate in PEM format{key}") from None
        except OSError as error:
            raise SettingsError(f"{option}: {cause_of(error)}") from None
        return context


def _send_tcp(connection: socket.socket, text: bytes, wait: float) -> None:
    _await_rejection(connection, wait)
    connection.sendall(text + b"\n")  # the framing that every receiver knows
    connection.shutdown(socket.SHUT_WR)
    while connection.recv(4096):
        pass


def _await_rejection(connection: socket.socket, seconds: float) -> None:
    connection.settimeout(seconds)
    with suppress(TimeoutError):
        if not connection.recv(4096):
            raise DeliveryError("it closes connections at once")
    connection.settimeout(TIMEOUT_SECONDS)


def _tls_cause(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}): see --syslog-ca"
    reason = (error.reason or "the connection was cut").replace("_", " ").lower()
    if re.search("certificate|unknown ca|handshake failure", reason):
        return f"it wants a client certificate that it trusts ({reason}): see --syslog-cert"
    return f"TLS failed: {reason}"


def _send_datagram(family: int, address: Any, text: bytes) -> None:
    """A closed port answers with an ICMP error, which only a connected socket hears of."""
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        sender.settimeout(TIMEOUT_SECONDS)
        sender.connect(address)
        sender.send(text)
        sender.settimeout(REJECTION_SECONDS)
        with suppress(TimeoutError):
            sender.recv(1)
