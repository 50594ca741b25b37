"""Who may call a role over HTTP, and what a browser may do with its replies."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oddflow.files import PRIVATE, replace_file
from oddflow.service.state import unless_full
from oddflow.settings import SettingsError, clean_token

TOKEN_BYTES = 24
PROBES = ("/healthz", "/readyz")
# A token that oddflow made is not asked for here. It is for /hunt, whose answer to a made-up
# capture would tell whom each host on the tap has talked to.
OPEN_ON_LOOPBACK = ("/score", "/metrics")
# These hold no data. The pages ask for the token, and send it as a header.
PAGES = re.compile(r"/|/docs|/static/[a-z-]+\.[a-z]+")
_ADMITTED = "admitted"
_NO_TOKEN = "The token is missing or wrong."
_NOT_LOCAL = "The Host is not loopback, or the Origin is another site."
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
BROWSER_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def is_loopback(host: str) -> bool:
    """By its spelling alone: a name that merely resolves to 127.0.0.1 may be anyone's."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Tokens:
    """The token that the operator gave or, failing that, the one in the state folder.

    A folder gets its token before it gets a tap's traffic, and asks for it from then on, with or
    without a tap. Other users of the machine can reach loopback, but cannot read the folder.
    """

    def __init__(self, given: str | None) -> None:
        self.given = given
        self._stored: str | None = None
        self._file: Path | None = None
        self._announce: Callable[[str, Path], None] = lambda *_: None
        self._lock = threading.Lock()

    def keep_in(self, state: Path, announce: Callable[[str, Path], None]) -> None:
        """`announce` is told when the folder's token comes into use."""
        self._file, self._announce = state / "token", announce
        self._load(make=False)

    def make(self) -> None:
        """Even beside a given token, so that a later start without one opens nothing."""
        self._load(make=True)

    def current(self) -> str | None:
        """Another gateway on the folder may have made one since the last call."""
        return self.given or self._load(make=False)

    def _load(self, make: bool) -> str | None:
        with self._lock:
            if self._stored or self._file is None:
                return self._stored
            if not make and not self._file.exists():
                return None
            token = _read_token(self._file) or secrets.token_hex(TOKEN_BYTES)
            with unless_full():  # even if it was there, as an editor leaves it open to others
                replace_file(self._file, token.encode(), PRIVATE)
            self._stored = token
            if not self.given:
                self._announce(token, self._file)
            return token

    def needed_for(self, path: str) -> bool:
        if path in PROBES or PAGES.fullmatch(path):
            return False
        return bool(self.given or (path not in OPEN_ON_LOOPBACK and self.current()))


class Guard:
    """Asks for the token where it is needed. Elsewhere, it keeps out pages from other sites."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(BROWSER_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path, token = Headers(scope=scope), scope["path"], self._tokens.current()
        if path in PROBES or PAGES.fullmatch(path):
            return None if token else _check_browser(headers)
        if not (token and _shows(headers, token)):
            if self._tokens.needed_for(path):
                source = "" if self._tokens.given else "; it is in the state folder's file 'token'"
                detail = f"send the service's token as 'Authorization: Bearer TOKEN'{source}"
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
            if refusal := _check_browser(headers):
                return refusal
        scope["state"][_ADMITTED] = True
        return None


def is_admitted(scope: Mapping[str, Any]) -> bool:
    """Whether the Guard has let this request into the API. Pages and probes are for anyone."""
    return _ADMITTED in scope["state"]


def describe_guard(openapi: dict[str, Any], tokens: Tokens) -> dict[str, Any]:
    """Adds what the Guard asks and answers, which no route knows of."""
    openapi = deepcopy(openapi)
    source = "ODDFLOW_TOKEN, or else the file `token` in the state folder."
    scheme = {"type": "http", "scheme": "bearer", "description": source}
    openapi["components"]["securitySchemes"] = {"token": scheme}
    problem = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path, operations in openapi["paths"].items():
        for operation in operations.values():
            replies = operation["responses"]
            if tokens.needed_for(path):
                operation["security"] = [{"token": []}]
                replies["401"] = {"description": _NO_TOKEN, "content": problem}
            elif path in PROBES and tokens.current():
                operation["security"] = []
            else:
                operation["security"] = [{}, {"token": []}] if tokens.current() else []
                replies["403"] = {"description": _NOT_LOCAL, "content": problem}
    return openapi


def _read_token(file: Path) -> str | None:
    """In a folder that others can write to, a file of theirs is no secret."""
    try:
        if os.name == "posix" and file.lstat().st_uid not in (0, os.geteuid()):
            return None
        return clean_token(file.read_text("utf-8-sig", "replace"))
    except FileNotFoundError:
        return None
    except SettingsError as error:
        raise SettingsError(f"{file}: {error}") from None


def _shows(headers: Headers, token: str) -> bool:
    scheme, _, shown = headers.get("authorization", "").partition(" ")
    # Digests have one length, so the comparison does not give away the token's either.
    ours, theirs = (sha256(text.encode("latin-1")).digest() for text in (token, shown.strip()))
    return hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"


def _check_browser(headers: Headers) -> Response | None:
    """Host stops DNS rebinding, and Origin stops a form or script on another site."""
    host = headers.get("host", "")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        detail = "without a token, the service answers only to localhost or a loopback address"
    elif headers.get("origin", f"http://{host}").lower() != f"http://{host}".lower():
        detail = "without a token, the service does not answer pages from other sites"
    else:
        return None
    return JSONResponse({"detail": detail}, 403)
