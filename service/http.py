"""The HTTP server that every role has: probes, metrics and errors."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from oddflow.errors import CaptureError, LimitError, OddflowError
from oddflow.service.access import Guard, Tokens, describe_guard, is_loopback
from oddflow.service.bus import OverloadError, UnavailableError
from oddflow.service.connections import MAX_CONNECTIONS, MAX_HEADER_BYTES, BoundedConnection
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import LASTING_BUG_SECONDS, bugs, log
from oddflow.service.state import DISK_FULL
from oddflow.settings import SettingsError, clean_token
from oddflow.tokens import link_token, unlink_token

RETRY_AFTER_SECONDS = 1
# After this long, a shutdown drops the connections that are still open.
SHUTDOWN_SECONDS = 8


class RequestError(OddflowError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES = {
    CaptureError: 400,
    LimitError: 413,
    OverloadError: 429,
    UnavailableError: 503,
}


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: str


@dataclass(frozen=True)
class Listener:
    """A bound port. It refuses connections until a server runs on it."""

    socket: socket.socket
    tokens: Tokens

    @staticmethod
    def bind(host: str, port: int, token: str | None) -> Listener:
        host, token = host.strip("[] "), clean_token(token)
        if not token and not is_loopback(host):
            raise SettingsError(f"listening on {host} needs a token: set ODDFLOW_TOKEN")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            # asyncio turns Nagle's algorithm off only if the protocol is named.
            bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind((host, port))
        except OSError as error:
            raise SettingsError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        return Listener(bound, Tokens(token))

    def guard(self, state: Path) -> None:
        """Unless a token was given, ask for this folder's as soon as it has one."""

        def announce(token: str, file: Path) -> None:
            link_token(self.port, file)
            log.info("the console is at %s/#token=%s", self.url, quote(token, safe=""))

        self.tokens.keep_in(state, announce)

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[1])

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return 507
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def first_fault(errors: Sequence[Mapping[str, Any]]) -> str:
    """Pydantic's findings in one line, like every other error."""
    place = ".".join(map(str, errors[0]["loc"])) or "body"
    return f"{place}: {errors[0]['msg']}"


async def refuse_unknown_parameters(request: Request) -> None:
    """A mistyped filter that was ignored would give a wrong answer that looks right."""
    if not request.query_params:
        return
    declared = {field.alias for field in get_flat_params(request.scope["route"].dependant)}
    known = sorted(declared.difference(request.path_params))
    for name in request.query_params:
        if name not in known:
            hint = f"this route takes {', '.join(known) or 'none'}"
            raise HTTPException(422, f"unknown parameter {name[:100]!r}: {hint}")


def base_app(metrics: Metrics, check_ready: Callable[[], object]) -> FastAPI:
    """`check_ready` raises UnavailableError while the role cannot work."""
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(
        title="oddflow",
        version=version("oddflow"),
        docs_url=None,
        redoc_url=None,
        openapi_url=None,
        dependencies=[Depends(refuse_unknown_parameters)],
    )

    @app.exception_handler(OddflowError)
    @app.exception_handler(OSError)
    async def refuse(_: Request, error: Exception) -> Response:
        status = status_of(error)
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
        detail = error.strerror if isinstance(error, OSError) else str(error)
        return JSONResponse({"detail": detail}, status, headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_values(_: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": first_fault(error.errors())}, 422)

    @app.get("/openapi.json", include_in_schema=False)
    def describe() -> Response:
        return JSONResponse(app.openapi())

    @app.get("/healthz", responses={503: {"model": Problem}})
    async def healthz() -> Health:
        """The process is alive, and no background task has kept failing for a minute."""
        bugs.check(LASTING_BUG_SECONDS)
        return Health(status="ok")

    @app.get("/readyz", responses={503: {"model": Problem}})
    def readyz() -> Health:
        """The bus answers, a warm worker is on it, and no background task is failing."""
        bugs.check()
        try:
            check_ready()
        except UnavailableError:
            # Anyone may ask, so the reply does not say where Redis is.
            raise UnavailableError("no scoring worker can be reached") from None
        return Health(status="ready")

    @app.get("/metrics", response_class=PlainTextResponse)
    def read_metrics() -> Response:
        """This process's metrics, for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


@contextmanager
def serving(app: FastAPI, listener: Listener) -> Iterator[None]:
    """Answer in a thread, which leaves signals to the role, until the block ends."""
    describe_routes = app.openapi
    app.openapi = lambda: describe_guard(describe_routes(), listener.tokens)  # type: ignore[method-assign]
    config = uvicorn.Config(
        Guard(app, listener.tokens),
        http=BoundedConnection,
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        backlog=MAX_CONNECTIONS // 2,  # so many are accepted before any is counted
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    # Anyone can make uvicorn warn, once for each request that is not valid.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    server = uvicorn.Server(config)
    listener.socket.listen()
    thread = threading.Thread(target=server.run, args=[[listener.socket]], name="http", daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise RuntimeError("the HTTP server did not start")
        time.sleep(0.005)
    log.info("listening on %s", listener.url)
    try:
        yield
    finally:
        unlink_token(listener.port)
        server.should_exit = True
        thread.join()
