"""The numba kernels as differentiable torch functions.

Every costly operation on a whole batch happens in a kernel, so torch needs only one thread.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.cpu import memory
from oddflow.models.disenmamba.cpu.memory import Trace
from oddflow.models.disenmamba.cpu.passes import Classifier, Encoder, checked
from oddflow.models.disenmamba.cpu.simd import Floats
from oddflow.models.disenmamba.fold import Blocks, Ends, FeedForwards, Folded
from oddflow.models.threads import in_parts


def encode(
    config: DisenMambaConfig, folded: Folded, tokens: Tensor, threads: int
) -> tuple[Tensor, Tensor]:
    """The last layer's [flows, tokens, width], and gated outputs summed: [flows, blocks, inner]."""
    weights = (*folded.blocks, *folded.feed_forwards, *folded.ends)
    h, sums = _Encode.apply(config, folded, tokens, threads, *weights)  # type: ignore[no-untyped-call]
    return h, sums


def surprise(ends: Ends, h: Tensor, targets: Tensor, threads: int) -> tuple[Tensor, Tensor]:
    """Negative log-likelihood, and entropy. Only the first has a gradient."""
    nll, entropy = _Surprise.apply(h, targets, threads, ends.head, ends.head_bias)  # type: ignore[no-untyped-call]
    return nll, entropy


def _arrays(*tensors: Tensor) -> list[Floats]:
    return [tensor.detach().numpy() for tensor in tensors]


def _part(trace: Trace, flows: slice) -> Trace:
    return Trace(*(array[flows] for array in trace))


def _summed(parts: list[list[Floats]], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Each thread's gradients added up, with their padding cut off."""
    return [
        torch.from_numpy(sum(rest, first)[..., : shape[-1]])
        for shape, (first, *rest) in zip(shapes, zip(*parts, strict=True), strict=True)
    ]


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        config: DisenMambaConfig,
        folded: Folded,
        tokens: Tensor,
        threads: int,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.threads = threads
        encoder = Encoder(
            config,
            Blocks(*_arrays(*folded.blocks)),
            FeedForwards(*_arrays(*folded.feed_forwards)),
            Ends(*_arrays(*folded.ends)),
        )
        flows = checked(tokens.numpy()).copy()
        trace = memory.trace(config, len(flows), flows.shape[1] // config.patch)
        in_parts(
            lambda at: encoder.forward(flows[at], _part(trace, at)),
            len(flows),
            ctx.threads,
        )
        ctx.saved = (
            encoder,
            flows,
            trace,
            *_arrays(folded.fuse_backward),
            [w.shape for w in weights],
        )
        return torch.from_numpy(trace.output), torch.from_numpy(trace.sums[:, :, 0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        encoder, flows, trace, fuse_backward, shapes = ctx.saved
        back = encoder.transposed(fuse_backward)
        d_h, d_gated = _arrays(d_output.contiguous(), d_sums[:, :, None].contiguous())
        parts = in_parts(
            lambda at: encoder.backward(back, flows[at], _part(trace, at), d_h[at], d_gated[at]),
            len(flows),
            ctx.threads,
        )
        return None, None, None, None, *_summed(parts, shapes)


class _Surprise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, targets: Tensor, threads: int, head: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.threads = threads
        classifier = Classifier(*_arrays(head, bias))
        (rows,), wanted = _arrays(h), checked(targets.numpy(), targets=True).copy()
        nll, entropy = (np.zeros(targets.shape, np.float32) for _ in range(2))
        in_parts(
            lambda at: classifier.forward(rows[at], wanted[at], nll[at], entropy[at]),
            len(rows),
            ctx.threads,
        )
        ctx.saved = classifier, rows, wanted, [head.shape, bias.shape]
        results = torch.from_numpy(nll), torch.from_numpy(entropy)
        ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_nll: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        classifier, rows, wanted, shapes = ctx.saved
        weights, d_h = d_nll.numpy(), memory.empty(*rows.shape)
        parts = in_parts(
            lambda at: classifier.backward(rows[at], wanted[at], weights[at], d_h[at]),
            len(rows),
            ctx.threads,
        )
        return torch.from_numpy(d_h), None, None, *_summed(parts, shapes)
