"""The console's page, and the routes that only it needs."""

from fastapi import APIRouter

from oddflow.service.gateway.core import Gateway


def console_routes(gateway: Gateway) -> APIRouter:
    return APIRouter()
