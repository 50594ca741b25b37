"""Matrix products and normalisation for matrices that fit in the first-level cache.

A BLAS call would bring its own threads, and sums whose order depends on the matrix's shape.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from oddflow.models.disenmamba.config import NORM_EPSILON
from oddflow.models.disenmamba.cpu.simd import (
    FLOATS,
    LANES,
    Floats,
    accumulate,
    load,
    routine,
    spread,
    store,
    total,
    vector_address,
    widen,
)

TILE_ROWS = 4


def _tile(rows: int, vectors: int) -> Any:
    """One tile of a product, with every sum held in a register until it is complete."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, b, c, row, column, add = values
        index = context.get_value_type(types.intp)

        def address(argument: int, array: Any, at: Any, vector: int) -> Any:
            kinds = (signature.args[argument], types.intp, types.intp)
            start = builder.add(column, index(vector * LANES))
            return vector_address(context, builder, kinds, (array, at, start))

        at = [builder.add(row, index(i)) for i in range(rows)]
        cells = [(i, j) for i in range(rows) for j in range(vectors)]
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with builder.if_then(add):
            for i, j in cells:
                builder.store(builder.load(address(2, c, at[i], j), align=4), sums[i, j])
        left = context.make_array(signature.args[0])(context, builder, a)
        with cgutils.for_range(builder, builder.extract_value(left.shape, 1)) as loop:
            right = [builder.load(address(1, b, loop.index, j), align=4) for j in range(vectors)]
            for i in range(rows):
                item = cgutils.get_item_pointer(
                    context, builder, signature.args[0], left, [at[i], loop.index]
                )
                factor = widen(context, builder, types.float32, builder.load(item))
                for j in range(vectors):
                    term = builder.fmul(factor, right[j], flags=("contract",))
                    term = builder.fadd(builder.load(sums[i, j]), term, flags=("contract",))
                    builder.store(term, sums[i, j])
        for i, j in cells:
            builder.store(builder.load(sums[i, j]), address(2, c, at[i], j), align=4)

    def tile(_: Any, a: Any, b: Any, c: Any, row: Any, column: Any, add: Any) -> Any:
        return types.none(a, b, c, types.intp, types.intp, types.boolean), generate

    return intrinsic(tile)


_tile_of_4, _tile_of_2, _tile_of_1 = (_tile(TILE_ROWS, vectors) for vectors in (4, 2, 1))
_single_row = _tile(1, 1)


@intrinsic
def _has_wide_registers(_: Any) -> Any:
    """Without AVX-512, any tile but the narrowest would spill out of the registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, _, features = context.codegen().magic_tuple()
        return context.get_constant(types.boolean, "+avx512f" in features)

    return types.boolean(), generate


@routine
def matmul(a: Floats, b: Floats, c: Floats, rows: int, add: np.bool_) -> None:
    """c[:rows] = a[:rows] @ b, or += if `add`. The width of b is a multiple of LANES."""
    columns = b.shape[1]
    tiled = rows - rows % TILE_ROWS
    column = 0
    while column < columns:
        if _has_wide_registers() and columns - column >= 4 * LANES:
            for row in range(0, tiled, TILE_ROWS):
                _tile_of_4(a, b, c, row, column, add)
            column += 4 * LANES
        elif _has_wide_registers() and columns - column >= 2 * LANES:
            for row in range(0, tiled, TILE_ROWS):
                _tile_of_2(a, b, c, row, column, add)
            column += 2 * LANES
        else:
            for row in range(0, tiled, TILE_ROWS):
                _tile_of_1(a, b, c, row, column, add)
            column += LANES
    for row in range(tiled, rows):
        for column in range(0, columns, LANES):
            _single_row(a, b, c, row, column, add)


# NumPy's booleans, because numba would compile a routine again for each literal.
SET, ADD = np.False_, np.True_
RMS_NORM, LAYER_NORM = np.False_, np.True_


@routine
def copy(source: Floats, target: Floats, rows: int, add: np.bool_) -> None:
    """target[:rows] = source[:rows], or += if `add`."""
    for row in range(rows):
        for column in range(0, source.shape[1], LANES):
            if add:
                accumulate(target, row, column, load(source, row, column))
            else:
                store(target, row, column, load(source, row, column))


@routine
def clear(matrix: Floats) -> None:
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, row, column, spread(0.0))


@routine
def normalise(x: Floats, normal: Floats, scales: Floats, rows: int, centre: np.bool_) -> None:
    """Layer norm of x[:rows] if `centre`, else RMS norm, both without gain or bias."""
    width = x.shape[1]
    share = np.float32(1 / width)
    for row in range(rows):
        mean = np.float32(0)
        if centre:
            sums = spread(0.0)
            for column in range(0, width, LANES):
                sums += load(x, row, column)
            mean = total(sums) * share
        squares = spread(0.0)
        for column in range(0, width, LANES):
            centred = load(x, row, column) - mean
            squares += centred * centred
            store(normal, row, column, centred)
        scales[row] = total(squares) * share + np.float32(NORM_EPSILON)
    # A loop of their own lets the slow roots of many rows run side by side.
    for row in range(rows):
        scales[row] = np.float32(1) / np.sqrt(scales[row])
    for row in range(rows):
        for column in range(0, width, LANES):
            store(normal, row, column, load(normal, row, column) * scales[row])


@routine
def normalise_backward(
    normal: Floats, scales: Floats, d: Floats, rows: int, centre: np.bool_
) -> None:
    """Turn d, the gradient of `normal`, into that of the rows it was made from."""
    width = normal.shape[1]
    share = np.float32(1 / width)
    for row in range(rows):
        sums, products = spread(0.0), spread(0.0)
        for column in range(0, width, LANES):
            sums += load(d, row, column)
            products += load(d, row, column) * load(normal, row, column)
        mean = total(sums) * share if centre else np.float32(0)
        along = total(products) * share
        for column in range(0, width, LANES):
            rest = load(d, row, column) - mean - load(normal, row, column) * along
            store(d, row, column, rest * scales[row])
