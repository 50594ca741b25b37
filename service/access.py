"""Who may call a role over HTTP."""

from __future__ import annotations

import hmac
import ipaddress
from hashlib import sha256
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

PROBES = ("/healthz", "/readyz")


def is_loopback(host: str) -> bool:
    """By its spelling alone: a name that merely resolves to 127.0.0.1 may be anyone's."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """With a token, callers must show it. Without one, web pages from elsewhere are kept out."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._digest = sha256(token.encode()).digest() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if self._digest is None:
                refusal = _check_browser(headers)
            elif scope["path"] not in PROBES:
                refusal = _check_token(headers, self._digest)
        await (refusal or self._app)(scope, receive, send)


def _check_token(headers: Headers, digest: bytes) -> Response | None:
    scheme, _, shown = headers.get("authorization", "").partition(" ")
    # Digests have one length, so the comparison does not give away the token's either.
    matches = hmac.compare_digest(sha256(shown.strip().encode("latin-1")).digest(), digest)
    if matches and scheme.lower() == "bearer":
        return None
    detail = "send the service's token as 'Authorization: Bearer TOKEN'"
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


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
