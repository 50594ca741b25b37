"""Who may call a role over HTTP, and what a browser may do with its replies."""

from __future__ import annotations

import hmac
import ipaddress
import re
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PROBES = ("/healthz", "/readyz")
# These hold no data. The pages ask for the token, and send it as a header.
PAGES = re.compile(r"/|/docs|/static/[a-z-]+\.[a-z]+")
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


class Guard:
    """With a token, callers must show it. Without one, web pages from elsewhere are kept out."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._digest = sha256(token.encode()).digest() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(BROWSER_HEADERS)
            await send(message)

        refusal = None
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if self._digest is None:
                refusal = _check_browser(headers)
            elif scope["path"] not in PROBES and not PAGES.fullmatch(scope["path"]):
                refusal = _check_token(headers, self._digest)
        await (refusal or self._app)(scope, receive, send_with_headers)


def describe_guard(openapi: dict[str, Any], has_token: bool) -> dict[str, Any]:
    """Adds what the Guard asks and answers, which no route knows of."""
    scheme = {"type": "http", "scheme": "bearer", "description": "The service's ODDFLOW_TOKEN."}
    openapi["components"]["securitySchemes"] = {"token": scheme}
    status, cause = "403", "The Host is not loopback, or the Origin is another site."
    if has_token:
        status, cause = "401", "The token is missing or wrong."
    problem = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path, operations in openapi["paths"].items():
        for operation in operations.values():
            operation["security"] = [{"token": []}] if has_token and path not in PROBES else []
            if operation["security"] or not has_token:
                operation["responses"][status] = {"description": cause, "content": problem}
    return openapi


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
