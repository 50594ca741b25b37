"""Writing a file whole or not at all, and refusing one that a later release wrote."""

import os
import threading
from pathlib import Path

from oddflow.errors import OddflowError

PRIVATE = 0o600


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A crash leaves the old content or the new. The umask narrows `mode`."""
    # No two threads have the same native ID, even in different processes.
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_version(
    name: object, found: int, supported: int, error: type[OddflowError] = OddflowError
) -> None:
    """`name` says what was read."""
    if found > supported:
        raise error(f"{name} was written by a newer oddflow: upgrade to open it")
