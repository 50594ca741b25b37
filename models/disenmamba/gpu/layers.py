"""The launches that make up one layer, forward and backward."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.fold import Folded
from oddflow.models.disenmamba.gpu import dense, dense_backward, scan, tuning
from oddflow.models.disenmamba.gpu.common import Sizes
from oddflow.models.disenmamba.gpu.tuning import Scanning, Tiling

WARP = 32
LOAD_BYTES = 16
# Every thread of the scan reads B and C. Converting them from halves would double a small scan.
SELECTION_DTYPE = torch.float32
# Shared memory that mix_kernel may fill with the views' weights, to load them only once.
RESIDENT_BYTES = 32 * 1024


class Weights(NamedTuple):
    """As in `fold`. The first axis is layers, and the blocks' second is views."""

    convolve: Tensor  # [conv, width, inner]: each tap times the projection
    taps_bias: Tensor
    select: Tensor  # padded to Sizes.selection_block
    channels: Tensor  # see `scan`
    gate: Tensor  # [width, inner]
    fuse: Tensor
    widen: Tensor
    widen_bias: Tensor
    narrow: Tensor
    narrow_bias: Tensor

    def layer(self, index: int) -> "Weights":
        return Weights(*(weight[index] for weight in self))


class Saved(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    h: Tensor
    normal: Tensor
    u: Tensor
    selection: Tensor
    y: Tensor
    checkpoints: Tensor
    fused: Tensor
    sums: Tensor  # [flows, tiles, views, inner]


def pack(folded: Folded, config: DisenMambaConfig, dtype: torch.dtype) -> Weights:
    """Matrices in `dtype`; biases and the scan's weights in float32."""
    b, f = folded.blocks, folded.feed_forwards
    project, gate = b.project.chunk(2, dim=-1)
    columns = b.select.shape[-1]
    blocks = (
        (project[:, None] * b.taps[:, :, None]).to(dtype),
        b.taps_bias,
        functional.pad(b.select, (0, triton.next_power_of_2(columns) - columns)).to(dtype),
        torch.cat([b.rates, b.step, b.step_bias, b.skip], dim=1),
        gate.to(dtype),
        b.fuse.to(dtype),
    )
    rest = (f.widen.to(dtype), f.widen_bias, f.narrow.to(dtype), f.narrow_bias)
    by_view = (weight.unflatten(0, (config.layers, config.views)) for weight in blocks)
    return Weights(*(weight.contiguous() for weight in (*by_view, *rest)))


def sizes(config: DisenMambaConfig, packets: int) -> Sizes:
    columns, piece = 2 * config.state + config.step_rank, LOAD_BYTES // SELECTION_DTYPE.itemsize
    return Sizes(
        packets=packets, length=config.length, tokens=packets * config.length, views=config.views,
        width=config.width, inner=config.inner, conv=config.conv, state=config.state,
        rank=config.step_rank, selection=triton.cdiv(columns, piece) * piece,
        selection_block=triton.next_power_of_2(columns), feed_forward=config.feed_forward,
        residual=config.residual, fixed_decay=config.fixed_decay, patch=config.patch,
    )  # fmt: skip


def token_arrays(like: Tensor, flows: int, s: Sizes) -> tuple[Tensor, Tensor]:
    """Room for a layer's input, and for the normalised copy that its blocks read."""
    h = like.new_empty(flows, s.tokens, s.width)
    return h, torch.empty_like(h) if s.residual else h


def infer(w: Weights, h: Tensor, normal: Tensor, s: Sizes) -> tuple[Tensor, Tensor]:
    """One layer: the next h and its normalised copy."""
    u, selection = _select(w, normal, s, tuning.SELECT)
    _scan(w, u, selection, u, None, s, tuning.SCAN)
    return _mix(w, h, normal, u, None, None, s, tuning.MIX)


def forward(w: Weights, h: Tensor, normal: Tensor, s: Sizes) -> tuple[Tensor, Tensor, Saved]:
    """As `infer`, keeping what `backward` needs."""
    u, selection = _select(w, normal, s, tuning.TRAINING_SELECT)
    y, fused = torch.empty_like(u), torch.empty_like(h)
    checkpoints = h.new_empty(len(u), s.tokens // _interval(s), s.state, s.inner)
    sums = h.new_empty(tuning.TRAINING_MIX.tiles(h), s.views, s.inner).unflatten(0, (len(h), -1))
    _scan(w, u, selection, y, checkpoints, s, tuning.TRAINING_SCAN)
    saved = Saved(h, normal, u, selection, y, checkpoints, fused, sums)
    return *_mix(w, h, normal, y, fused, sums, s, tuning.TRAINING_MIX), saved


def backward(
    w: Weights, fuse_backward: Tensor, saved: Saved, d_output: Tensor, d_sums: Tensor, s: Sizes
) -> tuple[Tensor, Weights]:
    """The gradients of one layer's input and weights."""
    h, normal, u, selection, y, checkpoints, fused, _ = saved
    feeding, gating, selecting = (
        tuning.FEED_FORWARD_BACKWARD,
        tuning.GATE_BACKWARD,
        tuning.SELECT_BACKWARD,
    )
    feeders, gaters, selectors = (
        feeding.programs(h),
        gating.programs(h, s.views),
        selecting.programs(h, s.views),
    )
    # Every program, or for `channels` every flow, writes its own copy of a weight's gradient.
    copies = (*[selectors] * 3, len(h), *[gaters] * 2, *[feeders] * 4)
    d = Weights(*(x.new_empty(count, *x.shape) for count, x in zip(copies, w, strict=True)))
    d_fused, d_h, d_u, d_z = (torch.empty_like(x) for x in (h, h, u, u))
    group = min(s.inner, max(1, tuning.SCAN_BACKWARD.states // s.state))
    groups = s.inner // group
    d_selection = selection.new_empty(len(u) * groups, s.tokens, s.selection)

    dense_backward.feed_forward_backward_kernel[(feeders,)](
        fused, w.widen, w.widen_bias, w.narrow, d_output, d_fused, d.widen, d.widen_bias, d.narrow,
        d.narrow_bias, feeding.tiles(h), s.constants, **feeding.options,
    )  # fmt: skip
    dense_backward.gate_backward_kernel[s.views, gaters](
        normal, y, w.gate, fuse_backward, d_fused, d_sums, d_u, d_z, d.gate, d.fuse,
        gating.tiles(h), s.constants, **gating.options,
    )  # fmt: skip
    scan.scan_backward_kernel[(len(d_selection),)](
        u, selection, w.channels, checkpoints, d_u, d_selection, d.channels, s.constants, group,
        _interval(s), num_warps=1,
    )  # fmt: skip
    dense_backward.select_backward_kernel[s.views, selectors](
        normal, w.convolve, w.taps_bias, w.select, d_selection, d_u, d.convolve, d.taps_bias,
        d.select, selecting.tiles(h), s.constants, groups=groups, **selecting.options,
    )  # fmt: skip
    tiling = tuning.INPUT_BACKWARD
    dense_backward.input_backward_kernel[(tiling.programs(h),)](
        h, w.convolve, w.gate, d_u, d_z, d_fused, d_h, tiling.tiles(h), s.constants,
        **tiling.options,
    )  # fmt: skip
    return d_h, Weights(*(gradient.sum(0) for gradient in d))


def _interval(s: Sizes) -> int:
    return math.gcd(s.tokens, tuning.SCAN_BACKWARD.interval)


def _select(w: Weights, normal: Tensor, s: Sizes, tiling: Tiling) -> tuple[Tensor, Tensor]:
    # The scan reads ahead, so both arrays have spare rows past their end.
    rows = len(normal) * s.views * s.tokens
    spare = 1 + max(tuning.SCAN.ahead, tuning.TRAINING_SCAN.ahead)
    u, selection = (
        normal.new_empty(rows + spare, width, dtype=dt)[:rows].view(-1, s.tokens, width)
        for width, dt in ((s.inner, normal.dtype), (s.selection, SELECTION_DTYPE))
    )
    dense.select_kernel[s.views, tiling.programs(normal, s.views)](
        normal, w.convolve, w.taps_bias, w.select, u, selection, tiling.tiles(normal), s.constants,
        **tiling.options,
    )  # fmt: skip
    return u, selection


def _scan(
    w: Weights,
    u: Tensor,
    selection: Tensor,
    y: Tensor,
    checkpoints: Tensor | None,
    s: Sizes,
    how: Scanning,
) -> None:
    warps = triton.cdiv(len(u) * s.inner // how.per_lane, WARP)
    segments = tuning.BUSY_WARPS * tuning.multiprocessors(u.device) // warps
    # Scanning twice pays only from three segments up.
    segment = (
        max(triton.cdiv(s.tokens, segments), tuning.SHORTEST_SEGMENT) if segments > 2 else s.tokens
    )
    segments = triton.cdiv(s.tokens, segment)

    def launch(count: int, *outputs: Tensor | None) -> None:
        scan.scan_kernel[warps, count](
            u, selection, w.channels, *outputs, len(u), segment, s.constants, WARP, how.per_lane,
            _interval(s), how.ahead, how.unroll, num_warps=1, maxnreg=how.registers,
        )  # fmt: skip

    # One segment has no summary to read. It takes the same kernel, to spare a compilation.
    summaries = w.channels.new_empty(len(u) if segments > 1 else 0, segments, s.state + 1, s.inner)
    if segments > 1:
        launch(segments - 1, None, summaries, None)
    launch(segments, y, summaries, checkpoints)


def _mix(
    w: Weights,
    h: Tensor,
    normal: Tensor,
    y: Tensor,
    fused: Tensor | None,
    sums: Tensor | None,
    s: Sizes,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    next_h, next_normal = token_arrays(h, len(h), s)
    dense.mix_kernel[(tiling.programs(h),)](
        h, normal, y, w.gate, w.fuse, w.widen, w.widen_bias, w.narrow, w.narrow_bias, next_h,
        next_normal, fused, sums, tiling.tiles(h), s.constants,
        resident=w.gate.nbytes + w.fuse.nbytes <= RESIDENT_BYTES, **tiling.options,
    )  # fmt: skip
    return next_h, next_normal
