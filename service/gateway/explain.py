"""The routes that explain one flow: of an upload, of an incident, or a recent odd one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from oddflow.explanation import find_flow, head_explanation
from oddflow.models.reasons import Explainer
from oddflow.service.bus import UnavailableError
from oddflow.service.gateway.alerts import IncidentId
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.jobs import Backend, Capture
from oddflow.service.gateway.routing import CAPTURE_BODY, problems
from oddflow.service.gateway.schemas import Reason
from oddflow.service.gateway.uploads import CLIENT_LEFT, Chunk, in_thread, read_upload
from oddflow.service.http import RequestError
from oddflow.service.metrics import Metrics
from oddflow.traffic.heads import Heads

FlowId = Annotated[int, Query(ge=0, lt=1 << 53, description="From the flow's record.")]
Window = Annotated[int, Query(ge=0, lt=1 << 16, description="0 for the flow's first packets.")]


class MeasuredField(BaseModel):
    field: str
    start: int = Field(description="An offset into `bytes`. A time gap, say, has start = stop.")
    stop: int
    oddness: float = Field(description="Near 0 for a usual value.")


class Packet(BaseModel):
    packet: int = Field(description="Counted from 1.")
    sender: Literal["client", "server"] = Field(alias="from")
    length: int = Field(description="Of the IP packet on the wire.")
    bytes: str = Field(description="In hex, from the IP header on, as far as the model reads.")
    fields: list[MeasuredField] = Field(description="Oddest first.")


class Explanation(BaseModel):
    model: str | None = Field(
        description="Whose normal flows it was compared with. If null, as with the starter "
        "weights, there are no reasons and no fields."
    )
    reasons: list[Reason] = Field([], description="The least usual fields, whatever the verdict.")
    wireshark_filter: str
    head: list[Packet]


class Explanations:
    """By the model that is in use now."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._latest: tuple[str, Explainer] | None = None

    def of(self, head: Heads, capture: Iterable[Heads] = ()) -> Explanation:
        model, explainer = self._explainer() or (None, None)
        found = head_explanation(head, explainer, capture)
        return Explanation.model_validate({"model": model, **found})

    def _explainer(self) -> tuple[str, Explainer] | None:
        with suppress(UnavailableError):  # an incident's packets are shown during an outage too
            model = self._gateway.workers().newest.model
            if not self._latest or self._latest[0] != model:
                contents = self._gateway.monitor.archives.contents(model)
                neighbours = contents.neighbours if contents else None
                self._latest = (model, Explainer(neighbours)) if neighbours else None
        return self._latest


def _heads(gateway: Gateway, chunk: Chunk, client_left: Callable[[], bool]) -> Iterator[Heads]:
    """The heads that /score had, but not counted in the metrics a second time."""
    backend = Backend(gateway.bus, Metrics(gateway.bus), patience=0)
    options = replace(gateway.traffic, max_decompressed_bytes=gateway.limits.upload_bytes)
    for segment in Capture(backend, options).read(chunk):
        if client_left():
            raise RequestError(CLIENT_LEFT, "the client left")
        yield segment.heads


def explain_routes(gateway: Gateway) -> APIRouter:
    router, explanations, monitor = APIRouter(), Explanations(gateway), gateway.monitor

    @router.post(
        "/explain",
        responses=problems(400, 408, 413, 422, 429, 503),
        openapi_extra=CAPTURE_BODY,
    )
    async def explain_upload(
        request: Request,
        flow_id: FlowId,
        window: Window = 0,
        skip_damaged: Annotated[bool, Query(description="As it was for /score.")] = False,
    ) -> Explanation:
        """Explain a flow of a capture that was scored. Send the same files, in the same order."""
        with gateway.admitted():
            await run_in_threadpool(gateway.check_ready, None)
            files = await read_upload(request, gateway.limits.upload_bytes)

            def explain(client_left: Callable[[], bool]) -> Explanation:
                chunk = Chunk(files, final=True, skip_damaged=skip_damaged)
                head = find_flow(_heads(gateway, chunk, client_left), flow_id, window)
                return explanations.of(head, _heads(gateway, chunk, client_left))

            return await in_thread(gateway.threads, request, explain)

    @router.get("/explain/recent", responses=problems(404, 422, 503))
    def explain_recent_flow(flow_id: FlowId, window: Window = 0) -> Explanation:
        """Explain one of the flows that /recent/flows lists."""
        monitor.require()
        for flow in monitor.recent.oddest():
            if flow.head and (flow.record["flow_id"], flow.record["window"]) == (flow_id, window):
                return explanations.of(flow.head)
        raise RequestError(404, "this flow's packets are not kept, or no longer")

    @router.get("/explain/alerts/{id}", responses=problems(404, 422, 503))
    def explain_example(id: IncidentId, flow_id: FlowId, window: Window = 0) -> Explanation:
        """Explain one of an incident's example flows."""
        monitor.require()
        if head := monitor.incidents.example(id, flow_id, window):
            return explanations.of(head)
        raise RequestError(404, "this flow's packets are not kept, or no longer")

    return router
