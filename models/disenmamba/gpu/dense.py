# Triton grows its tuples at compile time, and accepts no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, var-annotated"
"""The matrix products of a layer: one kernel before the scan and one after.

Arrays of tokens are [flows, tokens, width]. Arrays that the scan touches are
[flows * views, tokens, ...], each view in the order that it reads.
"""

import triton
import triton.language as tl

from oddflow.models.disenmamba.gpu.common import (
    cells,
    locate,
    matrix,
    narrowed,
    normalise,
    silu,
    step_of,
    token_at,
)


@triton.jit
def earlier(
    normal: tl.tensor,
    flow: tl.tensor,
    view: tl.tensor,
    at: tl.tensor,
    tap: tl.constexpr,
    s: tl.constexpr,
) -> tl.tensor:
    """The tokens that one tap of a view's convolution sees at steps `at`."""
    step = at + (tap + 1 - s.conv)
    exists = (step >= 0) & (step < s.tokens)
    return tl.load(cells(normal, flow, token_at(view, step, s), s, s.width), exists[:, None], 0.0)


@triton.jit
def selection_cells(
    base: tl.tensor, sequence: tl.tensor, at: tl.tensor, valid: tl.tensor, s: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, s.selection_block)[None, :]
    pointers = base + sequence * (s.tokens * s.selection) + (at[:, None] * s.selection + columns)
    return pointers, valid[:, None] & (columns < s.selection)


@triton.jit(do_not_specialize=["tiles"])
def select_kernel(
    normal: tl.tensor,
    convolve: tl.tensor,
    taps_bias: tl.tensor,
    select: tl.tensor,
    u: tl.tensor,
    selection: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """The scan's input u and its selection. The convolution is folded into the projection."""
    view = tl.program_id(0)
    taps = ()
    for tap in tl.static_range(s.conv):
        taps += (tl.load(matrix(convolve, view * s.conv + tap, s.width, s.inner)),)
    bias = tl.load(matrix(taps_bias, view, 1, s.inner))
    selector = tl.load(matrix(select, view, s.inner, s.selection_block))
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        flow, at, valid = locate(tile, s, rows)
        x = tl.broadcast_to(bias, rows, s.inner)
        for tap in tl.static_range(s.conv):
            x = tl.dot(earlier(normal, flow, view, at, tap, s), taps[tap], x)
        x = narrowed(silu(x, u), u)
        sequence = flow * s.views + view
        tl.store(cells(u, sequence, at, s, s.inner), x, valid[:, None])
        pointers, mask = selection_cells(selection, sequence, at, valid, s)
        tl.store(pointers, narrowed(tl.dot(x, selector), selection), mask)


@triton.jit
def store_tokens(
    x: tl.tensor,
    h: tl.tensor,
    normal: tl.tensor,
    flow: tl.tensor,
    at: tl.tensor,
    valid: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write a layer's input. Without residual connections, h and `normal` are one array."""
    tl.store(cells(h, flow, at, s, s.width), narrowed(x, h), valid[:, None])
    if s.residual:
        scaled, _ = normalise(x, False)
        tl.store(cells(normal, flow, at, s, s.width), scaled, valid[:, None])


@triton.jit(do_not_specialize=["tiles"])
def mix_kernel(
    h: tl.tensor,
    normal: tl.tensor,
    y: tl.tensor,
    gate: tl.tensor,
    fuse: tl.tensor,
    widen: tl.tensor,
    widen_bias: tl.tensor,
    narrow: tl.tensor,
    narrow_bias: tl.tensor,
    next_h: tl.tensor,
    next_normal: tl.tensor,
    saved_fused: tl.tensor,
    sums: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
    resident: tl.constexpr,
) -> None:
    """Gate the views, fuse them, and run the feed-forward network.

    Training also gets the fused tokens, and `sums`: [tiles, views, inner] of the gated outputs.
    """
    first = tl.load(matrix(widen, 0, s.width, s.feed_forward))
    second = tl.load(matrix(narrow, 0, s.feed_forward, s.width))
    kept = ()
    for view in tl.static_range(s.views * resident):
        kept += (_view_weights(gate, fuse, view, s),)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        flow, at, valid = locate(tile, s, rows)
        x = tl.load(cells(normal, flow, at, s, s.width), valid[:, None], 0.0)
        if s.residual:
            fused = tl.load(cells(h, flow, at, s, s.width), valid[:, None], 0.0).to(tl.float32)
        else:
            fused = tl.zeros((rows, s.width), tl.float32)
        # All loads first: the compiler moves none of them past a barrier.
        scanned = ()
        for view in tl.static_range(s.views):
            pointers = cells(y, flow * s.views + view, step_of(view, at, s), s, s.inner)
            scanned += (tl.load(pointers, valid[:, None], 0.0),)
        for view in tl.static_range(s.views):
            to_gate, to_fused = kept[view] if resident else _view_weights(gate, fuse, view, s)
            gated = scanned[view] * silu(tl.dot(x, to_gate), y)
            if sums is not None:
                tl.store(
                    matrix(sums, tile * s.views + view, 1, s.inner),
                    tl.sum(gated, 0, keep_dims=True),
                )
            fused = tl.dot(narrowed(gated, y), to_fused, fused)
        if saved_fused is not None:
            tl.store(cells(saved_fused, flow, at, s, s.width), fused, valid[:, None])

        centred, _scale = normalise(fused, True)
        hidden = tl.dot(centred.to(x.dtype), first) + tl.load(
            matrix(widen_bias, 0, 1, s.feed_forward)
        )
        output = tl.dot(narrowed(tl.maximum(hidden, 0.0), h), second)
        output += tl.load(matrix(narrow_bias, 0, 1, s.width))
        if s.residual:
            output += fused
        store_tokens(output, next_h, next_normal, flow, at, valid, s)


@triton.jit
def _view_weights(
    gate: tl.tensor, fuse: tl.tensor, view: tl.constexpr, s: tl.constexpr
) -> tl.tuple:
    return tl.load(matrix(gate, view, s.width, s.inner)), tl.load(
        matrix(fuse, view, s.inner, s.width)
    )
