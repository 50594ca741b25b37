"""Chooses the device, and the code that runs each detector on it."""

from __future__ import annotations

import ctypes
import importlib.util
import logging
import re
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
from oddflow.traffic.heads import Heads

NetworksEngine = Callable[[NDArray[Any]], Sequence[Scores]]
DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")
MIN_CAPABILITY = (8, 0)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engines:
    """Functions from heads to tokens, and from those to raw scores."""

    encode: Callable[[Heads], NDArray[Any]]
    networks: NetworksEngine  # DisenMamba's, then FreeUp's
    neighbours: Callable[[Grids], Scores] | None


def choose_device(device: str) -> str:
    """From "auto", "cpu", "cuda" or "cuda:N" to a device that works, in torch's words."""
    if not DEVICE.fullmatch(wanted := device.lower()):
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if wanted == "cpu" or (wanted == "auto" and not _has_driver()):
        return "cpu"
    gpu = "cuda" if wanted == "auto" else wanted
    if (obstacle := _obstacle(gpu)) is None:
        return gpu
    if wanted != "auto":
        raise ModelError(f"CUDA was asked for, but {obstacle}")
    log.info("using the CPU, because %s", obstacle)
    return "cpu"


def _obstacle(gpu: str) -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "no GPU answers" if torch.version.cuda else "this PyTorch is a CPU build"
    if (torch.device(gpu).index or 0) >= (count := torch.cuda.device_count()):
        return f"the last GPU here is cuda:{count - 1}"
    if torch.cuda.get_device_capability(gpu) < MIN_CAPABILITY:
        return "this GPU is too old: the kernels need compute capability 8.0"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds a C module, as every kernel's launch will
    except Exception as error:  # Triton has no error class of its own for this
        return f"Triton cannot start. It needs a C compiler and Python.h. It says: {error}"
    return None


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
        neighbours.encode if neighbours else networks.preset.encode,
        _networks(networks, device, onnx_on_cuda),
        _neighbours(neighbours, device) if neighbours else None,
    )


def _networks(networks: Networks, device: str, onnx_on_cuda: bool) -> NetworksEngine:
    preset = networks.preset
    has_onnx = importlib.util.find_spec("onnxruntime") is not None
    if onnx_on_cuda and not (has_onnx and device != "cpu"):
        raise ModelError("ONNX Runtime's CUDA provider needs a GPU and onnxruntime-gpu")
    if device == "cpu" and not has_onnx:
        from oddflow.models.torch_networks import TorchNetworks

        return TorchNetworks.stored(networks, device)
    if device != "cpu":
        from oddflow.models.cuda import networks_engine

        return networks_engine(networks, device, onnx_on_cuda)
    from oddflow.models.disenmamba.cpu.engine import CpuEngine
    from oddflow.models.freeup.runtime import OnnxFreeUp

    disenmamba = CpuEngine(networks.disenmamba, preset.disenmamba)
    return NetworkScores(preset, disenmamba, OnnxFreeUp(networks.freeup_onnx))


def _neighbours(neighbours: Neighbours, device: str) -> Callable[[Grids], Scores]:
    if device != "cpu":
        from oddflow.models.cuda import neighbours_engine

        return neighbours_engine(neighbours, device)

    def score(grids: Grids) -> Scores:
        parts = in_parts(lambda part: neighbours.score(grids[part]), len(grids), usable_cores())
        return np.concatenate(parts)

    return score
