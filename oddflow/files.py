"""Writing a file whole or not at all."""

import os
import threading
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new."""
    # No two threads have the same native ID, even in different processes.
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
