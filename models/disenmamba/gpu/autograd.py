"""The Triton kernels as a differentiable torch function: float32, with TF32 matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from oddflow.models.disenmamba.config import NORM_EPSILON, DisenMambaConfig
from oddflow.models.disenmamba.fold import Folded
from oddflow.models.disenmamba.gpu import layers
from oddflow.models.disenmamba.gpu.common import Sizes
from oddflow.models.disenmamba.gpu.layers import Saved, Weights


def encode(config: DisenMambaConfig, folded: Folded, embedded: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's [flows, tokens, width], and gated outputs summed: [flows, blocks, inner]."""
    weights = layers.pack(folded, config, torch.float32)
    back = folded.fuse_backward.detach().contiguous().view_as(weights.fuse)
    sizes = layers.sizes(config, embedded.shape[1])
    with torch.cuda.device_of(embedded):
        h, sums = _Encode.apply(sizes, back, embedded.flatten(1, 2).contiguous(), *weights)  # type: ignore[no-untyped-call]
    return h, sums


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, s: Sizes, back: Tensor, h: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        weights = Weights(*tensors)
        normal = functional.rms_norm(h, [s.width], eps=NORM_EPSILON) if s.residual else h
        kept: list[Tensor] = []
        sums = []
        for layer in range(len(back)):
            h, normal, saved = layers.forward(weights.layer(layer), h, normal, s)
            sums.append(saved.sums.sum(1))
            kept += saved
        ctx.sizes = s
        ctx.save_for_backward(back, *weights, *kept)
        return h, torch.cat(sums, dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_h: Tensor, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        back, *rest = ctx.saved_tensors
        weights, kept = Weights(*rest[: len(Weights._fields)]), rest[len(Weights._fields) :]
        d_h, d_layers, each = d_h.contiguous(), [], len(Saved._fields)
        for layer, d_gated in reversed(list(enumerate(d_sums.chunk(len(back), dim=1)))):
            saved = Saved(*kept[layer * each : (layer + 1) * each])
            d_h, d_weights = layers.backward(
                weights.layer(layer), back[layer], saved, d_h, d_gated.contiguous(), ctx.sizes
            )
            d_layers.append(d_weights)
        return None, None, d_h, *(torch.stack(d) for d in zip(*reversed(d_layers), strict=True))
