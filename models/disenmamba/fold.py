"""A network's weights with its linear maps multiplied out, as every kernel takes them.

The fold works on NumPy arrays, for the engines, and on torch tensors, where training
differentiates through it.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from oddflow.models.disenmamba.config import CLASSES, EMBEDDING_TAPS, TOKENS, DisenMambaConfig
from oddflow.models.disenmamba.positions import sine_cosine

Array = Any  # A NumPy array or a torch tensor.


class Blocks(NamedTuple):
    """The Mamba blocks. Each array has a first axis of layers * views."""

    project: Array  # [width, 2 * inner], to the scan's input and to its gate
    taps: Array  # [conv, inner], oldest token first
    taps_bias: Array  # [1, inner]
    select: Array  # [inner, 2 * state + step_rank], to B, C and the low-rank step
    step: Array  # [step_rank, inner]
    step_bias: Array  # [1, inner]
    rates: Array  # [state, inner], Mamba's A
    skip: Array  # [1, inner], Mamba's D
    fuse: Array  # [inner, width]: the output projection, both branches and their fusion


class FeedForwards(NamedTuple):
    """Each array has a first axis of layers. The layer norm's gain and bias are folded in."""

    widen: Array  # [width, feed_forward]
    widen_bias: Array  # [1, feed_forward]
    narrow: Array  # [feed_forward, width]
    narrow_bias: Array  # [1, width]


class Ends(NamedTuple):
    embedding: Array  # [patch * TOKENS, width], or the convolution's [3, width]
    position: Array  # [packets * length, width]
    head: Array  # [patch, width, CLASSES or 1]
    head_bias: Array  # [patch, 1, CLASSES or 1]


class Folded(NamedTuple):
    blocks: Blocks
    feed_forwards: FeedForwards
    ends: Ends
    # What gradients flow back through in place of blocks.fuse: equation 5 stops one path.
    fuse_backward: Array
    # [layers, views, inner, width]: out_proj alone, for the disentanglement loss.
    view_projection: Array


def fold(
    weights: Mapping[str, Array],
    config: DisenMambaConfig,
    xp: ModuleType = np,
    stop_gradient: Callable[[Array], Array] = lambda array: array,
) -> Folded:
    """Fold a state dict. `xp` is the module of its arrays: numpy or torch."""
    _check_shapes(weights, config)
    layers, views = range(config.layers), range(config.views)

    def by_layer(name: str) -> Array:
        if f"layers.0.{name}" not in weights:
            return None
        return xp.stack([weights[f"layers.{layer}.{name}"] for layer in layers])

    def by_block(name: str) -> Array:
        return xp.stack([weights[f"layers.{i}.blocks.{v}.{name}"] for i in layers for v in views])

    def split(array: Array) -> Array:
        return array.reshape(config.layers, config.views, *array.shape[1:])

    def merge(array: Array) -> Array:
        return array.reshape(-1, *array.shape[2:])

    project = by_block("in_proj.weight").mT
    if config.residual:
        project = merge(split(project) * by_layer("scan_norm.weight")[:, None, :, None])
    select, rank = by_block("x_proj.weight").mT, config.step_rank
    view_projection = split(by_block("out_proj.weight").mT)
    fuse, fuse_backward = _fuse(view_projection, by_layer, config, stop_gradient)
    blocks = Blocks(
        project=project,
        taps=by_block("conv1d.weight")[:, :, 0].mT,
        taps_bias=by_block("conv1d.bias")[:, None],
        select=xp.concatenate([select[..., rank:], select[..., :rank]], axis=-1),
        step=by_block("dt_proj.weight").mT,
        step_bias=by_block("dt_proj.bias")[:, None],
        rates=-xp.exp(by_block("A_log")).mT,
        skip=by_block("D")[:, None],
        fuse=merge(fuse),
    )
    widen = by_layer("widen.weight").mT
    feed_forwards = FeedForwards(
        widen=by_layer("norm.weight")[:, :, None] * widen,
        widen_bias=by_layer("norm.bias")[:, None] @ widen + by_layer("widen.bias")[:, None],
        narrow=by_layer("narrow.weight").mT,
        narrow_bias=by_layer("narrow.bias")[:, None],
    )
    ends = _ends(weights, config, xp)
    return Folded(blocks, feed_forwards, ends, merge(fuse_backward), view_projection)


