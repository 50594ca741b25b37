"""Keeps the baseline, trains on it, and says which model the workers use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oddflow.service.alerts.feedback import Feedback
from oddflow.service.bus import Bus
from oddflow.service.findings import Findings
from oddflow.service.learning.catalogue import Catalogue
from oddflow.service.learning.options import LearningOptions
from oddflow.service.metrics import Metrics


class Learner:
    def __init__(
        self,
        bus: Bus,
        state: Path,
        metrics: Metrics,
        options: LearningOptions,
        catalogue: Catalogue,
        feedback: Callable[[], Feedback],
    ) -> None:
        """Touches no file: the state folder is this process's only inside `running`."""

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    def observe(self, findings: Findings) -> None:
        """Takes each batch of the tap once. A full disk is no error here."""
