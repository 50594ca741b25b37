"""The numba kernels as differentiable torch functions."""

from typing import Any

import torch
from torch import Tensor

from oddflow.models.disenmamba.cpu.scan import scan_backward, scan_forward
from oddflow.models.disenmamba.cpu.threads import in_parts


def _run(kernel: Any, *tensors: Tensor) -> None:
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    in_parts(
        lambda start, stop: kernel(*(x[start:stop] if x.ndim == 3 else x for x in arrays)),
        len(arrays[0]),
        torch.get_num_threads(),
    )


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        inputs = [x.contiguous() for x in (u, step, a.T, b, c)]
        ctx.save_for_backward(*inputs)
        y = u.new_empty(u.shape)
        _run(scan_forward, *inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        u, step, a, b, c = ctx.saved_tensors
        du, dstep, db, dc = (torch.empty_like(x) for x in (u, step, b, c))
        da = a.new_empty(len(u), *a.shape)
        _run(scan_backward, u, step, a, b, c, dy, du, dstep, da, db, dc)
        return du, dstep, da.sum(0).T, db, dc
