"""The routes for incidents and suppressions."""

from fastapi import APIRouter

from oddflow.service.gateway.core import Gateway


def alert_routes(gateway: Gateway) -> APIRouter:
    return APIRouter()
