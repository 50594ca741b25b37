"""The routes for the model in use, and for learning."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.routing import problems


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


def model_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/model", responses=problems(503))
    def read_model() -> ModelInUse:
        """The model in use, and the workers that run it."""
        fleet = gateway.fleet()
        workers = [worker.model_dump() for worker in fleet.workers]
        return ModelInUse.model_validate(
            {**fleet.newest.card, "device": fleet.newest.device, "workers": workers}
        )

    return router
