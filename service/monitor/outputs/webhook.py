"""Alerts as HTTP requests, whose body is the EVE event."""

import ssl
from urllib.parse import SplitResult

import httpx
import orjson

from oddflow.output import Record
from oddflow.service.monitor.outputs.options import address_of
from oddflow.service.monitor.outputs.receiver import TIMEOUT_SECONDS, DeliveryError, RefusedError

WORTH_A_RETRY = (408, 425, 429)


def headline(event: Record) -> str:
    """Chat services show `text`, and read markup in it. So it has nothing from the wire but
    addresses.
    """
    ends = " to ".join(event[end] for end in ("src_ip", "dest_ip") if end in event)
    return f"{event['alert']['signature']}: {ends} (severity {event['alert']['severity']})"


class Webhook:
    kind = "webhook"

    def __init__(self, url: SplitResult) -> None:
        self._url = url.geturl()
        self.place = "{}:{}".format(*address_of(url))
        self._trust = ssl.create_default_context()

    def deliver(self, event: Record) -> None:
        try:
            # The reply's body is never read, so it cannot be made endless.
            with httpx.stream(
                "POST",
                self._url,
                content=orjson.dumps({**event, "text": headline(event)}),
                headers={"Content-Type": "application/json", "User-Agent": "oddflow"},
                timeout=TIMEOUT_SECONDS,
                verify=self._trust,
            ) as reply:
                status, wait = reply.status_code, reply.headers.get("retry-after", "")
        except httpx.InvalidURL:
            raise RefusedError("its URL is not valid") from None
        except httpx.TransportError as error:
            raise DeliveryError(str(error) or type(error).__name__) from None
        if status >= 500 or status in WORTH_A_RETRY:
            raise DeliveryError(f"it answered {status}", float(wait) if wait.isdecimal() else 0)
        if status >= 300:
            raise RefusedError(f"it answered {status}")
