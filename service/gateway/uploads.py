"""Reading the body of a request, within limits."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from oddflow.errors import LimitError
from oddflow.service.gateway.spool import Spool
from oddflow.service.http import RequestError

SILENCE_SECONDS = 60.0
MAX_FILES = 256
# What nginx logs for a client that left before its reply.
CLIENT_LEFT = 499

Result = TypeVar("Result")


@dataclass(frozen=True)
class Chunk:
    """What one request brings. A whole capture is a single, final chunk."""

    files: Sequence[Spool]
    final: bool  # ends the capture
    seq: int | None = None
    ends_file: str | None = None
    rate: float | None = None
    alerts: bool = False  # odd flows that the client never gets become alerts
    skip_damaged: bool = False  # damage costs only the rest of its file

    def fingerprint(self) -> tuple[int, int, bool]:
        checksum = 0
        for file in self.files:
            for data in file.chunks():
                checksum = zlib.crc32(data, checksum)
        return sum(file.size for file in self.files), checksum, self.final


async def read_upload(request: Request, limit: int) -> list[Spool]:
    """The raw body, or each file of a multipart one."""
    body = limited_body(request, limit)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        spool = Spool()
        async for chunk in body:
            spool.append(chunk)
        return [spool]
    try:
        form = await MultiPartParser(request.headers, body, max_files=MAX_FILES).parse()
    except MultiPartException as error:
        raise RequestError(400, f"the multipart body cannot be read: {error.message}") from None
    files = [
        Spool(part.file, part.filename)
        for _, part in form.multi_items()
        if isinstance(part, UploadFile)
    ]
    if not files:
        raise RequestError(400, "the multipart body holds no file; with curl, use -F file=@PATH")
    return files


async def in_thread(
    threads: Executor, request: Request, work: Callable[[Callable[[], bool]], Result]
) -> Result:
    """Once the body is read. `work` gets a function that says whether the client has left."""
    left = asyncio.ensure_future(request.receive())  # only the disconnect can come now
    try:
        return await asyncio.wrap_future(threads.submit(work, left.done))
    finally:
        left.cancel()


async def limited_body(request: Request, limit: int) -> AsyncGenerator[bytes]:
    too_large = LimitError(f"the body is over this route's limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks = request.stream()
    size = 0
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise RequestError(408, f"the body stopped for {SILENCE_SECONDS:.0f} s") from None
        except ClientDisconnect:
            raise RequestError(CLIENT_LEFT, "the client left") from None
        if chunk is None:
            return
        size += len(chunk)
        if size > limit:
            raise too_large
        yield chunk
