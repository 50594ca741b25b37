"""The routes for incidents and suppressions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from oddflow.dissection import pcap_of
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import json_body, problems, read_json
from oddflow.service.http import RequestError
from oddflow.service.monitor import schemas
from oddflow.service.monitor.incidents import IncidentManager
from oddflow.service.monitor.search import MAX_ID, Search
from oddflow.service.monitor.suppressions import InFileError
from oddflow.settings import SettingsError

PCAP = "application/vnd.tcpdump.pcap"
_PCAP_REPLY = {"content": {PCAP: {"schema": {"type": "string", "format": "binary"}}}}

IncidentId = Annotated[int, Path(ge=0, le=MAX_ID)]


def alert_routes(gateway: Gateway) -> APIRouter:
    def manager() -> IncidentManager:
        gateway.monitor.require()
        return gateway.monitor.incidents

    router = APIRouter()
    _add_incidents(router, manager)
    _add_suppressions(router, manager)
    return router


def _add_incidents(router: APIRouter, manager: Callable[[], IncidentManager]) -> None:
    @router.get("/alerts", responses=problems(422, 503))
    def search_incidents(search: Annotated[Search, Query()]) -> schemas.Incidents:
        """Every incident, whether or not it was sent as an alert."""
        with _refusals():
            return manager().search(search)

    @router.get("/alerts/{id}", responses=problems(404, 422, 503))
    def read_incident(id: IncidentId) -> schemas.IncidentReply:
        """One incident. An alert has its ID in `alert.metadata.incident`."""
        return _found(manager().incident(id))

    @router.get(
        "/alerts/{id}/pcap",
        response_class=Response,
        responses={200: _PCAP_REPLY, **problems(404, 422, 503)},
    )
    def download_packets(id: IncidentId) -> Response:
        """The first packets of the incident's examples, with well-known credentials masked."""
        if not len(heads := manager().packets(id)):
            raise RequestError(404, "no packets are kept for an incident with this ID")
        headers = {"Content-Disposition": f'attachment; filename="oddflow-{id}.pcap"'}
        return Response(pcap_of(heads), media_type=PCAP, headers=headers)

    @router.put(
        "/alerts/{id}/verdict",
        responses=problems(404, 408, 413, 422, 503, 507),
        openapi_extra=json_body(schemas.VerdictChange),
    )
    async def set_verdict(id: IncidentId, request: Request) -> schemas.IncidentReply:
        """Normal stops its alerts and feeds the next training. Confirmed keeps it out of that."""
        change = await read_json(request, schemas.VerdictChange)
        return _found(await run_in_threadpool(manager().set_verdict, id, change.verdict))


def _add_suppressions(router: APIRouter, manager: Callable[[], IncidentManager]) -> None:
    @router.get("/suppressions", responses=problems(503))
    def list_suppressions() -> schemas.SuppressionList:
        """The rules in effect, from the file and from this API."""
        return manager().suppressions()

    @router.post(
        "/suppressions",
        status_code=201,
        responses=problems(408, 409, 413, 422, 503, 507),
        openapi_extra=json_body(schemas.NewSuppression),
    )
    async def add_suppression(request: Request) -> schemas.Suppression:
        """The rule is in effect at once. It replaces one that silences the same."""
        wanted = await read_json(request, schemas.NewSuppression)
        with _refusals():
            return await run_in_threadpool(manager().suppress, wanted.model_dump())

    @router.post(
        "/suppressions/preview",
        responses=problems(408, 413, 422, 503),
        openapi_extra=json_body(schemas.NewSuppression),
    )
    async def preview_suppression(request: Request) -> schemas.Preview:
        """The incidents that a rule would cover. It is not added."""
        wanted = await read_json(request, schemas.NewSuppression)
        with _refusals():
            return await run_in_threadpool(manager().preview, wanted.model_dump())

    @router.delete(
        "/suppressions/{id}", status_code=204, responses=problems(404, 409, 422, 503, 507)
    )
    def delete_suppression(id: str) -> None:
        """A rule from the file is deleted by editing the file."""
        with _refusals():
            if not manager().unsuppress(id):
                raise RequestError(404, "there is no rule with this ID")


def _found(incident: schemas.IncidentReply | None) -> schemas.IncidentReply:
    if incident is None:
        raise RequestError(404, "there is no incident with this ID")
    return incident


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except InFileError as error:
        raise RequestError(409, str(error)) from None
    except SettingsError as error:
        raise RequestError(422, str(error)) from None
