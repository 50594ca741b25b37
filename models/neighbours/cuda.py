"""The neighbour search on a GPU: every distance, then the smallest few."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddflow.models.encoding.fields import ABSENT, POSITIONS, REACH
from oddflow.models.neighbours.search import FAR, NEAREST, STEP, Neighbours, spread

QUERY_BLOCK = 64
GRID_BLOCK = 128


@triton.jit
def _distances(
    queries: tl.tensor,
    grids: tl.tensor,
    reach: tl.tensor,
    step: tl.tensor,
    out: tl.tensor,
    query_count: int,
    grid_count: int,
    POSITIONS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    GRID_BLOCK: tl.constexpr,
) -> None:
    """`queries` and `grids` are [position, count]."""
    rows = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    columns = tl.program_id(1) * GRID_BLOCK + tl.arange(0, GRID_BLOCK)
    total = tl.zeros((QUERY_BLOCK, GRID_BLOCK), tl.float32)
    for at in range(POSITIONS):
        query = tl.load(queries + at * query_count + rows, rows < query_count)
        grid = tl.load(grids + at * grid_count + columns, columns < grid_count)
        gap = tl.abs(query[:, None] - grid[None, :])
        total += tl.minimum(gap, tl.load(reach + at)) * tl.load(step + at)
    inside = (rows < query_count)[:, None] & (columns < grid_count)[None, :]
    tl.store(out + rows[:, None] * grid_count + columns[None, :], total.to(tl.int16), inside)


class CudaNeighbours:
    def __init__(self, neighbours: Neighbours, device: str = "cuda") -> None:
        self._grids, self._reach, self._step = (
            torch.tensor(array, dtype=torch.float32, device=device).contiguous()
            for array in (spread(neighbours.grids).T, REACH, STEP)
        )

    def nearest(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """As `Neighbours.nearest`, for NEAREST grids."""
        queries = torch.where(grids == ABSENT, int(FAR), grids).T.float().contiguous()
        shape = (len(grids), self._grids.shape[1])
        out = torch.empty(shape, dtype=torch.int16, device=grids.device)
        programs = (triton.cdiv(shape[0], QUERY_BLOCK), triton.cdiv(shape[1], GRID_BLOCK))
        _distances[programs](
            queries, self._grids, self._reach, self._step, out, *shape,
            POSITIONS, QUERY_BLOCK, GRID_BLOCK,
        )  # fmt: skip
        distances, indices = out.topk(min(NEAREST, shape[1]), largest=False)
        return distances, indices
