"""Bounds what a caller can take, in memory, time and sockets, before it has been let in."""

from __future__ import annotations

import asyncio
import json
import time
from http import HTTPStatus

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from oddflow.service.access import is_admitted

MAX_HEADER_BYTES = 64 << 10
# From the connection's start, or the last reply, until the next request's headers are whole.
HEADER_SECONDS = 10.0
# For a caller that was not admitted to take its page or its refusal.
REPLY_SECONDS = 60.0
# Closing with unread input sends a reset, which could overtake the refusal.
LINGER_SECONDS = 1.0
# Half of the usual limit on open files, so that the state folder can still be written.
MAX_CONNECTIONS = 512


class BoundedConnection(H11Protocol):
    """On h11, since httptools keeps any amount of headers, trailers and pipelined requests."""

    _timer: asyncio.TimerHandle | None = None
    _refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        if len(self.connections) > MAX_CONNECTIONS:
            ours = (other for other in self.connections if isinstance(other, BoundedConnection))
            waiting = (other for other in ours if not other._admitted)
            oldest = min(waiting, key=lambda other: other._since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if not self._refused and self.conn.their_state is h11.IDLE:
            # h11 measures only headers that are not whole, so it gets no more than may be.
            room = max(1, MAX_HEADER_BYTES + 1 - len(self.conn.trailing_data[0]))
            super().data_received(data[:room])
            data = data[room:]
        if data and not self._refused:
            super().data_received(data)

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if len(self.conn.trailing_data[0]) > MAX_HEADER_BYTES:
            self._refuse(431, f"the URL and headers are over {MAX_HEADER_BYTES:,} bytes")
        else:
            self._refuse(400, "the request is not valid HTTP/1.1")

    @property
    def _admitted(self) -> bool:
        return self.scope is not None and is_admitted(self.scope)

    def _await_request(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._since = time.monotonic()
        self._timer = self.loop.call_later(HEADER_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._refuse(408, f"the headers took over {HEADER_SECONDS:.0f} s")
        if not self._admitted:
            self._timer = self.loop.call_later(REPLY_SECONDS, self.transport.abort)

    def _refuse(self, status: int, detail: str) -> None:
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True  # so that its route sends nothing more
            self.cycle.message_event.set()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps({"detail": detail})
            reply = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            )
            self.transport.write(reply.encode())
        self.loop.call_later(LINGER_SECONDS, self.transport.close)
