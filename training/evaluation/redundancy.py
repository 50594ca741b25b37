"""How much DisenMamba's views and branches repeat each other (its paper, section 4.4)."""

from __future__ import annotations

from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.folder import Networks
from oddflow.models.scoring import HALVES, hide, leading_bytes
from oddflow.models.torch_networks import with_weights
from oddflow.traffic.heads import Heads

Matrix = NDArray[np.float64]
Layer = dict[str, Matrix]  # by part of the layer: [views, flows, width]

MIN_HEADS = 3  # any two points are perfectly aligned
TOKENS_IN_A_BATCH = 1 << 14
COMPARED = {
    "views-views": ("views", "views"),
    "fusion-views": ("fused", "views"),
    "sum-views": ("sum", "views"),
    "shared-shared": ("shared", "shared"),
    "private-private": ("private", "private"),
    "shared-private": ("shared", "private"),
}


def cka(first: Matrix, second: Matrix) -> float:
    """Equation 1: linear centred kernel alignment of two [flows, width] matrices."""
    first, second = first - first.mean(0), second - second.mean(0)
    scale = np.linalg.norm(first.T @ first) * np.linalg.norm(second.T @ second)
    return float(np.linalg.norm(first.T @ second) ** 2 / scale) if scale else 0.0


def redundancy(networks: Networks, heads: Heads, device: str) -> list[dict[str, Any]]:
    """For each layer and kind of pair, the CKA of every such pair. Ablations lack some kinds."""
    layers = []
    for layer in _mean_tokens(networks, heads, device):
        layer["sum"] = layer["views"].sum(0, keepdims=True)
        similarities = {}
        for name, (one, other) in COMPARED.items():
            first, second = layer.get(one, ()), layer.get(other, ())
            pairs = combinations(first, 2) if one == other else product(first, second)
            if values := [cka(*pair) for pair in pairs]:
                similarities[name] = {"mean": float(np.mean(values)), "pairs": values}
        layers.append(similarities)
    return layers


@torch.no_grad()
def _mean_tokens(networks: Networks, heads: Heads, device: str) -> list[Layer]:
    """A flow stands for the mean of its tokens, as it does in the disentanglement loss."""
    preset = networks.preset
    tokens = preset.encode(heads)
    # A masked network sees each flow twice, as it does when it scores.
    shown = hide(tokens[:, None], HALVES)[0] if preset.has_fields else leading_bytes(tokens, preset)
    if len(heads) < MIN_HEADS or len(np.unique(tokens, axis=0)) < MIN_HEADS:
        raise ModelError(f"too few flows: CKA needs at least {MIN_HEADS} that differ")
    network = with_weights(DisenMamba(preset.disenmamba), networks.disenmamba).to(device)
    gathered: list[dict[str, list[Matrix]]] = [{} for _ in network.layers]
    for batch in torch.tensor(shown, device=device).split(TOKENS_IN_A_BATCH // shown[0].size):
        for layer, parts in zip(gathered, network.representations(batch), strict=True):
            for name, part in parts._replace(fused=parts.fused[None])._asdict().items():
                if part is not None:
                    layer.setdefault(name, []).append(part.mean((2, 3)).double().cpu().numpy())

    def by_flow(batches: list[Matrix]) -> Matrix:
        passes = np.concatenate(batches, axis=1)
        means: Matrix = passes.reshape(len(passes), len(heads), -1, passes.shape[-1]).mean(2)
        return means

    return [{name: by_flow(batches) for name, batches in layer.items()} for layer in gathered]
