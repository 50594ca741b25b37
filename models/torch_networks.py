"""The two networks in float32 torch, built from stored weights."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from oddflow.models.disenmamba.network import Backend, DisenMamba
from oddflow.models.folder import Arrays, Networks
from oddflow.models.freeup.network import FreeUp
from oddflow.models.presets import Preset
from oddflow.models.scoring import NetworkScores

Network = TypeVar("Network", bound=nn.Module)
TOKENS_IN_A_BATCH = {"cpu": 1 << 16, "cuda": 1 << 23}
FLOWS_IN_A_BATCH = 2048  # at most: a field grid has half a megabyte of logits


def weights_of(network: nn.Module) -> Arrays:
    return {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}


def with_weights(network: Network, weights: Arrays) -> Network:
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return network


def in_batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    flows = TOKENS_IN_A_BATCH[tokens.device.type] // tokens.shape[1]
    return tuple(tokens.split(min(flows, FLOWS_IN_A_BATCH)))


class TorchNetworks:
    """Raw scores from the torch networks themselves, on whichever device they are."""

    def __init__(self, preset: Preset, disenmamba: DisenMamba, freeup: FreeUp) -> None:
        self._device = disenmamba.position.device
        self._scores = NetworkScores(preset, disenmamba, freeup, self._tensor)

    @staticmethod
    def stored(networks: Networks, device: str, backend: Backend = "kernels") -> TorchNetworks:
        preset = networks.preset
        disenmamba = with_weights(DisenMamba(preset.disenmamba, backend), networks.disenmamba)
        freeup = with_weights(FreeUp(preset.freeup), networks.freeup)
        return TorchNetworks(preset, disenmamba.to(device), freeup.to(device))

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(array, device=self._device)

    @torch.no_grad()
    def __call__(self, tokens: NDArray[Any]) -> tuple[NDArray[np.float32], ...]:
        batches = in_batches(self._tensor(tokens))
        columns = zip(*(self._scores(batch) for batch in batches), strict=True)
        return tuple(torch.cat(column).cpu().numpy() for column in columns)
