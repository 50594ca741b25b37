"""The routes for the model in use, and for learning."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from oddflow.service.bus import UnavailableError
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import problems
from oddflow.service.http import RequestError
from oddflow.service.monitor.learning.learner import NotNowError
from oddflow.service.monitor.learning.status import Learning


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
    router = APIRouter()
    learner = gateway.monitor.learner

    @router.get("/model", responses=problems(503))
    def read_model() -> ModelInUse:
        """The model in use, and the workers that run it."""
        fleet = gateway.fleet()
        workers = [worker.model_dump() for worker in fleet.workers]
        learning = None
        with suppress(UnavailableError):
            learning = read_learning()
        more = {"device": fleet.newest.device, "workers": workers, "learning": learning}
        return ModelInUse.model_validate(fleet.newest.card | more)

    @router.get("/learning", responses=problems(503))
    def read_learning() -> Learning:
        """How far learning and training are, drift, and the models that the gateway keeps."""
        gateway.monitor.require()
        return learner.status()

    def act(action: Callable[[], None]) -> Learning:
        gateway.monitor.require()
        try:
            action()
        except NotNowError as error:
            raise RequestError(409, str(error)) from None
        return learner.status()

    @router.post("/model/train", status_code=202, responses=problems(409, 422, 503))
    def train_model(
        activate: Annotated[bool, Query(description="Put it to use once it is trained.")] = False,
    ) -> Learning:
        """Start training a candidate on the tap's recent traffic. Follow it at GET /learning."""
        return act(lambda: learner.train(activate))

    @router.post("/model/activate", responses=problems(409, 503))
    def activate_model() -> Learning:
        """Put the candidate to use. Workers change over as soon as they have loaded it."""
        return act(learner.activate)

    @router.post("/model/rollback", responses=problems(409, 503))
    def roll_back_model() -> Learning:
        """Go back to the previous model. A second rollback undoes the first."""
        return act(learner.roll_back)

    return router
