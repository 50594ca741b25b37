"""The gateway's routes."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from oddflow.lines import JSON_LINES
from oddflow.models.results import DETECTORS
from oddflow.service.gateway import schemas
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.jobs import Job
from oddflow.service.gateway.spool import IN_MEMORY_BYTES
from oddflow.service.gateway.uploads import Chunk, limited_body, read_upload
from oddflow.service.web import (
    Listener,
    Problem,
    RequestError,
    base_app,
    first_fault,
    serving,
    status_of,
)

LARGEST_JSON_BYTES = 1 << 16

_BINARY = {"type": "string", "format": "binary"}
_CAPTURE_BODY = {
    "application/octet-stream": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
}
_PROBLEMS = {
    400: "The body is not a capture.",
    408: "The body stopped arriving.",
    409: "The chunk does not fit its stream.",
    413: "The capture is past a limit.",
    422: "A value is not valid.",
    429: "The gateway is busy. Try again after Retry-After seconds.",
    503: "No worker is ready, or the bus is away.",
}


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

    @app.get("/model", responses=_problems(503))
    def read_model() -> schemas.ModelInUse:
        """The model in use, and the workers that run it."""
        fleet = gateway.fleet()
        workers = [worker.model_dump() for worker in fleet.workers]
        return schemas.ModelInUse.model_validate(
            {**fleet.newest.card, "device": fleet.newest.device, "workers": workers}
        )

    return app


def _add_score(app: FastAPI, gateway: Gateway) -> None:
    @app.post(
        "/score",
        response_model=schemas.Scored,
        responses=_problems(*_PROBLEMS),
        openapi_extra=_body(_CAPTURE_BODY),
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
    ) -> Response:
        """Score a capture: pcap or pcapng, plain, gzip or zstd, raw or multipart."""
        started, status = time.monotonic(), 200
        try:
            if stream is None and seq is not None:
                raise RequestError(422, "seq needs stream")
            with gateway.admitted():
                await run_in_threadpool(gateway.check_ready, stream)
                files = await read_upload(request, gateway.limits.upload_bytes)
                chunk = Chunk(files, final or stream is None, seq, ends_file, false_alarm_rate)
                return _reply(request, await _score(gateway, request, stream, chunk))
        except Exception as error:
            status = status_of(error)
            raise
        finally:
            gateway.metrics.requests.labels(status).observe(time.monotonic() - started)

    @app.delete("/score", status_code=204, responses=_problems(422))
    def discard_stream(stream: str) -> None:
        """Drop a stream and its open flows, without results or alerts."""
        gateway.streams.discard(stream)


async def _score(gateway: Gateway, request: Request, stream: str | None, chunk: Chunk) -> Job:
    left = threading.Event()
    # After the body, the only message that can come is the disconnect.
    watch = asyncio.ensure_future(request.receive())
    watch.add_done_callback(lambda _: left.set())
    try:
        work = gateway.threads.submit(gateway.score, stream, chunk, left.is_set)
        return await asyncio.wrap_future(work)
    finally:
        watch.cancel()


def _reply(request: Request, job: Job) -> Response:
    if JSON_LINES in request.headers.get("accept", ""):
        parts, kind = job.as_lines(), JSON_LINES
    else:
        parts, kind = job.as_json(), "application/json"
    if job.size < IN_MEMORY_BYTES:
        return Response(b"".join(parts), media_type=kind)
    return StreamingResponse(parts, media_type=kind)


def _add_thresholds(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/thresholds", responses=_problems(503))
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
        responses=_problems(422, 503),
        openapi_extra=_body(
            {"application/json": {"schema": schemas.ThresholdsChange.model_json_schema()}}
        ),
    )
    async def set_thresholds(request: Request) -> schemas.ThresholdsInUse:
        """Set a rate, or raw thresholds, for every worker. This outlasts a restart."""
        # Read here, so that the size is limited and `curl -d` needs no Content-Type.
        body = b"".join([part async for part in limited_body(request, LARGEST_JSON_BYTES)])
        try:
            text = body.decode("utf-8-sig", errors="replace")
            wanted = schemas.ThresholdsChange.model_validate_json(text)
        except ValidationError as error:
            raise RequestError(422, first_fault(error.errors())) from None
        return await run_in_threadpool(change, wanted)

    @app.delete("/thresholds", responses=_problems(503))
    def reset_thresholds() -> schemas.ThresholdsInUse:
        """Go back to the rate in the workers' settings."""
        gateway.thresholds.set(None, {}, gateway.fleet().newest.model)
        return read_thresholds()


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _PROBLEMS[status]} for status in statuses}


def _body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}
