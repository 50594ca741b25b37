"""The console's page, and the routes that only it needs."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.explain import explain_routes
from oddflow.service.gateway.flows import flow_routes
from oddflow.service.gateway.hosts import host_routes
from oddflow.service.gateway.routing import problems
from oddflow.service.gateway.schemas import Flow
from oddflow.service.monitor.recent import MAX_ODDEST, RATES, SLOT_SECONDS


class Series(BaseModel):
    """A value for each slot, oldest first. The last slot is still filling."""

    start: int = Field(description="Unix time. Flows count when they are scored.")
    slot_seconds: int
    flows: list[int]
    judged: list[int] = Field(description="Flows that got a verdict.")
    anomalous: list[int]


class Flagged(BaseModel):
    false_alarm_rate: float
    flows: int


class Recent(BaseModel):
    series: Series
    model: str = Field(description="The model that scored the latest flows.")
    judged: int = Field(description="The last hour's flows that this model gave a verdict.")
    would_flag: list[Flagged] = Field(description="Of those flows, from the highest rate on.")


class RecentFlow(Flow):
    has_packets: bool
    false_alarm_rate: float | None = Field(description="The rate by which it was judged.")


class Oddest(BaseModel):
    model: str = Field(description="The model that scored them.")
    flows: list[RecentFlow]


def console_routes(gateway: Gateway) -> APIRouter:
    router, monitor = APIRouter(), gateway.monitor
    router.include_router(explain_routes(gateway))
    router.include_router(flow_routes(gateway))
    router.include_router(host_routes(gateway))

    @router.get("/recent", responses=problems(503))
    def count_recent_flows() -> Recent:
        """The last hour of the capture workers' flows, and how many each rate would flag."""
        monitor.require()
        counts = monitor.recent.counts()
        series = Series(
            start=counts.start,
            slot_seconds=SLOT_SECONDS,
            flows=counts.flows,
            judged=counts.judged,
            anomalous=counts.anomalous,
        )
        pairs = zip(RATES, counts.would_flag, strict=True)
        flagged = [Flagged(false_alarm_rate=rate, flows=flows) for rate, flows in pairs]
        return Recent(
            series=series, model=counts.model, judged=counts.judged_by_model, would_flag=flagged
        )

    @router.get("/recent/flows", responses=problems(422, 503), response_model_exclude_unset=True)
    def list_oddest_flows(
        limit: Annotated[int, Query(ge=1, le=MAX_ODDEST)] = MAX_ODDEST,
    ) -> Oddest:
        """The highest scores of about the last hour, under the model in use."""
        monitor.require()
        records = [flow.record for flow in monitor.recent.oddest()[:limit]]
        return Oddest.model_validate({"model": monitor.recent.model, "flows": records})

    return router
