"""Captures for a reader in another thread, which must be able to stop in the middle of a pipe."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from oddflow.captures import CaptureReader
from oddflow.chunks import display_name, read_chunks
from oddflow.errors import CaptureError, LimitError
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream, Summary

READ_BYTES = 1 << 20


class Feed:
    """The files that `listing` found. After `stop` or a fault, the open flows still come out."""

    def __init__(self, listing: CaptureReader, options: TrafficOptions) -> None:
        self._listing = listing
        self._flows = FlowStream(options)

    def read(
        self, stop: threading.Event, on_progress: Callable[[Summary], None] = lambda _: None
    ) -> Iterator[Heads]:
        flows = self._flows
        failure: Exception | None = None
        for path in self._listing.files:
            try:
                for chunk in read_chunks(path, READ_BYTES, stop):
                    yield from flows.feed(chunk)
                    on_progress(flows.summary())
                flows.end_file(display_name(path))
            except (CaptureError, LimitError) as error:
                failure = type(error)(f"{display_name(path)}: {error}")
            except OSError as error:
                failure = error
            if failure or stop.is_set():
                break
        yield from flows.finish()
        on_progress(flows.summary())
        if failure:
            raise failure

    def summary(self) -> Summary:
        summary = self._flows.summary()
        return replace(summary, notes=(*self._listing.summary().notes, *summary.notes))
