"""The launches that make up one layer, forward and backward."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.fold import Folded
from oddflow.models.disenmamba.gpu import dense, dense_backward, scan
from oddflow.models.disenmamba.gpu.common import Sizes

WARP = 32
T = dict(
    sel_rows=64,
    sel_warps=4,
    sel_stages=2,
    sel_per=4,
    mix_rows=64,
    mix_warps=4,
    mix_stages=1,
    mix_per=4,
    mix_unroll=True,
    per_lane=2,
    ahead=8,
    early=True,
    level=2,
    unroll=4,
    scan_warps=1,
    sel_dtype=torch.float16,
    busy=8,
    min_segment=32,
    interval=8,
    group=16,
    ffb=(64, 4, 1),
    gb=(64, 4, 1),
    sb=(64, 8, 1),
    ib=(64, 4, 2),
    b_per=2,
    head=(64, 4, 64, 4),
)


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


def sizes(config: DisenMambaConfig, packets: int, dtype: torch.dtype) -> Sizes:
    columns, piece = (
        2 * config.state + config.step_rank,
        16 // (4 if dtype == torch.float32 else T["sel_dtype"].itemsize),
    )
    return Sizes(
        packets=packets, length=config.length, tokens=packets * config.length, views=config.views,
        width=config.width, inner=config.inner, conv=config.conv, state=config.state,
        rank=config.step_rank, selection=triton.cdiv(columns, piece) * piece,
        selection_block=triton.next_power_of_2(columns), feed_forward=config.feed_forward,
        residual=config.residual, fixed_decay=config.fixed_decay,
    )  # fmt: skip


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter, on a CPU, counts as one."""
    if device.type == "cpu":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def count_tiles(h: Tensor, rows: int) -> int:
    return len(h) * int(triton.cdiv(h.shape[1], rows))


def _select(w: Weights, normal: Tensor, s: Sizes) -> tuple[Tensor, Tensor]:
    # The scan reads one step ahead, so both arrays have a spare row past their end.
    u, selection = (
        normal.new_empty(len(normal) * s.views * s.tokens + 1, width, dtype=dt)[:-1].view(
            -1, s.tokens, width
        )
        for width, dt in (
            (s.inner, normal.dtype),
            (s.selection, torch.float32 if normal.dtype == torch.float32 else T["sel_dtype"]),
        )
    )
    tiles = count_tiles(normal, T["sel_rows"])
    programs = min(tiles, triton.cdiv(T["sel_per"] * multiprocessors(u.device), s.views))
    dense.select_kernel[s.views, programs](
        normal, w.convolve, w.taps_bias, w.select, u, selection, tiles, s.constants, T["sel_rows"],
        num_warps=T["sel_warps"], num_stages=T["sel_stages"],
    )  # fmt: skip
    return u, selection


def _scan(
    w: Weights, u: Tensor, selection: Tensor, y: Tensor, checkpoints: Tensor | None, s: Sizes
) -> None:
    per_lane, lanes = T["per_lane"], WARP * T["scan_warps"]
    programs = triton.cdiv(len(u) * s.inner // per_lane, lanes)
    segments = T["busy"] * multiprocessors(u.device) // (programs * T["scan_warps"])
    # Scanning twice pays only from three segments up.
    segment = max(triton.cdiv(s.tokens, segments), T["min_segment"]) if segments > 2 else s.tokens
    segments = triton.cdiv(s.tokens, segment)

    def launch(count: int, *outputs: Tensor | None) -> None:
        scan.scan_kernel[programs, count](
            u, selection, w.channels, *outputs, len(u), segment, s.constants, lanes, per_lane, math.gcd(s.tokens, T["interval"]),
            T["ahead"], T["early"], T["level"], T["unroll"], num_warps=T["scan_warps"],
        )  # fmt: skip

    summaries = None
    if segments > 1:
        summaries = w.channels.new_empty(len(u), segments, s.state + 1, s.inner)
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
) -> tuple[Tensor, Tensor]:
    next_h, next_normal = token_arrays(h, h.shape, s)
    tiles = count_tiles(h, T["mix_rows"])
    dense.mix_kernel[(min(tiles, T["mix_per"] * multiprocessors(h.device)),)](
        h, normal, y, w.gate, w.fuse, w.widen, w.widen_bias, w.narrow, w.narrow_bias, next_h,
        next_normal, fused, sums, tiles, s.constants, T["mix_rows"], T["mix_unroll"] and fused is None,
        num_warps=T["mix_warps"], num_stages=T["mix_stages"],
    )  # fmt: skip
    return next_h, next_normal


