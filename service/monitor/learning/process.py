"""The process that trains. The service itself never imports torch for that."""

from __future__ import annotations

import subprocess
import sys
import threading
from pathlib import Path

from pydantic import ValidationError

from oddflow.errors import ModelError
from oddflow.service.monitor.learning.lesson import Report
from oddflow.service.runtime import log

# -P keeps the working folder out of the import path.
COMMAND = [sys.executable, "-P", "-m", "oddflow.relearn"]
LONGEST_ERROR = 500
# A compiler that the process started may hold its output open after it has ended.
LAST_WORDS_SECONDS = 5.0


class TrainingProcess:
    def __init__(self, folder: Path) -> None:
        self.progress = 0.0
        self._last_words = ""
        self._process = subprocess.Popen(
            [*COMMAND, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C is for the service, which then ends this
        )
        self._listener = threading.Thread(target=self._listen, name="training", daemon=True)
        self._listener.start()

    def finished(self) -> bool:
        """Raises ModelError if it failed."""
        if (status := self._process.poll()) is None:
            return False
        self.stop()
        if status < 0:
            raise ModelError(f"the training process was ended by signal {-status}")
        if status:
            raise ModelError(self._last_words or f"the training process ended with status {status}")
        return True

    def stop(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._listener.join(LAST_WORDS_SECONDS)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                try:
                    report = Report.model_validate_json(line)
                except ValidationError:  # a library's warning, or a traceback
                    report = Report(error=line.decode(errors="replace").strip())
                self.progress = max(self.progress, report.progress)
                self._last_words = (report.error or self._last_words)[:LONGEST_ERROR]
                if report.note:
                    log.info("%s", report.note)
