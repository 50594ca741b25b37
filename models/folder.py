"""The model folder: a JSON manifest, and the safetensors and ONNX files that it names.

Files are named by their content and the manifest is replaced last, so a folder always holds one
whole model, whenever a write stops.
"""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import numpy as safetensors

from oddflow.errors import ModelError
from oddflow.files import replace_file
from oddflow.models.calibration import Calibration
from oddflow.models.card import ModelCard
from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.freeup.config import FreeUpConfig
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.presets import Preset

FORMAT_VERSION = 1
MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"
STARTER = Path(__file__).with_name("starter")

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Networks:
    preset: Preset
    disenmamba: Arrays
    freeup: Arrays
    freeup_onnx: bytes
    probes: Arrays  # made-up "tokens", and the "scores" that the reference networks give them


@dataclass(frozen=True)
class Contents:
    networks: Networks
    calibration: Calibration
    neighbours: Neighbours | None  # None in the starter weights, which know no network
    trained_on: dict[str, Any]
    habits: Arrays | None = None  # of each host; None in the starter weights too


def write(folder: Path, contents: Contents) -> None:
    networks, neighbours = contents.networks, contents.neighbours
    files = {
        "disenmamba.safetensors": safetensors.save(networks.disenmamba),
        "freeup.safetensors": safetensors.save(networks.freeup),
        "freeup.onnx": networks.freeup_onnx,
        "probes.safetensors": safetensors.save(networks.probes),
    }
    if neighbours is not None:
        files["neighbours.safetensors"] = safetensors.save(asdict(neighbours))
    if contents.habits is not None:
        files["habits.safetensors"] = safetensors.save(contents.habits)
    checksums = {role: hashlib.sha256(data).hexdigest() for role, data in files.items()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "preset": asdict(networks.preset),
        "trained_on": contents.trained_on,
        "sha256": checksums,
        "calibration": contents.calibration.save(),
    }
    replaced = prepare(folder)
    for role, data in files.items():
        replace_file(folder / _file_name(role, checksums[role]), data)
    text = json.dumps({"id": _digest(manifest), **manifest}, indent=1)
    replace_file(folder / MANIFEST, text.encode() + b"\n")
    for name in replaced - {_file_name(*file) for file in checksums.items()}:
        (folder / name).unlink(missing_ok=True)


def prepare(folder: Path) -> set[str]:
    """Makes the folder, and returns the names of the files of the model that it holds now."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ModelError(f"{folder} is not writable")
    if not (folder / MANIFEST).exists():
        return set()
    return {_file_name(*file) for file in _read_manifest(folder)["sha256"].items()}


def read(folder: Path) -> tuple[ModelCard, Contents]:
    manifest = _read_manifest(folder)
    files = {role: _read_file(folder, role, sha) for role, sha in manifest["sha256"].items()}
    sizes = manifest["preset"]
    preset = Preset(
        sizes["name"],
        sizes["encoding"],
        DisenMambaConfig(**sizes["disenmamba"]),
        FreeUpConfig(**sizes["freeup"]),
    )
    stored, habits = files.get("neighbours.safetensors"), files.get("habits.safetensors")
    contents = Contents(
        Networks(
            preset,
            safetensors.load(files["disenmamba.safetensors"]),
            safetensors.load(files["freeup.safetensors"]),
            files["freeup.onnx"],
            safetensors.load(files["probes.safetensors"]),
        ),
        Calibration.restore(manifest["calibration"]),
        Neighbours(**safetensors.load(stored)) if stored else None,
        manifest["trained_on"],
        safetensors.load(habits) if habits else None,
    )
    return describe(contents, manifest["id"]), contents


def describe(contents: Contents, model_id: str) -> ModelCard:
    preset = contents.networks.preset
    return ModelCard(
        id=model_id,
        preset=preset.name,
        snap_bytes=preset.snap_bytes,
        calibrated=contents.neighbours is not None,
        detectors=list(contents.calibration.tails),
        trained_on=contents.trained_on,
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / CHECKPOINT).is_file():
            raise ModelError(f"training in {folder} did not finish: run `oddflow train` again")
        raise ModelError(f"{folder} is not a model folder: it has no {MANIFEST}")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"{path} is damaged, or is not an oddflow model") from None
    if newer:
        raise ModelError(f"{folder} was made by a newer oddflow: upgrade to open it")
    if manifest.get("id") != _digest({key: manifest[key] for key in manifest if key != "id"}):
        raise ModelError(f"{path} is damaged: it does not match its own checksum")
    return manifest


def _read_file(folder: Path, role: str, checksum: str) -> bytes:
    path = folder / _file_name(role, checksum)
    if not path.is_file():
        raise ModelError(f"the model is incomplete: {path} is missing")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != checksum:
        raise ModelError(f"{path} is damaged: it does not match its checksum")
    return data


def _file_name(role: str, checksum: str) -> str:
    return Path(role).with_stem(f"{Path(role).stem}-{checksum[:8]}").name


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:16]