def token_arrays(like: Tensor, shape: tuple[int, ...], s: Sizes) -> tuple[Tensor, Tensor]:
    """Room for a layer's input, and for the normalised copy that its blocks read."""
    h = like.new_empty(shape)
    return h, like.new_empty(shape) if s.residual else h


def infer(w: Weights, h: Tensor, normal: Tensor, s: Sizes) -> tuple[Tensor, Tensor]:
    """One layer: the next h and its normalised copy."""
    u, selection = _select(w, normal, s)
    _scan(w, u, selection, u, None, s)
    return _mix(w, h, normal, u, None, None, s)


def forward(w: Weights, h: Tensor, normal: Tensor, s: Sizes) -> tuple[Tensor, Tensor, Saved]:
    """As `infer`, keeping what `backward` needs."""
    u, selection = _select(w, normal, s)
    y, fused = torch.empty_like(u), torch.empty_like(h)
    checkpoints = h.new_empty(
        len(u), triton.cdiv(s.tokens, math.gcd(s.tokens, T["interval"])), s.state, s.inner
    )
    sums = h.new_empty(len(h), triton.cdiv(s.tokens, T["mix_rows"]), s.views, s.inner)
    _scan(w, u, selection, y, checkpoints, s)
    saved = Saved(h, normal, u, selection, y, checkpoints, fused, sums)
    return *_mix(w, h, normal, y, fused, sums, s), saved


def backward(
    w: Weights, fuse_backward: Tensor, saved: Saved, d_output: Tensor, d_sums: Tensor, s: Sizes
) -> tuple[Tensor, Weights]:
    """The gradients of one layer's input and weights."""
    h, normal, u, selection, y, checkpoints, fused, _ = saved
    programs = min(count_tiles(h, 64), T["b_per"] * multiprocessors(h.device))
    per_view = triton.cdiv(programs, s.views)
    # Every program, or for `channels` every flow, writes its own copy of a weight's gradient.
    copies = (per_view, per_view, per_view, len(h), per_view, per_view, *[programs] * 4)
    d = Weights(*(x.new_empty(count, *x.shape) for count, x in zip(copies, w, strict=True)))
    d_fused, d_h, d_u, d_z = (torch.empty_like(x) for x in (h, h, u, u))
    group = min(s.inner, T["group"])
    groups = s.inner // group
    d_selection = selection.new_empty(len(u) * groups, s.tokens, s.selection)

    rows, warps, stages = T["ffb"]
    dense_backward.feed_forward_backward_kernel[(programs,)](
        fused, w.widen, w.widen_bias, w.narrow, d_output, d_fused, d.widen, d.widen_bias, d.narrow,
        d.narrow_bias, count_tiles(h, rows), s.constants, rows, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    rows, warps, stages = T["gb"]
    dense_backward.gate_backward_kernel[s.views, per_view](
        normal, y, w.gate, fuse_backward, d_fused, d_sums, d_u, d_z, d.gate, d.fuse,
        count_tiles(h, rows), s.constants, rows, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    scan.scan_backward_kernel[(len(d_selection),)](
        u, selection, w.channels, checkpoints, d_u, d_selection, d.channels, s.constants, group, math.gcd(s.tokens, T["interval"]),
        num_warps=1,
    )  # fmt: skip
    rows, warps, stages = T["sb"]
    dense_backward.select_backward_kernel[s.views, per_view](
        normal, w.convolve, w.taps_bias, w.select, d_selection, d_u, d.convolve, d.taps_bias,
        d.select, count_tiles(h, rows), s.constants, rows, groups, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    rows, warps, stages = T["ib"]
    dense_backward.input_backward_kernel[(count_tiles(h, rows),)](
        h,
        w.convolve,
        w.gate,
        d_u,
        d_z,
        d_fused,
        d_h,
        s.constants,
        rows,
        num_warps=warps,
        num_stages=stages,
    )
    return d_h, Weights(*(gradient.sum(0) for gradient in d))
