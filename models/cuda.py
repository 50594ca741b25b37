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


def half_freeup(networks: Networks) -> Callable[[torch.Tensor], torch.Tensor]:
    freeup = with_weights(FreeUp(networks.preset.freeup), networks.freeup)
    freeup.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return freeup.to("cuda", torch.float16)


def networks_engine(networks: Networks, onnx_on_cuda: bool) -> NetworksEngine:
    preset = networks.preset
    disenmamba = GpuEngine(networks.disenmamba, preset.disenmamba)
    constant = partial(torch.tensor, device="cuda")
    examples = [networks.probes["tokens"][0]]
    batches = FIELD_BATCHES if preset.has_fields else BYTE_BATCHES
    scores = NetworkScores(preset, disenmamba, half_freeup(networks), constant)
    if not onnx_on_cuda:
        return GraphRunner(scores, examples, batches)

    from oddflow.models.freeup.runtime import OnnxFreeUp

    on_host = NetworkScores(preset, None, OnnxFreeUp(networks.freeup_onnx, cuda=True))
    runner = GraphRunner(lambda tokens: [scores.disenmamba(tokens)], examples, batches)

    def both(tokens: NDArray[Any]) -> list[Scores]:
        return [*runner(tokens), on_host.freeup(tokens)]

    return both


def neighbours_engine(neighbours: Neighbours) -> Callable[[Grids], Scores]:
    runner = GraphRunner(CudaNeighbours(neighbours).nearest, [neighbours.grids[0]], FIELD_BATCHES)

    def score(grids: Grids) -> Scores:
        distances, indices = runner(grids)
        return neighbours.mean_distance(distances, indices)

    return score
