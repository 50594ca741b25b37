"""One view's Mamba block over one flow, a chunk at a time.

A chunk projects the few tokens before it again for its convolution, so that only the scan's state
links it to other chunks. The backward pass recomputes each chunk from that state, which is faster
than fetching saved activations from memory.
"""

from typing import NamedTuple

import numpy as np

from oddflow.models.disenmamba.cpu.dense import ADD, SET, clear, copy, matmul
from oddflow.models.disenmamba.cpu.memory import CHUNK, BlockGradients, BlockWork, Indices
from oddflow.models.disenmamba.cpu.scan import scan, scan_backward
from oddflow.models.disenmamba.cpu.simd import (
    LANES,
    Floats,
    accumulate,
    load,
    routine,
    sigmoid,
    spread,
    store,
)
from oddflow.models.disenmamba.fold import Blocks


class Transposed(NamedTuple):
    """The matrices that gradients are multiplied by."""

    project: Floats
    select: Floats
    fuse: Floats
    widen: Floats
    narrow: Floats


@routine
def one_block(b: Blocks, i: int) -> Blocks:
    return Blocks(
        b.project[i], b.taps[i], b.taps_bias[i], b.select[i], b.step[i], b.step_bias[i],
        b.rates[i], b.skip[i], b.fuse[i],
    )  # fmt: skip


@routine
def _gather(flow: Floats, order: Indices, start: int, stop: int, chunk: Floats) -> None:
    """The tokens that a view reads at steps start to stop. Those before step 0 are zero."""
    for t in range(start, stop):
        for column in range(0, flow.shape[1], LANES):
            store(chunk, t - start, column, load(flow, order[t], column) if t >= 0 else spread(0.0))


@routine
def _scatter_add(chunk: Floats, order: Indices, start: int, stop: int, flow: Floats) -> None:
    for t in range(max(start, 0), stop):
        for column in range(0, flow.shape[1], LANES):
            accumulate(flow, order[t], column, load(chunk, t - start, column))


@routine
def _select(
    block: Blocks, normal: Floats, order: Indices, start: int, count: int, work: BlockWork
) -> None:
    """Everything before the scan: projection, convolution, and the selection of B, C and step."""
    halo = len(work.inputs) - CHUNK
    taps, inner = block.taps.shape
    _gather(normal, order, start - halo, start + count, work.inputs)
    matmul(work.inputs, block.project, work.projected, halo + count, SET)
    for t in range(count):
        for e in range(0, inner, LANES):
            x = load(block.taps_bias, 0, e)
            for k in range(taps):
                x += load(block.taps, k, e) * load(work.projected, halo + t + 1 - taps + k, e)
            share = sigmoid(x)
            store(work.opening, t, e, share)
            store(work.u, t, e, x * share)
    matmul(work.u, block.select, work.selection, count, SET)


@routine
def block_forward(
    block: Blocks,
    normal: Floats,
    order: Indices,
    fixed: bool,
    work: BlockWork,
    states: Floats,
    sums: Floats,
    fused: Floats,
) -> None:
    """Add this view's share to `fused`, and fill its part of a Trace: `states` and `sums`."""
    halo = len(work.inputs) - CHUNK
    size, inner = block.rates.shape
    clear(work.states[:size])
    clear(sums)
    for chunk in range(len(states)):
        start = chunk * CHUNK
        count = min(CHUNK, len(order) - start)
        copy(work.states, states[chunk], size, SET)
        _select(block, normal, order, start, count, work)
        scan(block, work, count, fixed, np.False_)
        for e in range(0, inner, LANES):
            subtotal = spread(0.0)
            for t in range(count):
                gate = load(work.projected, halo + t, inner + e)
                gated = load(work.y, t, e) * gate * sigmoid(gate)
                store(work.y, t, e, gated)
                subtotal += gated
            accumulate(sums, 0, e, subtotal)
        matmul(work.y, block.fuse, work.outputs, count, SET)
        _scatter_add(work.outputs, order, start, start + count, fused)


@routine
def _gate_backward(work: BlockWork, d: BlockGradients, d_sums: Floats, count: int) -> None:
    """Gate work.y in place, and take d.y from the gated output's gradient to the scan's."""
    halo, inner = len(work.inputs) - CHUNK, work.y.shape[1]
    for t in range(count):
        for e in range(0, inner, LANES):
            gate, y = load(work.projected, halo + t, inner + e), load(work.y, t, e)
            d_gated = load(d.y, t, e) + load(d_sums, 0, e)
            share = sigmoid(gate)
            silu = gate * share
            store(work.y, t, e, y * silu)
            store(d.y, t, e, d_gated * silu)
            store(d.projected, halo + t, inner + e, d_gated * y * (share + silu * (1.0 - share)))


@routine
def _convolution_backward(
    block: Blocks, d_block: Blocks, work: BlockWork, d: BlockGradients, count: int
) -> None:
    halo = len(work.inputs) - CHUNK
    taps, inner = block.taps.shape
    for e in range(0, inner, LANES):
        d_bias = spread(0.0)
        for t in range(count):
            share = load(work.opening, t, e)
            d_x = load(d.u, t, e) * (share + load(work.u, t, e) * (1.0 - share))
            store(d.u, t, e, d_x)
            d_bias += d_x
        accumulate(d_block.taps_bias, 0, e, d_bias)
        for row in range(halo + count):
            store(d.projected, row, e, spread(0.0))
        for k in range(taps):
            first, tap, d_tap = halo + 1 - taps + k, load(block.taps, k, e), spread(0.0)
            for t in range(count):
                d_x = load(d.u, t, e)
                d_tap += d_x * load(work.projected, first + t, e)
                accumulate(d.projected, first + t, e, d_x * tap)
            accumulate(d_block.taps, k, e, d_tap)


@routine
def block_backward(
    block: Blocks,
    d_block: Blocks,
    back: Transposed,
    index: int,
    normal: Floats,
    order: Indices,
    fixed: bool,
    work: BlockWork,
    d: BlockGradients,
    states: Floats,
    d_sums: Floats,
    d_fused: Floats,
    d_normal: Floats,
) -> None:
    """Add this view's share to `d_normal`, and its weights' gradients to `d_block`."""
    halo = len(work.inputs) - CHUNK
    size, inner = block.rates.shape
    clear(d.state)
    for chunk in range(len(states) - 1, -1, -1):
        start = chunk * CHUNK
        count = min(CHUNK, len(order) - start)
        copy(states[chunk], work.states, size, SET)
        _select(block, normal, order, start, count, work)
        scan(block, work, count, fixed, np.True_)

        _gather(d_fused, order, start, start + count, work.outputs)
        matmul(work.outputs, back.fuse[index], d.y, count, SET)
        _gate_backward(work, d, d_sums, count)
        matmul(work.y[:count].T, work.outputs, d_block.fuse, inner, ADD)

        scan_backward(block, d_block, work, d, count, fixed)
        matmul(d.selection, back.select[index], d.u, count, ADD)
        matmul(work.u[:count].T, d.selection, d_block.select, inner, ADD)

        _convolution_backward(block, d_block, work, d, count)
        inputs = work.inputs[: halo + count]
        matmul(inputs.T, d.projected, d_block.project, inputs.shape[1], ADD)
        matmul(d.projected, back.project[index], d.inputs, halo + count, SET)
        _scatter_add(d.inputs, order, start - halo, start + count, d_normal)
