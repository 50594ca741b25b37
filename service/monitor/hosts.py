"""Runs the host detectors on findings, with the habits of the model that judged them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from uuid import uuid4

from oddflow.models.hosts.finding import HostFinding
from oddflow.models.hosts.watch import HostWatch
from oddflow.rows import concat_results
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.archive import Archives
from oddflow.service.bus.findings import Findings, Origin


class HostWatches:
    """Each origin has its own counts, because files and the tap are at different times."""

    def __init__(self, catalogue: Archives) -> None:
        self._catalogue = catalogue
        self._watches: dict[Origin, tuple[str, HostWatch]] = {}  # each with its model's ID

    def observe(self, findings: Findings) -> list[HostFinding]:
        if findings.origin is Origin.UPLOAD:  # only its odd flows may be here
            return []
        model, watch = self._watches.get(findings.origin, ("", None))
        if model != findings.model:
            with suppress(UnavailableError):  # the next batch tries again
                contents = self._catalogue.contents(findings.model)
                if contents and (habits := contents.profiles) is not None:
                    watch = watch.with_habits(habits) if watch else HostWatch(habits)
                    self._watches[findings.origin] = findings.model, watch
        return watch.observe(findings.results.flows) if watch else []

    def flush(self) -> Iterator[tuple[Findings, list[HostFinding]]]:
        """What is not reported yet, with an empty batch to say where it comes from."""
        for origin, (model, watch) in self._watches.items():
            if found := watch.flush():
                yield (
                    Findings.without_packets(uuid4().hex, model, origin, concat_results([])),
                    found,
                )
