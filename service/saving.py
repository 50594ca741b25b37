"""What a failed write of state does."""

from collections.abc import Iterator
from contextlib import contextmanager

from oddflow.service.metrics import Metrics
from oddflow.service.runtime import Trouble


class Saving:
    """A full disk is logged once and counted, and the next call tries again."""

    def __init__(self, what: str, metrics: Metrics) -> None:
        self._errors = metrics.write_errors.labels(what)
        self._trouble = Trouble(f"saving the {what}")

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errors.inc()
            self._trouble.report(error)
        else:
            self._trouble.clear()
