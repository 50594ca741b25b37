"""The console and the API reference. Their files hold no data, so they need no token."""

import mimetypes
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

STATIC = Path(__file__).with_name("static")
SWAGGER_UI = ("fastapi_offline", "static")
INTRODUCTION = """
`POST /score` gives each flow of a capture a score, and `POST /hunt` gives its incidents. Every
error is `{"detail": "one line"}`.

To score a capture that is too large for one request, or still growing, send it as a stream of
chunks. Cut it anywhere, even inside a packet: flows go on across chunks. Give each chunk the same
`stream` and the next `seq`, from 0, and the last one `final=true`:

`POST /score?stream=eth1&seq=0`, then `POST /score?stream=eth1&seq=1&final=true`

Each reply has the flows that are ready by then, so each flow comes once, and its `summary` has the
totals so far. The final reply has the flows that were still open.

After a timeout, 429 or 503, send the same chunk again: nothing is counted twice. A gap in `seq`, or
other bytes under the last one, gives 409. A stream lives on one gateway. If it is left idle, it is
ended, and the odd flows that its client never got become alerts.
"""


def add_pages(app: FastAPI) -> None:
    # The system's table can call a script plain text, and browsers then refuse to run it.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/static", StaticFiles(directory=STATIC, packages=[SWAGGER_UI]))
    app.description = INTRODUCTION

    @app.get("/", include_in_schema=False)
    async def console() -> FileResponse:
        return FileResponse(STATIC / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def reference() -> FileResponse:
        return FileResponse(STATIC / "reference.html")
