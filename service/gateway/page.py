"""The console's files. They hold no data, so they need no token."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from oddflow.service.http import RequestError

STATIC = Path(__file__).with_name("static")
# Not the system's table, which can call a script plain text; browsers then refuse to run it.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {path.name: path for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES}

    @router.get("/static/{name}")
    async def static(name: str) -> FileResponse:
        if name not in files:
            raise RequestError(404, "the console has no such file")
        return FileResponse(files[name], media_type=MEDIA_TYPES[files[name].suffix])

    @router.get("/")
    async def console() -> FileResponse:
        return await static("index.html")

    @router.get("/docs")
    async def reference() -> FileResponse:
        return await static("reference.html")

    return router
