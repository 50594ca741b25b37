"""A client for the gateway. It needs neither the decoder nor a model."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import httpx
import orjson

from oddflow.chunks import Upload, display_name, read_chunks
from oddflow.errors import OddflowError
from oddflow.lines import JSON_LINES, split_lines
from oddflow.settings import SettingsError, clean_token
from oddflow.tokens import find_token

CHUNK_BYTES = 16 << 20
CONNECT_SECONDS = 10.0
# A chunk may take longer than this. It is then sent again, and the gateway goes on with it.
READ_SECONDS = 60.0
RETRY_SECONDS = 1.0
_SUMMARY = b'{"summary":'


class ServiceError(OddflowError):
    """The gateway refused a request, or could not be reached (`status` is then None)."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """`patience` is how many seconds a chunk outlasts a gateway that is away or has no worker.

    With no `token`, it uses any that this user's gateway on that local port has made.
    """

    def __init__(self, url: str, token: str | None = None, patience: float = 15.0) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise SettingsError("the gateway's URL must look like http://HOST:PORT")
        self._place = base.netloc.decode()
        self._patience = patience
        token = clean_token(token or find_token(base.host, base.port or 80))
        self._http = httpx.Client(
            base_url=base.copy_with(path=base.path.rstrip("/").removesuffix("/score")),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(READ_SECONDS, connect=CONNECT_SECONDS),
            # Captures for this machine must not go to a proxy that the environment names.
            mounts=dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"]),
        )
        self.summary: dict[str, Any] = {}  # of the latest capture, as far as it has been scored

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def model(self) -> dict[str, Any]:
        return self._json("GET", "/model")

    def thresholds(self) -> dict[str, Any]:
        return self._json("GET", "/thresholds")

    def set_thresholds(
        self, false_alarm_rate: float | None = None, thresholds: Mapping[str, float] | None = None
    ) -> dict[str, Any]:
        change = {"false_alarm_rate": false_alarm_rate, "thresholds": thresholds}
        return self._json("PUT", "/thresholds", json=change)

    def score(
        self, files: Sequence[str | Path | Upload], false_alarm_rate: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """A record for each flow. The files, or "-", are read in this order as one capture."""
        for lines in self.score_lines(files, false_alarm_rate):
            yield from map(orjson.loads, lines)

    def score_lines(
        self, files: Sequence[str | Path | Upload], false_alarm_rate: float | None = None
    ) -> Generator[list[bytes]]:
        """The same as `score`, in batches, with each record still one line of JSON."""
        query: dict[str, Any] = {"stream": uuid4().hex, "seq": 0, "alerts": False}
        if false_alarm_rate is not None:
            query["false_alarm_rate"] = false_alarm_rate
        try:
            for name, chunk, extra in _requests(files):
                try:
                    yield from self._send_chunk(chunk, query | extra)
                except ServiceError as error:
                    if error.status in (400, 413):
                        raise ServiceError(f"{name}: {error}", error.status) from None
                    raise
                query["seq"] += 1
        finally:
            # Frees the last reply. Left open, a stream would hold its place for minutes.
            with suppress(httpx.HTTPError, RuntimeError):  # RuntimeError: already closed
                self._http.delete("/score", params={"stream": query["stream"]}, timeout=1)

    def _send_chunk(self, chunk: bytes, query: dict[str, Any]) -> Iterator[list[bytes]]:
        seen = 0  # a reply that broke off comes again whole
        failing_since = None
        while True:
            try:
                skip = seen
                for lines in self._post(chunk, query):
                    if lines[-1].startswith(_SUMMARY):
                        self.summary = orjson.loads(lines.pop())["summary"]
                    fresh, skip = lines[skip:], max(0, skip - len(lines))
                    seen += len(fresh)
                    yield fresh
                return
            except ServiceError as error:
                # With nothing sent yet, an absent service is reported at once.
                outage = error.status in (None, 503) and query["seq"] > 0
                slow = isinstance(error.__cause__, httpx.ReadTimeout) and self._alive()
                if error.status == 429 or slow:
                    failing_since = None
                else:
                    failing_since = failing_since or time.monotonic()
                    if not outage or time.monotonic() - failing_since >= self._patience:
                        raise
                time.sleep(RETRY_SECONDS)

    def _post(self, chunk: bytes, query: dict[str, Any]) -> Iterator[list[bytes]]:
        headers = {"Accept": JSON_LINES}
        reply = self._open("POST", "/score", params=query, content=chunk, headers=headers)
        with closing(reply):
            if not reply.headers.get("content-type", "").startswith(JSON_LINES):
                raise self._stranger(reply)
            try:
                yield from split_lines(reply.iter_bytes())
            except httpx.HTTPError as error:
                raise self._unreachable(error) from error

    def _alive(self) -> bool:
        try:
            return self._http.get("/healthz", timeout=CONNECT_SECONDS).is_success
        except httpx.HTTPError:
            return False

    def _json(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        reply = self._open(method, path, stream=False, **request)
        try:
            return dict(reply.json())
        except ValueError:
            raise self._stranger(reply) from None

    def _open(self, method: str, path: str, stream: bool = True, **request: Any) -> httpx.Response:
        try:
            built = self._http.build_request(method, path, **request)
            reply = self._http.send(built, stream=stream)
            if reply.is_success:
                return reply
            reply.read()
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        try:
            detail = reply.json()["detail"]
        except (ValueError, LookupError, TypeError):
            detail = reply.reason_phrase
        status = reply.status_code
        raise ServiceError(f"{self._place} answered {status}: {detail}", status)

    def _unreachable(self, error: Exception) -> ServiceError:
        return ServiceError(f"cannot reach the gateway at {self._place}: {error}")

    def _stranger(self, reply: httpx.Response) -> ServiceError:
        return ServiceError(f"{self._place} is not an oddflow gateway", reply.status_code)


def _requests(files: Sequence[str | Path | Upload]) -> Iterator[tuple[str, bytes, dict[str, Any]]]:
    """For each request: the file's name, the body, and what the query says besides."""
    name = ""
    for path in (file if isinstance(file, Upload) else Path(file) for file in files):
        name = display_name(path)
        for chunk in read_chunks(path, CHUNK_BYTES):
            yield name, chunk, {}
        yield name, b"", {"ends_file": name}
    yield name, b"", {"final": True}
