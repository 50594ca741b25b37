"""A model folder as one string of bytes, and how those travel over the bus.

An archive is named by its content, so any role may put one there. It is checked in memory before
anything uses it.
"""

from __future__ import annotations

import io
import re
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from cachetools import LRUCache

from oddflow.errors import ModelError
from oddflow.files import PRIVATE, replace_file
from oddflow.models import folder
from oddflow.models.card import ModelCard
from oddflow.service.bus import Bus

MAX_CACHED_MODELS = 2
# Every file but the manifest has the start of its checksum in its name.
_FILE_NAME = re.compile(r"[a-z_]{1,40}-([0-9a-f]{8})\.[a-z]{1,16}")


@dataclass(frozen=True)
class Archive:
    card: ModelCard
    contents: folder.Contents = field(repr=False)
    data: bytes = field(repr=False)  # a zip archive of the folder's files, not compressed

    @staticmethod
    def read(path: Path) -> Archive:
        """Raises ModelError unless the folder holds one whole model."""
        with _as_model_error(str(path)):
            folder.read(path)  # first, so that an error names the file on disk
            manifest = (path / folder.MANIFEST).read_bytes()
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for file in sorted(path.iterdir()):
                    named = _FILE_NAME.fullmatch(file.name)
                    if named and f'"{named[1]}'.encode() in manifest:
                        archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
                archive.writestr(zipfile.ZipInfo(folder.MANIFEST), manifest)
        return Archive.open(packed.getvalue(), str(path))

    @staticmethod
    def open(data: bytes, name: str) -> Archive:
        """`name` says where the bytes came from, for errors."""
        with _as_model_error(name):
            archive = zipfile.ZipFile(io.BytesIO(data))
            archive.filename = name
            for member in archive.infolist():
                known = member.filename == folder.MANIFEST or _FILE_NAME.fullmatch(member.filename)
                if not known or member.compress_type != zipfile.ZIP_STORED:
                    raise ModelError(f"{name} holds a file that is no part of a model")
            if sum(member.file_size for member in archive.infolist()) > len(data):
                raise ModelError(f"{name} is damaged: its files overlap")
            return Archive(*folder.read(cast(Path, zipfile.Path(archive))), data)

    def checked(self, model: str, name: str) -> Archive:
        if self.card.id != model:
            raise ModelError(f"{name} holds another model, {self.card.id}")
        return self

    def write(self, path: Path) -> None:
        """The files as they were, so that the model keeps its ID. The manifest goes last."""
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        archive = zipfile.ZipFile(io.BytesIO(self.data))
        for name in sorted(archive.namelist(), key=lambda name: name == folder.MANIFEST):
            replace_file(path / name, archive.read(name), PRIVATE)


class Archives:
    """The models on the bus. Whoever needs one there puts it back when it is missing.

    Beside each is a small marker, so that checking for it moves none of its bytes.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._kept: set[str] = set()
        self._lock = threading.Lock()
        self._cache: LRUCache[str, folder.Contents] = LRUCache(MAX_CACHED_MODELS)

    def keep(self, archives: Iterable[Archive], spare: Collection[str] = ()) -> None:
        """See that the bus has these. Those of earlier calls are deleted, unless spared."""
        wanted = {archive.card.id: archive for archive in archives}
        for model, archive in wanted.items():
            self._kept.add(model)
            if not self._bus.setting(_marker(model)):
                self._bus.set_setting(_setting(model), archive.data)
                self._bus.set_setting(_marker(model), b"1")
        for model in self._kept.difference(wanted, spare):
            self._bus.set_setting(_setting(model), None)
            self._bus.set_setting(_marker(model), None)
            self._kept.remove(model)

    def fetch(self, model: str) -> Archive | None:
        """None if the bus lacks it. A damaged copy raises ModelError, and will be replaced."""
        archive, name = None, f"the bus's copy of model {model}"
        try:
            if (data := self._bus.setting(_setting(model))) is not None:
                archive = Archive.open(data, name).checked(model, name)
            return archive
        finally:
            if archive is None:
                self._bus.set_setting(_marker(model), None)

    def contents(self, model: str) -> folder.Contents | None:
        """Cached. None if the bus has no whole copy."""
        with self._lock, suppress(ModelError):
            if model not in self._cache and (archive := self.fetch(model)):
                self._cache[model] = archive.contents
            return self._cache.get(model)
        return None


def _setting(model: str) -> str:
    return f"model:{model}"


def _marker(model: str) -> str:
    return f"model:{model}:present"


@contextmanager
def _as_model_error(name: str) -> Iterator[None]:
    """Files that match their checksums can still be wrong in any way that a parser knows."""
    try:
        yield
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror or error}") from None
    except Exception as error:
        raise ModelError(f"{name} is damaged: {error!r}") from None
