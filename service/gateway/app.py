"""The gateway's routes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Request
from fastapi.responses import Response, StreamingResponse
from starlette.concurrency import run_in_threadpool

from oddflow.lines import JSON_LINES
from oddflow.service.bus.members import TapStatus, taps_on
from oddflow.service.gateway import schemas
from oddflow.service.gateway.alerts import alert_routes
from oddflow.service.gateway.console import console_routes
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.hunt import hunt_routes
from oddflow.service.gateway.jobs import Job
from oddflow.service.gateway.models import model_routes, threshold_routes
from oddflow.service.gateway.page import add_pages
from oddflow.service.gateway.routing import CAPTURE_BODY, problems
from oddflow.service.gateway.uploads import IN_MEMORY_BYTES, Chunk, in_thread, read_upload
from oddflow.service.http import (
    Listener,
    RequestError,
    base_app,
    serving,
    status_of,
)


@contextmanager
def answering(gateway: Gateway, listener: Listener) -> Iterator[None]:
    """Serve until the block ends. Then requests end, streams are flushed and alerts written."""
    with gateway.running(), serving(gateway_app(gateway), listener):
        yield
        gateway.drain()


def gateway_app(gateway: Gateway) -> FastAPI:
    app = base_app(gateway.metrics, gateway.workers)
    add_pages(app)
    _add_score(app, gateway)
    for routes in (hunt_routes, threshold_routes, alert_routes, model_routes, console_routes):
        app.include_router(routes(gateway))

    @app.get("/taps", responses=problems(503))
    def read_taps() -> list[TapStatus]:
        """The interfaces, pipes and folders that are being read now."""
        return taps_on(gateway.bus)

    @app.post("/monitor/takeover", status_code=204, responses=problems(503, 507))
    def take_over() -> None:
        """Make this gateway the monitor, with the history, rules and baseline of its own folder.

        The model and the thresholds in use stay. The monitor so far stands by from then on.
        """
        gateway.monitor.take_over()

    return app


def _add_score(app: FastAPI, gateway: Gateway) -> None:
    @app.post(
        "/score",
        response_model=schemas.Scored,
        responses=problems(400, 408, 409, 413, 422, 429, 503),
        openapi_extra=CAPTURE_BODY,
    )
    async def score(
        request: Request,
        stream: Annotated[
            str | None,
            Query(min_length=1, max_length=128, description="Makes the body one chunk of this."),
        ] = None,
        seq: Annotated[int | None, Query(ge=0, description="The chunk's number, from 0.")] = None,
        final: Annotated[bool, Query(description="This chunk ends the stream.")] = False,
        ends_file: Annotated[
            str | None,
            Query(
                max_length=4096,
                description="This chunk ends the file of this name, so the next one is read "
                "even if this one is cut off.",
            ),
        ] = None,
        false_alarm_rate: Annotated[
            float | None, Query(gt=0, lt=1, description="For this request alone.")
        ] = None,
        alerts: Annotated[
            bool,
            Query(
                description="Whether the odd flows that a stream's client never gets become "
                "alerts. The first chunk decides."
            ),
        ] = True,
        skip_damaged: Annotated[
            bool,
            Query(
                description="A file that is no capture, or is damaged, costs only the rest of "
                "that file, and the summary notes it."
            ),
        ] = False,
    ) -> Response:
        """Score a capture: pcap or pcapng, plain or compressed, raw or multipart.

        To send one in chunks, cut it anywhere. Give each chunk the same `stream` and the next
        `seq`, from 0, and the last one `final=true`. Each reply has the flows that are ready by
        then. After a timeout, 429 or 503, send the same chunk again.
        """
        started, status = time.monotonic(), 200
        try:
            if stream is None and seq is not None:
                raise RequestError(422, "seq needs stream")
            with gateway.admitted():
                await run_in_threadpool(gateway.check_ready, stream)
                files = await read_upload(request, gateway.limits.upload_bytes)
                ends = final or stream is None
                chunk = Chunk(files, ends, seq, ends_file, false_alarm_rate, alerts, skip_damaged)
                work = partial(gateway.score, stream, chunk)
                return _reply(request, await in_thread(gateway.threads, request, work))
        except Exception as error:
            status = status_of(error)
            raise
        finally:
            gateway.metrics.requests.labels(status).observe(time.monotonic() - started)

    @app.delete("/score", status_code=204, responses=problems(422))
    def discard_stream(stream: str) -> None:
        """Drop a stream and its open flows, without results or alerts."""
        gateway.streams.discard(stream)


def _reply(request: Request, job: Job) -> Response:
    if JSON_LINES in request.headers.get("accept", ""):
        parts, kind = job.as_lines(), JSON_LINES
    else:
        parts, kind = job.as_json(), "application/json"
    if job.size < IN_MEMORY_BYTES:
        return Response(b"".join(parts), media_type=kind)
    return StreamingResponse(parts, media_type=kind)
