"""The options of alert outputs. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import SplitResult, urlsplit

import typer

from oddflow.settings import SettingsError

SYSLOG_PORTS = {"udp": 514, "tcp": 514, "tls": 6514}
WEBHOOK_PORTS = {"http": 80, "https": 443}
CHAT_SERVICES = ("slack", "teams", "discord", "googlechat")
_CHAT_PORTS = {
    f"{service}+{scheme}": port
    for service in CHAT_SERVICES
    for scheme, port in WEBHOOK_PORTS.items()
}
_PORTS = SYSLOG_PORTS | WEBHOOK_PORTS | _CHAT_PORTS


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
        typer.Option(
            metavar="URL",
            help="Also POST each alert here. Slack, Teams, Discord and Google Chat get a message.",
        ),
    ] = None
    syslog_ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Who signs for tls://.  [default: the system's list]"),
    ] = None
    syslog_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A client certificate for tls://, as PEM.")
    ] = None
    syslog_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its key, unless it is in the same file.")
    ] = None
    console_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where people open the console. Alerts link to it."),
    ] = None
    hide_names: Annotated[
        bool, typer.Option("--hide-names", help="Leave domains and host names out of alerts.")
    ] = False

    def __post_init__(self) -> None:
        self.receivers()
        self.console()
        if self.syslog_key and not self.syslog_cert:
            raise SettingsError("--syslog-key needs --syslog-cert")

    def syslog_urls(self) -> list[SplitResult]:
        """A path is a local socket, such as /dev/log. A bare host means UDP."""
        return [
            SplitResult("unix", "", text, "", "")
            if text.startswith("/")
            else _parse(text if "://" in text else f"udp://{text}", "--syslog", SYSLOG_PORTS)
            for text in map(str.strip, self.syslog or [])
        ]

    def webhook_urls(self) -> list[SplitResult]:
        schemes = WEBHOOK_PORTS | _CHAT_PORTS
        return [_parse(text.strip(), "--webhook", schemes) for text in self.webhook or []]

    def receivers(self) -> list[tuple[str, int]]:
        """The hosts and ports that alerts are sent to."""
        return [
            address_of(url) for url in (*self.syslog_urls(), *self.webhook_urls()) if url.netloc
        ]

    def console(self) -> str:
        """What a link begins with. Empty if alerts have none."""
        if not self.console_url:
            return ""
        url = _parse(self.console_url.strip(), "--console-url", WEBHOOK_PORTS)
        # The link that oddflow prints holds the token, which no alert may pass on.
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or _PORTS[url.scheme]


def _parse(text: str, option: str, ports: dict[str, int]) -> SplitResult:
    """No message here may quote the URL: a webhook's is often its password."""
    try:
        url = urlsplit(text)
        if url.scheme in ports and url.hostname and url.port != 0 and " " not in url.netloc:
            url.hostname.encode("idna")
            return url
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://HOST[:PORT]" for scheme in ports if "+" not in scheme)
    raise SettingsError(f"{option} must start like {forms}, with an IPv6 address in brackets")
