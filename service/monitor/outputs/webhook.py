"""Alerts as HTTP requests."""

import re
import ssl
from urllib.parse import SplitResult

import httpx
import orjson

from oddflow.output import Record
from oddflow.service.monitor.outputs.chat import BODIES, service_of
from oddflow.service.monitor.outputs.options import address_of
from oddflow.service.monitor.outputs.receiver import TIMEOUT_SECONDS, DeliveryError, RefusedError

WORTH_A_RETRY = (408, 425, 429)


class Webhook:
    kind = "webhook"

    def __init__(self, url: SplitResult) -> None:
        self.address = url.geturl()
        self.place = "{}:{}".format(*address_of(url))
        self._body = BODIES[service := service_of(url)]
        if service == "discord" and "wait=" not in url.query:  # or it answers before it has posted
            url = url._replace(query=f"{url.query}&wait=true".lstrip("&"))
        self._url = url._replace(scheme=url.scheme.rpartition("+")[2]).geturl()
        self._trust = ssl.create_default_context()

    def deliver(self, event: Record) -> None:
        try:
            # The reply's body is never read, so it cannot be made endless.
            with httpx.stream(
                "POST",
                self._url,
                content=orjson.dumps(self._body(event)),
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
            seconds = float(wait) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", wait) else 0
            raise DeliveryError(f"it answered {status}", seconds)
        if status >= 300:
            raise RefusedError(f"it answered {status}")
