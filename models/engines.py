"""Chooses the code that runs each detector on a device."""

from __future__ import annotations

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
from oddflow.traffic.heads import Heads

NetworksEngine = Callable[[NDArray[Any]], Sequence[Scores]]


@dataclass(frozen=True)
class Engines:
    """Functions from heads to tokens, and from those to raw scores."""

    encode: Callable[[Heads], NDArray[Any]]
    networks: NetworksEngine  # DisenMamba's, then FreeUp's
    neighbours: Callable[[Grids], Scores] | None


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
