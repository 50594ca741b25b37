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
from oddflow.models.calibration import Scores
from oddflow.models.folder import Networks
from oddflow.models.neighbours.search import Grids, Neighbours
from oddflow.models.scoring import NetworkScores
from oddflow.models.threads import in_parts, usable_cores

NetworksEngine = Callable[[NDArray[Any]], Sequence[Scores]]
DEVICES = ("auto", "cpu", "cuda")
OLDEST_GPU = (8, 0)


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

    if not torch.cuda.is_available():
        cause = "no GPU answers" if torch.version.cuda else "this PyTorch is a CPU build"
    elif torch.cuda.get_device_capability() < OLDEST_GPU:
        cause = "this GPU is too old: the kernels need compute capability 8.0"
    else:
        return "cuda"
    if device == "auto":
        return "cpu"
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
    return Engines(
        _networks(networks, device, onnx_on_cuda),
        _neighbours(neighbours, device) if neighbours else None,
    )


def _networks(networks: Networks, device: str, onnx_on_cuda: bool) -> NetworksEngine:
    preset = networks.preset
    has_onnx = importlib.util.find_spec("onnxruntime") is not None
    if onnx_on_cuda and not (has_onnx and device == "cuda"):
        raise ModelError("ONNX Runtime's CUDA provider needs a GPU and onnxruntime-gpu")
    if device == "cpu" and not has_onnx:
        from oddflow.models.torch_networks import TorchNetworks

        return TorchNetworks.stored(networks, device)
    if device == "cuda":
        from oddflow.models.cuda import networks_engine

        return networks_engine(networks, onnx_on_cuda)
    from oddflow.models.disenmamba.cpu.engine import CpuEngine
    from oddflow.models.freeup.runtime import OnnxFreeUp

    disenmamba = CpuEngine(networks.disenmamba, preset.disenmamba)
    return NetworkScores(preset, disenmamba, OnnxFreeUp(networks.freeup_onnx))


def _neighbours(neighbours: Neighbours, device: str) -> Callable[[Grids], Scores]:
    if device == "cuda":
        from oddflow.models.cuda import neighbours_engine

        return neighbours_engine(neighbours)

    def score(grids: Grids) -> Scores:
        parts = in_parts(lambda part: neighbours.score(grids[part]), len(grids), usable_cores())
        return np.concatenate(parts)

    return score
