"""The state folder: what a service keeps across restarts."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path

from platformdirs import user_state_path


def open_state(folder: Path | None) -> Path:
    """Make the folder if it is missing. It says who talked to whom, so it is private."""
    folder = folder or user_state_path("oddflow")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # A shared folder, such as /tmp or a volume that belongs to another user, is not ours to close.
    if os.name == "posix" and status.st_uid == os.getuid() and not status.st_mode & stat.S_ISVTX:
        folder.chmod(0o700)
    tempfile.TemporaryFile(dir=folder).close()  # fail now, and not at the first alert
    return folder


def replace_file(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
