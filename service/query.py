"""Refuses a query parameter that its route does not have."""

from fastapi import HTTPException, Request
from fastapi.dependencies.utils import get_flat_params


async def refuse_unknown_parameters(request: Request) -> None:
    """A mistyped filter that was ignored would give a wrong answer that looks right."""
    if not request.query_params:
        return
    declared = {field.alias for field in get_flat_params(request.scope["route"].dependant)}
    known = sorted(declared.difference(request.path_params))
    for name in request.query_params:
        if name not in known:
            hint = f"this route takes {', '.join(known) or 'none'}"
            raise HTTPException(422, f"unknown parameter {name[:100]!r}: {hint}")
