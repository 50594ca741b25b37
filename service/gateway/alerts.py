"""The routes for incidents and suppressions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from oddflow.dissection import pcap_of
from oddflow.output import Record
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import json_body, problems, read_json
from oddflow.service.http import RequestError
from oddflow.service.monitor.alerts import schemas
from oddflow.service.monitor.alerts.desk import AlertDesk
from oddflow.service.monitor.alerts.search import Search
from oddflow.settings import SettingsError

PCAP = "application/vnd.tcpdump.pcap"
_PCAP_REPLY = {"content": {PCAP: {"schema": {"type": "string", "format": "binary"}}}}

IncidentId = Annotated[int, Path(ge=0, le=2**53 - 1)]


def alert_routes(gateway: Gateway) -> APIRouter:
    def desk() -> AlertDesk:
        gateway.monitor.require()
        return gateway.monitor.desk

    router = APIRouter()
    _add_incidents(router, desk)
    _add_suppressions(router, desk)
    return router


def _add_incidents(router: APIRouter, desk: Callable[[], AlertDesk]) -> None:
    @router.get("/alerts", responses=problems(422, 503))
    def search_incidents(search: Annotated[Search, Query()]) -> schemas.Incidents:
        """Every incident, whether or not it was sent as an alert."""
        with _refused_with(422):
            return schemas.Incidents.model_validate(desk().search(search))

    @router.get("/alerts/{id}", responses=problems(404, 422, 503))
    def read_incident(id: IncidentId) -> schemas.IncidentReply:
        """One incident. An alert has its ID in `alert.metadata.incident`."""
        return _found(desk().incident(id))

    @router.get(
        "/alerts/{id}/pcap",
        response_class=Response,
        responses={200: _PCAP_REPLY, **problems(404, 422, 503)},
    )
    def download_packets(id: IncidentId) -> Response:
        """The first packets of the incident's examples, payloads included."""
        if not len(heads := desk().packets(id)):
            raise RequestError(404, "no packets are kept for an incident with this ID")
        headers = {"Content-Disposition": f'attachment; filename="oddflow-{id}.pcap"'}
        return Response(pcap_of(heads), media_type=PCAP, headers=headers)

    @router.put(
        "/alerts/{id}/verdict",
        responses=problems(404, 408, 413, 422, 503),
        openapi_extra=json_body(schemas.VerdictChange),
    )
    async def set_verdict(id: IncidentId, request: Request) -> schemas.IncidentReply:
        """Normal stops its alerts and feeds the next training. Confirmed keeps it out of that."""
        change = await read_json(request, schemas.VerdictChange)
        return _found(await run_in_threadpool(desk().set_verdict, id, change.verdict))


def _add_suppressions(router: APIRouter, desk: Callable[[], AlertDesk]) -> None:
    @router.get("/suppressions", responses=problems(503))
    def list_suppressions() -> schemas.Suppressions:
        """The rules in effect, from the file and from this API."""
        return schemas.Suppressions.model_validate(desk().suppressions())

    @router.post(
        "/suppressions",
        status_code=201,
        responses=problems(408, 413, 422, 503),
        openapi_extra=json_body(schemas.NewSuppression),
    )
    async def add_suppression(request: Request) -> schemas.Suppression:
        """The rule is in effect at once, and outlasts a restart."""
        wanted = await read_json(request, schemas.NewSuppression)
        with _refused_with(422):
            rule = await run_in_threadpool(desk().suppress, wanted.model_dump())
        return schemas.Suppression.model_validate(rule)

    @router.delete("/suppressions/{id}", status_code=204, responses=problems(404, 409, 422, 503))
    def delete_suppression(id: str) -> None:
        """A rule from the file is deleted by editing the file."""
        with _refused_with(409):
            if not desk().unsuppress(id):
                raise RequestError(404, "there is no rule with this ID")


def _found(incident: Record | None) -> schemas.IncidentReply:
    if incident is None:
        raise RequestError(404, "there is no incident with this ID")
    return schemas.IncidentReply.model_validate(incident)


@contextmanager
def _refused_with(status: int) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise RequestError(status, str(error)) from None
