"""Alerts as RFC 5424 messages, whose text is the EVE event."""

import os
import re
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import SplitResult

import orjson

from oddflow.output import Record
from oddflow.service.monitor.outputs.options import address_of
from oddflow.service.monitor.outputs.receiver import TIMEOUT_SECONDS

LOCAL5 = 21  # the facility that Suricata uses
CRITICAL, WARNING, NOTICE = 2, 4, 5
SEVERITIES = {1: CRITICAL, 2: WARNING}
# RFC 5424 lets a receiver cut a message past 2,048 bytes, and common ones do past 8 KiB.
LARGEST_BYTES = {"udp": 2048}
LARGEST_OTHERWISE = 8096


def message(event: Record, largest: int) -> bytes:
    """JSON escapes every control character, so no text from the wire can end the message."""
    priority = 8 * LOCAL5 + SEVERITIES.get(event["alert"]["severity"], NOTICE)
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    host = re.sub(r"[^!-~]", "", socket.gethostname())[:255] or "-"
    header = f"<{priority}>1 {now} {host} oddflow {os.getpid()} alert - ".encode()
    metadata = {name: list(values) for name, values in event["alert"]["metadata"].items()}
    event = {**event, "alert": {**event["alert"], "metadata": metadata}}
    # JSON that is cut does not parse, so the longest lists give up their last entries instead.
    while len(text := header + orjson.dumps(event)) > largest and any(metadata.values()):
        max(metadata.values(), key=lambda values: (len(values) > 1, len("".join(values)))).pop()
    return text


class Syslog:
    """Alerts are few, so each has a connection of its own, and none is written to a dead one."""

    kind = "syslog"

    def __init__(self, url: SplitResult) -> None:
        self._url = url
        self.place = "{}:{}".format(*address_of(url)) if url.netloc else url.path

    def deliver(self, event: Record) -> None:
        scheme = self._url.scheme
        text = message(event, LARGEST_BYTES.get(scheme, LARGEST_OTHERWISE))
        if scheme == "unix":
            _send_datagram(socket.AF_UNIX, self._url.path, text)
        elif scheme == "udp":
            family, *_, address = socket.getaddrinfo(
                *address_of(self._url), type=socket.SOCK_DGRAM
            )[0]
            _send_datagram(family, address, text)
        else:
            with socket.create_connection(address_of(self._url), TIMEOUT_SECONDS) as plain:
                if scheme == "tcp":
                    plain.sendall(text + b"\n")  # the framing that every receiver knows
                else:
                    self._send_secured(plain, b"%d %b" % (len(text), text))  # as in RFC 5425

    def _send_secured(self, plain: socket.socket, frame: bytes) -> None:
        context = ssl.create_default_context()
        with context.wrap_socket(plain, server_hostname=self._url.hostname) as secured:
            secured.sendall(frame)
            # Closing with the server's session tickets unread would reset the connection, and
            # could take the message with it.
            with suppress(OSError):
                secured.unwrap()


def _send_datagram(family: int, address: Any, text: bytes) -> None:
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        sender.settimeout(TIMEOUT_SECONDS)
        sender.sendto(text, address)
