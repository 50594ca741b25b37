"""The selective scan over one chunk of one view, forward and backward.

Each token's `selection` holds B, then C, then the low-rank step. With fixed decay, A is -1, -2,
..., so the decays are successive powers of one exponential.
"""

import numpy as np

from oddflow.models.disenmamba.cpu.memory import BlockGradients, BlockWork
from oddflow.models.disenmamba.cpu.simd import (
    LANES,
    LOG2_E,
    accumulate,
    exp2,
    load,
    maximum,
    repeat,
    routine,
    softplus,
    spread,
    store,
    total,
    totals,
)
from oddflow.models.disenmamba.fold import Blocks

# Powers of a fixed decay stop here, since subnormal numbers are slow on some processors.
SMALLEST_DECAY = 2.0**-60


@routine
def scan(block: Blocks, work: BlockWork, count: int, fixed: bool, keep: np.bool_) -> None:
    """Fill work.y from the state in the first rows of work.states.

    With `keep`, every token's state and decay stay for the backward pass. Without, the state is
    updated in place.
    """
    size, inner = block.rates.shape
    selection, states = work.selection, work.states
    for t in range(count):
        for e in range(0, inner, LANES):
            raw = load(block.step_bias, 0, e)
            for r in range(len(block.step)):
                raw += repeat(selection, t, 2 * size + r) * load(block.step, r, e)
            store(work.step, t, e, softplus(raw))
    for t in range(count):
        for e in range(0, inner, LANES):
            store(work.unit_decay, t, e, exp2(load(work.step, t, e) * -LOG2_E))

    stride = size if keep else 0
    for t in range(count):
        before = t * stride
        for e in range(0, inner, LANES):
            step, u = load(work.step, t, e), load(work.u, t, e)
            drive, exponent = step * u, step * LOG2_E
            y = u * load(block.skip, 0, e)
            if fixed:
                decay = first = load(work.unit_decay, t, e)
                for n in range(size):
                    h = decay * load(states, before + n, e) + drive * repeat(selection, t, n)
                    store(states, before + stride + n, e, h)
                    y += h * repeat(selection, t, size + n)
                    decay = maximum(decay * first, SMALLEST_DECAY)
            else:
                for n in range(size):
                    decay = exp2(exponent * load(block.rates, n, e))
                    h = decay * load(states, before + n, e) + drive * repeat(selection, t, n)
                    store(states, before + stride + n, e, h)
                    y += h * repeat(selection, t, size + n)
                    store(work.decays, before + n, e, decay)
            store(work.y, t, e, y)


@routine
def scan_backward(
    block: Blocks, d_block: Blocks, work: BlockWork, d: BlockGradients, count: int, fixed: bool
) -> None:
    """From d.y and d.state, fill d.u and d.selection, and move d.state to the chunk's start.

    Three short loops run about twice as fast as one long one.
    """
    _states_backward(block, d_block, work, d, count, fixed)
    size, inner = block.rates.shape
    for e in range(0, inner, LANES):
        d_skip, d_bias, skip = spread(0.0), spread(0.0), load(block.skip, 0, e)
        for t in range(count):
            u, d_y, d_drive = load(work.u, t, e), load(d.y, t, e), load(d.u, t, e)
            # The slope of softplus is 1 - exp(-softplus).
            d_raw = (load(d.step, t, e) + d_drive * u) * (1.0 - load(work.unit_decay, t, e))
            store(d.u, t, e, d_drive * load(work.step, t, e) + d_y * skip)
            store(d.step, t, e, d_raw)
            d_skip += d_y * u
            d_bias += d_raw
        accumulate(d_block.skip, 0, e, d_skip)
        accumulate(d_block.step_bias, 0, e, d_bias)
    for r in range(len(block.step)):
        for t in range(count):
            low, d_low = repeat(work.selection, t, 2 * size + r), spread(0.0)
            for e in range(0, inner, LANES):
                accumulate(d_block.step, r, e, load(d.step, t, e) * low)
                d_low += load(d.step, t, e) * load(block.step, r, e)
            d.selection[t, 2 * size + r] = total(d_low)


@routine
def _states_backward(
    block: Blocks, d_block: Blocks, work: BlockWork, d: BlockGradients, count: int, fixed: bool
) -> None:
    """The gradients of B and C; of step * u, in d.u; and of the step through its decays."""
    size, inner = block.rates.shape
    selection, states, lanes = work.selection, work.states, d.lanes
    for t in range(count - 1, -1, -1):
        before = t * size
        for e in range(0, inner, LANES):
            step, d_y = load(work.step, t, e), load(d.y, t, e)
            drive = step * load(work.u, t, e)
            d_drive, d_step = spread(0.0), spread(0.0)
            decay = first = load(work.unit_decay, t, e)
            for n in range(size):
                d_h = load(d.state, n, e) + d_y * repeat(selection, t, size + n)
                d_b, d_c = d_h * drive, d_y * load(states, before + size + n, e)
                if e > 0:
                    d_b += load(lanes, n, 0)
                    d_c += load(lanes, size + n, 0)
                store(lanes, n, 0, d_b)
                store(lanes, size + n, 0, d_c)
                d_drive += d_h * repeat(selection, t, n)
                if fixed:
                    d_h *= decay
                    decay = maximum(decay * first, SMALLEST_DECAY)
                else:
                    d_h *= load(work.decays, before + n, e)
                store(d.state, n, e, d_h)
                d_exponent = d_h * load(states, before + n, e)
                d_step += d_exponent * load(block.rates, n, e)
                if not fixed:
                    accumulate(d_block.rates, n, e, d_exponent * step)
            store(d.u, t, e, d_drive)
            store(d.step, t, e, d_step)
        for column in range(0, 2 * size, LANES):
            store(d.selection, t, column, totals(lanes, column, 0))
