"""The arrays that the CPU kernels work on, aligned to cache lines and padded to whole vectors."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oddflow.models.disenmamba.config import VIEWS, DisenMambaConfig
from oddflow.models.disenmamba.cpu.dense import TILE_ROWS
from oddflow.models.disenmamba.cpu.simd import LANES, Floats

# Tokens that pass through all of a block's stages together, without leaving the nearest caches.
CHUNK = 64

Indices = NDArray[np.int32]
Tokens = NDArray[np.int16]


class BlockWork(NamedTuple):
    """One chunk of one view. The first two arrays start with the tokens before the chunk."""

    inputs: Floats
    projected: Floats
    opening: Floats  # the sigmoid inside the convolution's activation
    u: Floats
    selection: Floats
    unit_decay: Floats  # exp(-step)
    step: Floats
    y: Floats
    outputs: Floats
    states: Floats  # [(CHUNK + 1) * state, inner]: before each token, and after the last
    decays: Floats  # [CHUNK * state, inner]


class BlockGradients(NamedTuple):
    """The gradients of a BlockWork's arrays."""

    inputs: Floats
    projected: Floats
    u: Floats
    selection: Floats
    step: Floats
    y: Floats
    state: Floats
    lanes: Floats  # One token's gradients of B and C, before their lanes are summed.


class RowWork(NamedTuple):
    """One chunk on its way through a feed-forward network or the head."""

    normal: Floats
    scales: Floats
    hidden: Floats
    d_hidden: Floats
    d_normal: Floats


class FlowWork(NamedTuple):
    normal: Floats
    scales: Floats
    d_normal: Floats
    d_h: Floats


class Trace(NamedTuple):
    """What the forward pass leaves for the backward pass. Flows are the first axis."""

    inputs: Floats  # [layers, tokens, width]
    fused: Floats  # [layers, tokens, width]
    states: Floats  # [layers * views, chunks, state, inner], at the start of each chunk
    sums: Floats  # [layers * views, 1, inner]: each block's gated output, summed over tokens
    output: Floats  # [tokens, width]


def round_up(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def empty(*shape: int) -> Floats:
    size = math.prod(shape)
    spare = np.empty(size + LANES, np.float32)
    start = -spare.ctypes.data // spare.itemsize % LANES
    return spare[start : start + size].reshape(shape)


def padded(array: Floats, fill: float = 0) -> Floats:
    result = empty(*array.shape[:-1], round_up(array.shape[-1]))
    result[..., : array.shape[-1]] = array
    result[..., array.shape[-1] :] = fill
    return result


def zeros_like(arrays: Iterable[Floats]) -> list[Floats]:
    results = [empty(*array.shape) for array in arrays]
    for result in results:
        result.fill(0)
    return results


def block_work(config: DisenMambaConfig) -> BlockWork:
    inner, state = config.inner, config.state
    rows = round_up(config.conv - 1, TILE_ROWS) + CHUNK
    return BlockWork(
        inputs=empty(rows, config.width),
        projected=empty(rows, 2 * inner),
        opening=empty(CHUNK, inner),
        u=empty(CHUNK, inner),
        selection=empty(CHUNK, round_up(2 * state + config.step_rank)),
        unit_decay=empty(CHUNK, inner),
        step=empty(CHUNK, inner),
        y=empty(CHUNK, inner),
        outputs=empty(CHUNK, config.width),
        states=empty((CHUNK + 1) * state, inner),
        decays=empty(CHUNK * state, inner),
    )


def block_gradients(config: DisenMambaConfig, work: BlockWork) -> BlockGradients:
    arrays = [work.inputs, work.projected, work.u, work.selection, work.step, work.y]
    state, lanes = empty(config.state, config.inner), empty(round_up(2 * config.state), LANES)
    return BlockGradients(*zeros_like([*arrays, state, lanes]))


def row_work(width: int, hidden: int) -> RowWork:
    narrow, wide = (CHUNK, width), (CHUNK, hidden)
    return RowWork(empty(*narrow), empty(CHUNK), empty(*wide), empty(*wide), empty(*narrow))


def flow_work(tokens: int, width: int) -> FlowWork:
    return FlowWork(empty(tokens, width), empty(tokens), empty(tokens, width), empty(tokens, width))


def trace(config: DisenMambaConfig, flows: int, tokens: int) -> Trace:
    blocks = config.layers * config.views
    return Trace(
        inputs=empty(flows, config.layers, tokens, config.width),
        fused=empty(flows, config.layers, tokens, config.width),
        states=empty(flows, blocks, math.ceil(tokens / CHUNK), config.state, config.inner),
        sums=empty(flows, blocks, 1, config.inner),
        output=empty(flows, tokens, config.width),
    )


@cache
def orders(packets: int, length: int, views: int) -> Indices:
    """[views, tokens]: the token that each view reads at each step."""
    grid = np.arange(packets * length, dtype=np.int32).reshape(packets, length)
    rows = [
        (grid.T if "packet" in name else grid).ravel()[:: -1 if "reversed" in name else 1]
        for name in VIEWS
    ]
    return np.stack(rows[:views])
