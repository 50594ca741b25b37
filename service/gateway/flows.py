"""The route that searches the flow log."""

import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import orjson
import polars as pl
from fastapi import APIRouter, Query
from fastapi.responses import Response
from pydantic import BaseModel, Field

from oddflow.addresses import subnet
from oddflow.flow_json import flow_dicts
from oddflow.models.results import DETECTORS
from oddflow.output import SCORE_DECIMALS
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import problems
from oddflow.service.http import RequestError
from oddflow.service.monitor.flow_log.search import MAX_EXACT_COUNT, Filter, search
from oddflow.service.monitor.terms import domain, instant_ns
from oddflow.settings import SettingsError

MAX_FLOWS = 100_000
_TIME = "an ISO 8601 time, or a length of time ago, such as 24h."
_UNTIL_A_RECORD = "Null until the flow's first record has come."

T = TypeVar("T")


class FlowSearch(BaseModel, extra="forbid"):
    ip: str = Field(default="", max_length=100, description="An address or subnet, at either end.")
    peer: str = Field(default="", max_length=100, description="The same, at the other end.")
    name: str = Field(default="", max_length=300, description="A domain and all below it.")
    port: int | None = Field(default=None, ge=0, le=65535, description="At either end.")
    since: str = Field(default="", max_length=100, description=f"Had a packet from {_TIME}")
    until: str = Field(default="", max_length=100, description=f"Had begun by {_TIME}")
    limit: int = Field(default=100, ge=0, le=MAX_FLOWS)
    offset: int = Field(default=0, ge=0, le=MAX_FLOWS)

    def filter(self, now: float) -> Filter:
        return Filter(
            ip=self._parsed("ip", subnet),
            peer=self._parsed("peer", subnet),
            name=self._parsed("name", domain),
            port=self.port,
            since_ns=self._parsed("since", lambda text: instant_ns(text, now)),
            until_ns=self._parsed("until", lambda text: instant_ns(text, now)),
        )

    def _parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        text = getattr(self, name)
        try:
            return parse(text) if text.strip() else None
        except SettingsError as error:
            raise RequestError(422, f"{name}: {error}") from None


class LoggedFlow(BaseModel, extra="allow"):
    """The fields of `oddflow flows --json`, and the scores of the flow's head."""

    timestamp: str = Field(description="Of the first packet.")
    proto: str
    src_ip: str
    dest_ip: str
    flow_id: int
    app_proto: str | None
    name: str | None
    duration: float | None = Field(description=_UNTIL_A_RECORD)
    bytes_toserver: int | None = Field(description=_UNTIL_A_RECORD)
    bytes_toclient: int | None = Field(description=_UNTIL_A_RECORD)
    score: float | None = Field(description="Null for a flow of a log, or one that was shed.")
    anomalous: bool | None
    scores: dict[str, float | None]
    ja4: str | None
    sensor: str | None


class Flows(BaseModel):
    flows: list[LoggedFlow]
    total: int = Field(
        description=f"How many match, on all pages. Above {MAX_EXACT_COUNT:,}, a flow that lies "
        "in several files counts in each."
    )


def flow_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/flows", response_model=Flows, responses=problems(422, 503))
    def search_flows(wanted: Annotated[FlowSearch, Query()]) -> Response:
        """Search the flow log. The latest flow to begin comes first."""
        gateway.monitor.require()
        tests = wanted.filter(time.time())
        flows, total = gateway.monitor.flow_log.read(
            lambda segments: search(segments, tests, wanted.limit, wanted.offset)
        )
        body = orjson.dumps({"flows": _dicts(flows), "total": total})
        return Response(body, media_type="application/json")

    return router


def _dicts(flows: pl.DataFrame) -> list[dict[str, Any]]:
    if flows.is_empty():
        return []
    flows = flows.with_columns(
        pl.col("score", *DETECTORS).cast(pl.Float64).round(SCORE_DECIMALS),
        end_ns=pl.when(pl.col("part").is_not_null()).then("end_ns"),  # a head has no duration
    )
    more = flows.select("score", "anomalous", pl.struct(DETECTORS).alias("scores"), "sensor")
    return [flow | rest for flow, rest in zip(flow_dicts(flows), more.to_dicts(), strict=True)]
