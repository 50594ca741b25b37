"""A model folder as one string of bytes, which is checked in memory before anything uses it."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from oddflow.errors import ModelError
from oddflow.files import replace_file
from oddflow.models import folder
from oddflow.models.card import ModelCard

# Every file but the manifest has the start of its checksum in its name.
_FILE_NAME = re.compile(r"[a-z_]{1,40}-([0-9a-f]{8})\.[a-z]{1,16}")


@dataclass(frozen=True)
class Parcel:
    card: ModelCard
    contents: folder.Contents = field(repr=False)
    data: bytes = field(repr=False)  # a zip archive of the folder's files, not compressed

    @staticmethod
    def read(path: Path) -> Parcel:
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
        return Parcel.open(packed.getvalue(), str(path))

    @staticmethod
    def open(data: bytes, name: str) -> Parcel:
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
            return Parcel(*folder.read(cast(Path, zipfile.Path(archive))), data)

    def write(self, path: Path) -> None:
        """The files as they were, so that the model keeps its ID. The manifest goes last."""
        path.mkdir(parents=True, exist_ok=True)
        archive = zipfile.ZipFile(io.BytesIO(self.data))
        for name in sorted(archive.namelist(), key=lambda name: name == folder.MANIFEST):
            replace_file(path / name, archive.read(name))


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
