"""Chooses the device, and the code that runs each detector on it."""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.disenmamba.cpu.threads import in_parts, usable_cores
from oddflow.models.folder import Networks
from oddflow.models.neighbours.search import Grids, Neighbours
from oddflow.models.scoring import NetworkScores

Scores = NDArray[np.float32]
NetworksEngine = Callable[[NDArray[Any]], Sequence[Scores]]
DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Engines:
    """Functions from encoded flows to raw scores."""

    networks: NetworksEngine  # DisenMamba's, then FreeUp's
    neighbours: Callable[[Grids], Scores] | None


def choose_device(device: str) -> str:
    if device not in DEVICES:
        raise ModelError(f"the device must be one of {', '.join(DEVICES)}, not {device!r}")
    if device == "cpu" or (device == "auto" and not _has_driver()):
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "auto":
        return "cpu"
    cause = "no GPU answers" if torch.version.cuda else "this PyTorch is a CPU build"
    raise ModelError(f"CUDA was asked for, but {cause}")


def _has_driver() -> bool:
    """Spares a machine with no GPU the seconds that importing torch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def build(
    networks: Networks, neighbours: Neighbours | None, device: str, onnx_on_cuda: bool = False
) -> Engines:
    if not networks.preset.has_fields:
        neighbours = None
    if device == "cuda":
        from oddflow.models import cuda

        return Engines(
            cuda.networks_engine(networks, onnx_on_cuda),
            cuda.neighbours_engine(neighbours) if neighbours else None,
        )
    return Engines(_cpu_networks(networks), _cpu_neighbours(neighbours) if neighbours else None)


def _cpu_networks(networks: Networks) -> NetworksEngine:
    preset = networks.preset
    if preset.disenmamba.ablation or not importlib.util.find_spec("onnxruntime"):
        from oddflow.models.reference import TorchNetworks

        return TorchNetworks.stored(networks, "cpu")
    from oddflow.models.disenmamba.cpu.engine import CpuEngine
    from oddflow.models.freeup.runtime import OnnxFreeUp

    disenmamba = CpuEngine(networks.disenmamba, preset.disenmamba)
    return NetworkScores(preset, disenmamba, OnnxFreeUp(networks.freeup_onnx))


def _cpu_neighbours(neighbours: Neighbours) -> Callable[[Grids], Scores]:
    def score(grids: Grids) -> Scores:
        parts = in_parts(lambda part: neighbours.score(grids[part]), len(grids), usable_cores())
        return np.concatenate(parts)

    return score
