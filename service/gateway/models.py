"""The routes for the model in use, its thresholds, and learning."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from oddflow.models.results import DETECTORS
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.control import MODEL_ID_PATTERN, ThresholdRequest
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import json_body, problems, read_json
from oddflow.service.gateway.schemas import ThresholdsChange, ThresholdsInUse
from oddflow.service.http import RequestError
from oddflow.service.monitor.learning.status import Learning
from oddflow.service.monitor.registry import ConflictError

Expected = Annotated[
    str | None,
    Query(
        alias="model",
        pattern=MODEL_ID_PATTERN,
        description="The ID of the model that is to become current. It makes the request safe "
        "to repeat, and gives 409 if the model is another by now.",
    ),
]


class Worker(BaseModel):
    name: str
    model: str
    device: str
    flows_per_second: float


class ModelInUse(BaseModel, extra="allow"):
    """The card of the newest worker's model, and every ready worker."""

    id: str
    preset: str
    snap_bytes: int
    calibrated: bool
    detectors: list[str]
    trained_on: dict[str, Any]
    device: str
    workers: list[Worker]
    learning: Learning | None = Field(description="Null on a gateway that stands by.")


def model_routes(gateway: Gateway) -> APIRouter:
    router, monitor = APIRouter(), gateway.monitor

    @router.get("/model", responses=problems(503))
    def read_model() -> ModelInUse:
        """The model in use, and the workers that run it."""
        workers, learning = gateway.workers(), None
        with suppress(UnavailableError):
            learning = read_learning()
        return ModelInUse(
            **asdict(workers.newest.card),
            device=workers.newest.device,
            workers=[Worker.model_validate(each, from_attributes=True) for each in workers.all],
            learning=learning,
        )

    @router.get("/learning", responses=problems(503))
    def read_learning() -> Learning:
        """How far learning and training are, drift, and the models that the gateway keeps."""
        monitor.require()
        return monitor.learner.status()

    @contextmanager
    def acting() -> Iterator[None]:
        monitor.require()
        try:
            yield
        except ConflictError as error:
            raise RequestError(409, str(error)) from None

    @router.post("/model/train", status_code=202, responses=problems(409, 422, 503))
    def train_model(
        activate: Annotated[bool, Query(description="Put it to use once it is trained.")] = False,
    ) -> Learning:
        """Start training a candidate on the tap's recent traffic. Follow it at GET /learning."""
        with acting():
            monitor.learner.train(activate)
        return read_learning()

    @router.post("/model/activate", responses=problems(409, 422, 503, 507))
    def activate_model(expected: Expected = None) -> Learning:
        """Put the candidate to use. Workers change over as soon as they have loaded it."""
        with acting(), monitor.control.changing() as registry:
            registry.activate(expected)
        return read_learning()

    @router.post("/model/rollback", responses=problems(409, 422, 503, 507))
    def roll_back_model(expected: Expected = None) -> Learning:
        """Go back to the previous model. Without `model`, a second rollback undoes the first."""
        with acting(), monitor.control.changing() as registry:
            registry.roll_back(expected)
        return read_learning()

    return router


def threshold_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/thresholds", responses=problems(503))
    def read_thresholds() -> ThresholdsInUse:
        """What flows are judged by."""
        used = gateway.thresholds()
        return ThresholdsInUse(false_alarm_rate=used.false_alarm_rate, thresholds=dict(used.raw))

    def change(request: ThresholdRequest) -> ThresholdsInUse:
        detectors = gateway.workers().newest.card.detectors
        names = ["score", *(name for name in DETECTORS if name in detectors)]
        if unknown := sorted(request.raw.keys() - names):
            raise RequestError(422, f"this model has no {unknown[0]!r}; it has {', '.join(names)}")
        gateway.monitor.set_thresholds(request)
        return read_thresholds()

    @router.put(
        "/thresholds", responses=problems(422, 503, 507), openapi_extra=json_body(ThresholdsChange)
    )
    async def set_thresholds(request: Request) -> ThresholdsInUse:
        """Set a rate, or raw thresholds, for every worker. This outlasts a restart."""
        body = await read_json(request, ThresholdsChange)
        wanted = ThresholdRequest(false_alarm_rate=body.false_alarm_rate, raw=body.thresholds or {})
        return await run_in_threadpool(change, wanted)

    @router.delete("/thresholds", responses=problems(503, 507))
    def reset_thresholds() -> ThresholdsInUse:
        """Go back to the rate in the workers' settings."""
        return change(ThresholdRequest(reset=True))

    return router
