"""The detectors on a GPU: half precision, fused kernels and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from oddflow.models.calibration import Scores
from oddflow.models.cuda_graphs import GraphRunner
from oddflow.models.disenmamba.gpu.engine import GpuEngine
from oddflow.models.engines import NetworksEngine
from oddflow.models.folder import Networks
from oddflow.models.freeup.network import FreeUp
from oddflow.models.neighbours.cuda import CudaNeighbours
from oddflow.models.neighbours.search import Grids, Neighbours
from oddflow.models.scoring import NetworkScores
from oddflow.models.torch_networks import with_weights

FIELD_BATCHES = (16, 128, 512, 2048, 4096)
BYTE_BATCHES = (1, 4, 16, 64, 256, 512)


def half_freeup(networks: Networks, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    freeup = with_weights(FreeUp(networks.preset.freeup), networks.freeup)
    freeup.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return freeup.to(device, torch.float16)


def networks_engine(networks: Networks, device: str, onnx_on_cuda: bool) -> NetworksEngine:
    preset = networks.preset
    disenmamba = GpuEngine(networks.disenmamba, preset.disenmamba, device)
    constant = partial(torch.tensor, device=device)
    examples = [networks.probes["tokens"][0]]
    batches = FIELD_BATCHES if preset.has_fields else BYTE_BATCHES
    scores = NetworkScores(preset, disenmamba, half_freeup(networks, device), constant)
    if not onnx_on_cuda:
        return GraphRunner(scores, examples, batches, device)

    from oddflow.models.freeup.runtime import OnnxFreeUp

    gpu = torch.device(device).index or 0
    on_host = NetworkScores(preset, None, OnnxFreeUp(networks.freeup_onnx, gpu))
    runner = GraphRunner(lambda tokens: [scores.disenmamba(tokens)], examples, batches, device)

    def both(tokens: NDArray[Any]) -> list[Scores]:
        return [*runner(tokens), on_host.freeup(tokens)]

    return both


def neighbours_engine(neighbours: Neighbours, device: str) -> Callable[[Grids], Scores]:
    nearest = CudaNeighbours(neighbours, device).nearest
    runner = GraphRunner(nearest, [neighbours.grids[0]], FIELD_BATCHES, device)

    def score(grids: Grids) -> Scores:
        distances, indices = runner(grids)
        return neighbours.mean_distance(distances, indices)

    return score
