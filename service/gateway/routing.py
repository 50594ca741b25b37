"""What routes share: their OpenAPI descriptions of bodies and errors, and reading JSON."""

from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from oddflow.service.gateway.uploads import limited_body
from oddflow.service.http import Problem, RequestError, first_fault

MAX_JSON_BYTES = 1 << 16

Body = TypeVar("Body", bound=BaseModel)

_PROBLEMS = {
    400: "The body is not a capture.",
    404: "There is no such thing, or no longer.",
    408: "The body stopped arriving.",
    409: "The request does not fit the present state.",
    413: "The body is past a limit.",
    422: "A value is not valid.",
    429: "The gateway is busy. Try again after Retry-After seconds.",
    503: "No worker is ready, the bus is away, or another gateway is the monitor.",
    507: "The disk is full.",
}
_BINARY = {"type": "string", "format": "binary"}


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _PROBLEMS[status]} for status in statuses}


def _body(schemas: dict[str, Any]) -> dict[str, Any]:
    content = {kind: {"schema": schema} for kind, schema in schemas.items()}
    return {"requestBody": {"required": True, "content": content}}


CAPTURE_BODY = _body(
    {
        "application/octet-stream": _BINARY,
        "multipart/form-data": {"type": "object", "properties": {"file": _BINARY}},
    }
)


def json_body(kind: type[BaseModel]) -> dict[str, Any]:
    """For a route that uses `read_json`. `kind` must nest no other model and no Enum."""
    return _body({"application/json": kind.model_json_schema()})


async def read_json(request: Request, kind: type[Body]) -> Body:
    """Unlike FastAPI's own reading, this limits the size, and `curl -d` needs no Content-Type."""
    body = b"".join([part async for part in limited_body(request, MAX_JSON_BYTES)])
    try:
        return kind.model_validate_json(body.decode("utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise RequestError(422, first_fault(error.errors())) from None
