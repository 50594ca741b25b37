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
from oddflow.models.results import DETECTORS
from oddflow.service.bus.taps import TapStatus, taps_on
from oddflow.service.gateway import schemas
from oddflow.service.gateway.alerts import alert_routes
from oddflow.service.gateway.console import console_routes
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.jobs import Job
from oddflow.service.gateway.models import model_routes
from oddflow.service.gateway.routing import CAPTURE_BODY, json_body, problems, read_json
from oddflow.service.gateway.spool import IN_MEMORY_BYTES
from oddflow.service.gateway.uploads import Chunk, in_thread, read_upload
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
    app = base_app(gateway.metrics, gateway.fleet)
    _add_score(app, gateway)
    _add_thresholds(app, gateway)
    for routes in (alert_routes, model_routes, console_routes):
        app.include_router(routes(gateway))

    @app.get("/taps", responses=problems(503))
    def read_taps() -> list[TapStatus]:
        """The interfaces, pipes and folders that are being read now."""
        return taps_on(gateway.bus)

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
    ) -> Response:
        """Score a capture: pcap or pcapng, plain, gzip or zstd, raw or multipart."""
        started, status = time.monotonic(), 200
        try:
            if stream is None and seq is not None:
                raise RequestError(422, "seq needs stream")
            with gateway.admitted():
                await run_in_threadpool(gateway.check_ready, stream)
                files = await read_upload(request, gateway.limits.upload_bytes)
                ends = final or stream is None
                chunk = Chunk(files, ends, seq, ends_file, false_alarm_rate, alerts)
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


def _add_thresholds(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/thresholds", responses=problems(503))
    def read_thresholds() -> schemas.ThresholdsInUse:
        """What flows are judged by."""
        worker = gateway.fleet().newest
        used = gateway.thresholds.sync().apply(worker.model, worker.false_alarm_rate)
        return schemas.ThresholdsInUse(
            false_alarm_rate=used.false_alarm_rate, thresholds=dict(used.raw)
        )

    def change(wanted: schemas.ThresholdsChange) -> schemas.ThresholdsInUse:
        worker = gateway.fleet().newest
        raw = wanted.thresholds or {}
        names = ["score", *(name for name in DETECTORS if name in worker.card["detectors"])]
        if unknown := sorted(raw.keys() - names):
            known = ", ".join(names)
            raise RequestError(422, f"this model has no {unknown[0]!r}; it has {known}")
        rate = wanted.false_alarm_rate or gateway.thresholds.sync().false_alarm_rate
        gateway.thresholds.set(rate, raw, worker.model)
        return read_thresholds()

    @app.put(
        "/thresholds",
        responses=problems(422, 503),
        openapi_extra=json_body(schemas.ThresholdsChange),
    )
    async def set_thresholds(request: Request) -> schemas.ThresholdsInUse:
        """Set a rate, or raw thresholds, for every worker. This outlasts a restart."""
        wanted = await read_json(request, schemas.ThresholdsChange)
        return await run_in_threadpool(change, wanted)

    @app.delete("/thresholds", responses=problems(503))
    def reset_thresholds() -> schemas.ThresholdsInUse:
        """Go back to the rate in the workers' settings."""
        gateway.thresholds.set(None, {}, gateway.fleet().newest.model)
        return read_thresholds()
