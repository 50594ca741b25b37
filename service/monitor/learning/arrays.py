"""Arrays in files that later releases can open, and whose damage shows."""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from oddflow.errors import OddflowError
from oddflow.files import replace_file
from oddflow.models.folder import Arrays
from oddflow.settings import SettingsError
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

FORMAT_VERSION = 1
_VERSION, _CHECKSUM = "format_version", "crc32"


class DamagedError(OddflowError):
    """A file is not as it was written."""


def write(path: Path, arrays: Arrays) -> None:
    # safetensors would save a strided array's memory as it lies.
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    marks = {_VERSION: np.array([FORMAT_VERSION]), _CHECKSUM: np.array([_checksum(plain)])}
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, safetensors.save(plain | marks))


def read(path: Path) -> Arrays:
    try:
        arrays: Arrays = safetensors.load(path.read_bytes())
        version, checksum = arrays.pop(_VERSION).item(), arrays.pop(_CHECKSUM).item()
    except (SafetensorError, KeyError, ValueError):
        raise DamagedError(f"{path} is damaged") from None
    if version > FORMAT_VERSION:
        raise SettingsError(f"{path} was written by a newer oddflow: upgrade to open it")
    if checksum != _checksum(arrays):  # the kernels that read packets check no bounds
        raise DamagedError(f"{path} is damaged: it does not match its checksum")
    return arrays


def nested(group: str, arrays: Arrays) -> Arrays:
    return {f"{group}/{name}": array for name, array in arrays.items()}


def group_of(group: str, arrays: Arrays) -> Arrays:
    """Undoes `nested`."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def columns_of(heads: Heads) -> Arrays:
    """One array for each field, so that no file depends on how a record is laid out."""
    columns: Arrays = {"data": heads.data}
    for group, records in (("flows", heads.flows), ("packets", heads.packets)):
        columns |= nested(group, {name: records[name] for name in records.dtype.names or ()})
    return columns


def heads_of(columns: Arrays) -> Heads:
    """A field that an earlier release did not have is zero."""
    count = len(columns["flows/flow_id"])
    flows, packets = np.zeros(count, FLOW), np.zeros((count, HEAD_PACKETS), PACKET)
    for group, records in (("flows", flows), ("packets", packets)):
        for name in records.dtype.names or ():
            records[name] = columns.get(f"{group}/{name}", 0)
    return Heads(flows, packets, columns["data"].copy())


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype.str}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
