"""Reading the body of a request, within limits.

Uploads and replies wait in temporary files, so that memory does not grow with their size.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import threading
import weakref
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Generic, TypeVar

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from oddflow.errors import LimitError
from oddflow.service.http import RequestError

IN_MEMORY_BYTES = 1 << 20
CHUNK_BYTES = 4 << 20

T = TypeVar("T")
SILENCE_SECONDS = 60.0
MAX_FILES = 256
# What nginx logs for a client that left before its reply.
CLIENT_LEFT = 499

Result = TypeVar("Result")


class Spool:
    """Several readers may overlap. The file has no name, and goes with the last reference."""

    def __init__(self, file: IO[bytes] | None = None, name: str | None = None) -> None:
        self.name = name  # as its sender gave it
        self._file = file or SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = self._file.seek(0, os.SEEK_END)
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        with self._lock:
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()  # a full disk must show here
            self.size += len(data)

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK_BYTES):
            yield self.read(start, CHUNK_BYTES)


class ObjectSpool(Generic[T]):
    """A list of this process's own objects, kept out of memory."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._places: list[tuple[int, int]] = []

    def append(self, item: T) -> None:
        start, data = self._spool.size, pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        self._spool.append(data)
        self._places.append((start, len(data)))

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(self._spool.read(*place)) for place in self._places)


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
