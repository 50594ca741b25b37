"""The options of alert outputs. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import SplitResult, urlsplit

import typer

from oddflow.settings import SettingsError

SYSLOG_PORTS = {"udp": 514, "tcp": 514, "tls": 6514}
WEBHOOK_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class OutputOptions:
    eve: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where alerts go.  [default: eve.json in --state]"),
    ] = None
    syslog: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="Also send alerts to udp://, tcp:// or tls://HOST[:PORT], or a socket.",
        ),
    ] = None
    webhook: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Also POST each alert here. Repeat it for several."),
    ] = None

    def __post_init__(self) -> None:
        self.receivers()

    def syslog_urls(self) -> list[SplitResult]:
        """A path is a local socket, such as /dev/log. A bare host means UDP."""
        return [
            SplitResult("unix", "", text, "", "")
            if text.startswith("/")
            else _parse(text if "://" in text else f"udp://{text}", "--syslog", SYSLOG_PORTS)
            for text in map(str.strip, self.syslog or [])
        ]

    def webhook_urls(self) -> list[SplitResult]:
        return [_parse(text.strip(), "--webhook", WEBHOOK_PORTS) for text in self.webhook or []]

    def receivers(self) -> list[tuple[str, int]]:
        """The hosts and ports that alerts are sent to."""
        return [
            address_of(url) for url in (*self.syslog_urls(), *self.webhook_urls()) if url.netloc
        ]


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (SYSLOG_PORTS | WEBHOOK_PORTS)[url.scheme]


def _parse(text: str, option: str, ports: dict[str, int]) -> SplitResult:
    """No message here may quote the URL: a webhook's is often its password."""
    try:
        url = urlsplit(text)
        if url.scheme in ports and url.hostname and url.port != 0 and " " not in url.netloc:
            url.hostname.encode("idna")
            return url
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://HOST[:PORT]" for scheme in ports)
    raise SettingsError(f"{option} must start like {forms}, with an IPv6 address in brackets")
