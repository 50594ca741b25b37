"""The standard Mamba block (Gu and Dao, 2024), with mamba-ssm's keys and initialisation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddflow.models.disenmamba.config import DisenMambaConfig

SMALLEST_STEP, LARGEST_STEP = 1e-3, 1e-1


def selective_scan(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """h[t] = exp(step[t] a) h[t-1] + step[t] b[t] u[t], and y[t] = c[t] . h[t] (appendix C).

    u, step and y: [batch, time, channels]. a: [channels, state]. b and c: [batch, time, state].
    """
    state = u.new_zeros(len(u), *a.shape)
    outputs = []
    for u_t, step_t, b_t, c_t in zip(*(x.unbind(1) for x in (u, step, b, c)), strict=True):
        decay = torch.exp(step_t[:, :, None] * a)
        state = decay * state + (step_t * u_t)[:, :, None] * b_t[:, None, :]
        outputs.append((state * c_t[:, None, :]).sum(-1))
    return torch.stack(outputs, dim=1)


class MambaBlock(nn.Module):
    """Maps [batch, time, width] to the same shape, causally."""

    def __init__(self, config: DisenMambaConfig) -> None:
        super().__init__()
        self.config = config
        inner, rank = config.inner, config.step_rank
        self.in_proj = nn.Linear(config.width, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, config.conv, groups=inner, padding=config.conv - 1)
        self.x_proj = nn.Linear(inner, rank + 2 * config.state, bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, config.width, bias=False)
        rates = torch.arange(1.0, config.state + 1).repeat(inner, 1)
        self.A_log = nn.Parameter(rates.log(), requires_grad=not config.fixed_decay)
        self.D = nn.Parameter(torch.ones(inner))

        # Steps start log-uniform; the bias is their inverse under softplus.
        steps = torch.empty(inner).uniform_(math.log(SMALLEST_STEP), math.log(LARGEST_STEP)).exp()
        self.dt_proj.bias = nn.Parameter(torch.expm1(steps).log())
        nn.init.uniform_(self.dt_proj.weight, -(rank**-0.5), rank**-0.5)

    def forward(self, sequence: Tensor, mamba_ssm: bool = False) -> Tensor:
        if mamba_ssm:
            return self._on_mamba_ssm(sequence)
        x, gate = self.in_proj(sequence).chunk(2, dim=-1)
        u = functional.silu(self.conv1d(x.mT)[..., : sequence.shape[1]].mT)
        sizes = [self.config.step_rank, self.config.state, self.config.state]
        low_rank_step, b, c = self.x_proj(u).split(sizes, dim=-1)
        step = functional.softplus(self.dt_proj(low_rank_step))
        y = selective_scan(u, step, -self.A_log.exp(), b, c) + self.D * u
        output: Tensor = self.out_proj(y * functional.silu(gate))
        return output

    def _on_mamba_ssm(self, sequence: Tensor) -> Tensor:
        """The fused path of mamba-ssm's own block. It needs CUDA and causal-conv1d."""
        from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn

        # Its kernels want time as the contiguous axis.
        projected = self.in_proj.weight @ sequence.flatten(0, 1).T
        output: Tensor = mamba_inner_fn(
            projected.unflatten(1, sequence.shape[:2]).transpose(0, 1),
            self.conv1d.weight, self.conv1d.bias, self.x_proj.weight, self.dt_proj.weight,
            self.out_proj.weight, None, -self.A_log.float().exp(),
            D=self.D.float(), delta_bias=self.dt_proj.bias.float(), delta_softplus=True,
        )  # fmt: skip
        return output
