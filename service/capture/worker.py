"""Old."""

from typing import Any

from oddflow.service.capture.files import read_files
from oddflow.service.capture.tap import FLUSH_SECONDS as FLUSH_SECONDS


class CaptureWorker:
    def __init__(
        self, bus: Any, metrics: Any, paths: Any, options: Any, patience: Any = None
    ) -> None:
        self._args = bus, metrics, paths, options, "", patience

    def run(self, stop: Any) -> Any:
        return read_files(*self._args, stop)
