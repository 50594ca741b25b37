"""The model folder: a JSON manifest, and the safetensors and ONNX files that it names.

Files are named by their content and the manifest is replaced last, so a folder always holds one
whole model, whenever a write stops. A model that was trained on logs has profiles and no networks.
"""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import numpy as safetensors

from oddflow.errors import ModelError
from oddflow.files import PRIVATE, replace_file
from oddflow.models.calibration import Calibration
from oddflow.models.card import ModelCard
from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.freeup.config import FreeUpConfig
from oddflow.models.neighbours.search import Neighbours
from oddflow.models.presets import Preset

FORMAT_VERSION = 2
MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"
STARTER = Path(__file__).with_name("starter")
_NEIGHBOURS, _PROFILES = "neighbours.safetensors", "profiles.safetensors"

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
    profiles: Arrays | None = None  # a stored baseline; None in the starter weights too


def write(folder: Path, contents: Contents) -> None:
    networks, neighbours = contents.networks, contents.neighbours
    files = {
        "disenmamba.safetensors": safetensors.save(networks.disenmamba),
        "freeup.safetensors": safetensors.save(networks.freeup),
        "freeup.onnx": networks.freeup_onnx,
        "probes.safetensors": safetensors.save(networks.probes),
    }
    if neighbours is not None:
        files[_NEIGHBOURS] = safetensors.save(asdict(neighbours))
    if contents.profiles is not None:
        files[_PROFILES] = safetensors.save(contents.profiles)
    facts = {"preset": asdict(networks.preset), "calibration": contents.calibration.save()}
    _write(folder, files, trained_on=contents.trained_on, **facts)


def write_profiles(folder: Path, profiles: Arrays, trained_on: dict[str, Any]) -> None:
    _write(folder, {_PROFILES: safetensors.save(profiles)}, trained_on=trained_on)


def _write(folder: Path, files: dict[str, bytes], **facts: Any) -> None:
    checksums = {role: hashlib.sha256(data).hexdigest() for role, data in files.items()}
    manifest = {"format_version": FORMAT_VERSION, "sha256": checksums, **facts}
    replaced = prepare(folder)
    for role, data in files.items():
        mode = PRIVATE if role in (_NEIGHBOURS, _PROFILES) else 0o666  # those tell of the network
        replace_file(folder / _file_name(role, checksums[role]), data, mode)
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
    """A model with no networks of its own gets the starter weights."""
    manifest = _read_manifest(folder)
    files = {role: _read_file(folder, role, sha) for role, sha in manifest["sha256"].items()}
    baseline = files.get(_PROFILES if manifest["format_version"] > 1 else "habits.safetensors")
    profiles = safetensors.load(baseline) if baseline else None
    if "preset" not in manifest:
        contents = replace(read(STARTER)[1], trained_on=manifest["trained_on"], profiles=profiles)
        return describe(contents, manifest["id"]), contents
    sizes = manifest["preset"]
    preset = Preset(
        sizes["name"],
        sizes["encoding"],
        DisenMambaConfig(**sizes["disenmamba"]),
        FreeUpConfig(**sizes["freeup"]),
    )
    stored = files.get(_NEIGHBOURS)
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
        profiles,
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