def _check_shapes(weights: Mapping[str, Array], config: DisenMambaConfig) -> None:
    """The kernels check no bounds, so weights and sizes must agree."""
    width, inner, hidden, masked = (
        config.width,
        config.inner,
        config.feed_forward,
        config.objective == "masked",
    )
    outputs = config.patch * CLASSES if masked else 1
    table = (config.patch * TOKENS, width)
    expected: dict[str, tuple[int, ...]] = {
        "embedding.weight": table if masked else (width, 1, EMBEDDING_TAPS),
        "head.weight": (outputs, width),
        "head.bias": (outputs,),
    }
    if masked:
        expected["position"] = (config.packets, config.length, width)
    block = {
        "in_proj.weight": (2 * inner, width),
        "conv1d.weight": (inner, 1, config.conv),
        "conv1d.bias": (inner,),
        "x_proj.weight": (2 * config.state + config.step_rank, inner),
        "dt_proj.weight": (inner, config.step_rank),
        "dt_proj.bias": (inner,),
        "A_log": (inner, config.state),
        "D": (inner,),
        "out_proj.weight": (width, inner),
    }
    # Stacking holds every other layer and block to the shapes of the last.
    last = f"layers.{config.layers - 1}"
    expected |= {f"{last}.blocks.{config.views - 1}.{name}": shape for name, shape in block.items()}
    expected |= {
        f"{last}.widen.weight": (hidden, width),
        f"{last}.narrow.weight": (width, hidden),
        f"{last}.narrow.bias": (width,),
    }
    for name, shape in expected.items():
        if name not in weights or weights[name].shape != shape:
            raise ValueError(f"the weights do not fit the sizes: {name} should have shape {shape}")


def _fuse(
    rows: Array,
    by_layer: Callable[[str], Array],
    config: DisenMambaConfig,
    stop_gradient: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """Equations 4 to 6 on the rows of out_proj, as if those were tokens."""
    shared_matrix, private_fusion = by_layer("shared"), by_layer("private_fusion")
    shared = None if shared_matrix is None else rows @ shared_matrix[:, None]
    if private_fusion is None:
        return (rows, rows) if shared is None else (shared, shared)

    private = by_layer("private")
    if private is None:
        private = by_layer("private_down") @ by_layer("private_up")
    private = private @ private_fusion.reshape(private.shape)
    if shared is None:
        fused = rows @ private
    elif config.ablation == "no_disentangle":
        fused = shared + rows @ private
    elif config.ablation == "no_stop_gradient":
        fused = shared + (rows - shared) @ private
    else:
        both = shared + rows @ private
        return both - stop_gradient(shared) @ private, both
    return fused, fused


def _ends(weights: Mapping[str, Array], config: DisenMambaConfig, xp: ModuleType) -> Ends:
    embedding = weights["embedding.weight"]
    head = weights["head.weight"].reshape(config.patch, -1, config.width).mT
    if config.objective == "masked":
        position = weights["position"].reshape(-1, config.width)
        head = weights["head_norm.weight"][:, None] * head
    else:
        # A torch module passes its own copy, which is already on its device.
        position = weights.get("position")
        if position is None:
            position = xp.asarray(sine_cosine(config.packets * config.length, config.width))
        position = position.reshape(-1, config.width) + weights["embedding.bias"]
        embedding = embedding[:, 0].mT
    return Ends(embedding, position, head, weights["head.bias"].reshape(config.patch, 1, -1))
