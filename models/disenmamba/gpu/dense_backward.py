# Triton grows its tuples at compile time, and accepts no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, var-annotated"
"""The gradients of the kernels in `dense`, in the order that they run.

Each program sums the weights' gradients over its own tiles and writes them to its own slot. With
no atomic additions, a seed gives the same training run every time.
"""

import triton
import triton.language as tl

from oddflow.models.disenmamba.gpu.common import (
    cells,
    locate,
    matrix,
    normalise,
    normalise_backward,
    silu,
    silu_slope,
    step_of,
    transposed,
)
from oddflow.models.disenmamba.gpu.dense import earlier, selection_cells


@triton.jit(do_not_specialize=["tiles"])
def feed_forward_backward_kernel(
    fused: tl.tensor,
    widen: tl.tensor,
    widen_bias: tl.tensor,
    narrow: tl.tensor,
    d_h: tl.tensor,
    d_fused: tl.tensor,
    d_widen: tl.tensor,
    d_widen_bias: tl.tensor,
    d_narrow: tl.tensor,
    d_narrow_bias: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    first = tl.load(matrix(widen, 0, s.width, s.feed_forward))
    bias = tl.load(matrix(widen_bias, 0, 1, s.feed_forward))
    second_back = transposed(narrow, 0, s.feed_forward, s.width)
    d_first, d_second = tl.zeros_like(first), tl.zeros((s.feed_forward, s.width), tl.float32)
    d_first_bias, d_second_bias = tl.zeros_like(bias), tl.zeros((1, s.width), tl.float32)
    for tile in range(program, tiles, tl.num_programs(0)):
        flow, at, valid = locate(tile, s, rows)
        x, scale = normalise(tl.load(cells(fused, flow, at, s, s.width), valid[:, None], 0.0), True)
        d_output = tl.load(cells(d_h, flow, at, s, s.width), valid[:, None], 0.0)
        hidden = tl.maximum(tl.dot(x, first) + bias, 0.0)
        d_hidden = tl.where(hidden > 0, tl.dot(d_output, second_back), 0.0)
        d_second = tl.dot(tl.trans(hidden), d_output, d_second)
        d_first = tl.dot(tl.trans(x), d_hidden, d_first)
        d_second_bias += tl.sum(d_output, 0, keep_dims=True)
        d_first_bias += tl.sum(d_hidden, 0, keep_dims=True)
        d_x = normalise_backward(x, scale, tl.dot(d_hidden, tl.trans(first)), True)
        if s.residual:
            d_x += d_output
        tl.store(cells(d_fused, flow, at, s, s.width), d_x, valid[:, None])
    tl.store(matrix(d_widen, program, s.width, s.feed_forward), d_first)
    tl.store(matrix(d_widen_bias, program, 1, s.feed_forward), d_first_bias)
    tl.store(matrix(d_narrow, program, s.feed_forward, s.width), d_second)
    tl.store(matrix(d_narrow_bias, program, 1, s.width), d_second_bias)


@triton.jit(do_not_specialize=["tiles"])
def gate_backward_kernel(
    normal: tl.tensor,
    y: tl.tensor,
    gate: tl.tensor,
    fuse_backward: tl.tensor,
    d_fused: tl.tensor,
    d_sums: tl.tensor,
    d_y: tl.tensor,
    d_z: tl.tensor,
    d_gate: tl.tensor,
    d_fuse: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """d_z, the gradient before the gate's activation, is in token order for every view."""
    view, program = tl.program_id(0), tl.program_id(1)
    to_gate = tl.load(matrix(gate, view, s.width, s.inner))
    back = transposed(fuse_backward, view, s.inner, s.width)
    d_to_gate, d_to_fused = tl.zeros_like(to_gate), tl.zeros((s.inner, s.width), tl.float32)
    for tile in range(program, tiles, tl.num_programs(1)):
        flow, at, valid = locate(tile, s, rows)
        sequence, steps = flow * s.views + view, step_of(view, at, s)
        x = tl.load(cells(normal, flow, at, s, s.width), valid[:, None], 0.0)
        d_output = tl.load(cells(d_fused, flow, at, s, s.width), valid[:, None], 0.0)
        scanned = tl.load(cells(y, sequence, steps, s, s.inner), valid[:, None], 0.0)
        z = tl.dot(x, to_gate)
        opening = silu(z, y)
        d_gated = tl.dot(d_output, back) + tl.load(matrix(d_sums, sequence, 1, s.inner))
        d_opening = d_gated * scanned * silu_slope(z)
        tl.store(cells(d_y, sequence, steps, s, s.inner), d_gated * opening, valid[:, None])
        tl.store(cells(d_z, sequence, at, s, s.inner), d_opening, valid[:, None])
        d_to_fused = tl.dot(tl.trans(scanned * opening), d_output, d_to_fused)
        d_to_gate = tl.dot(tl.trans(x), d_opening, d_to_gate)
    tl.store(matrix(d_gate, program * s.views + view, s.width, s.inner), d_to_gate)
    tl.store(matrix(d_fuse, program * s.views + view, s.inner, s.width), d_to_fused)


@triton.jit(do_not_specialize=["tiles"])
def select_backward_kernel(
    normal: tl.tensor,
    convolve: tl.tensor,
    taps_bias: tl.tensor,
    select: tl.tensor,
    d_selection: tl.tensor,
    d_u: tl.tensor,
    d_convolve: tl.tensor,
    d_taps_bias: tl.tensor,
    d_select: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    """d_u becomes the gradient before the convolution's activation."""
    view, program = tl.program_id(0), tl.program_id(1)
    taps, d_taps = (), ()
    for tap in tl.static_range(s.conv):
        taps += (tl.load(matrix(convolve, view * s.conv + tap, s.width, s.inner)),)
        d_taps += (tl.zeros((s.width, s.inner), tl.float32),)
    bias = tl.load(matrix(taps_bias, view, 1, s.inner))
    back = transposed(select, view, s.inner, s.selection_block)
    d_bias, d_selector = tl.zeros_like(bias), tl.zeros((s.inner, s.selection_block), tl.float32)
    written = tl.arange(0, s.selection_block)[None, :] < 2 * s.state + s.rank
    for tile in range(program, tiles, tl.num_programs(1)):
        flow, at, valid = locate(tile, s, rows)
        sequence = flow * s.views + view
        x, seen = tl.broadcast_to(bias, rows, s.inner), ()
        for tap in tl.static_range(s.conv):
            seen += (earlier(normal, flow, view, at, tap, s),)
            x = tl.dot(seen[tap], taps[tap], x)
        d_chosen = tl.zeros((rows, s.selection_block), tl.float32)
        for group in tl.static_range(groups):
            pointers, mask = selection_cells(d_selection, sequence * groups + group, at, valid, s)
            d_chosen += tl.load(pointers, mask & written, 0.0)
        d_x = tl.load(cells(d_u, sequence, at, s, s.inner), valid[:, None], 0.0)
        d_x = tl.dot(d_chosen, back, d_x) * silu_slope(x)
        tl.store(cells(d_u, sequence, at, s, s.inner), d_x, valid[:, None])
        d_selector = tl.dot(tl.trans(silu(x, d_u)), d_chosen, d_selector)
        d_bias += tl.sum(d_x, 0, keep_dims=True)
        summed = ()
        for tap in tl.static_range(s.conv):
            summed += (tl.dot(tl.trans(seen[tap]), d_x, d_taps[tap]),)
        d_taps = summed
    slot = program * s.views + view
    for tap in tl.static_range(s.conv):
        tl.store(matrix(d_convolve, slot * s.conv + tap, s.width, s.inner), d_taps[tap])
    tl.store(matrix(d_taps_bias, slot, 1, s.inner), d_bias)
    tl.store(matrix(d_select, slot, s.inner, s.selection_block), d_selector)


@triton.jit(do_not_specialize=["tiles"])
def input_backward_kernel(
    h: tl.tensor,
    convolve: tl.tensor,
    gate: tl.tensor,
    d_x: tl.tensor,
    d_z: tl.tensor,
    d_fused: tl.tensor,
    d_h: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Gather each token's gradient from every view's gate and every tap that saw it."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        flow, at, valid = locate(tile, s, rows)
        d = tl.zeros((rows, s.width), tl.float32)
        for view in range(s.views):
            sequence, steps = flow * s.views + view, step_of(view, at, s)
            d_opening = tl.load(cells(d_z, sequence, at, s, s.inner), valid[:, None], 0.0)
            d = tl.dot(d_opening, transposed(gate, view, s.width, s.inner), d)
            for tap in range(s.conv):
                later = steps + (s.conv - 1 - tap)
                exists = valid & (later < s.tokens)
                d_seen = tl.load(cells(d_x, sequence, later, s, s.inner), exists[:, None], 0.0)
                d = tl.dot(d_seen, transposed(convolve, view * s.conv + tap, s.width, s.inner), d)
        if s.residual:
            x, scale = normalise(
                tl.load(cells(h, flow, at, s, s.width), valid[:, None], 0.0), False
            )
            d = normalise_backward(x, scale, d, False)
            d += tl.load(cells(d_fused, flow, at, s, s.width), valid[:, None], 0.0)
        tl.store(cells(d_h, flow, at, s, s.width), d, valid[:, None])
