"""How each kernel is launched. Results depend on none of this, beyond rounding.

They come from a sweep of ten for each kernel on an H200, at the two presets' sizes. They also fit
in the 99 KiB of shared memory that smaller GPUs have.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter, on a CPU, counts as one."""
    if device.type == "cpu":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


class Tiling(NamedTuple):
    """A kernel whose programs keep the weights and loop over tiles of `rows` tokens."""

    rows: int
    warps: int
    stages: int
    per_multiprocessor: int

    def tiles(self, h: Tensor) -> int:
        return len(h) * int(triton.cdiv(h.shape[1], self.rows))

    def programs(self, h: Tensor, groups: int = 1) -> int:
        """How many to launch, for each of `groups` (views, say) that have their own weights."""
        wanted = max(1, self.per_multiprocessor * multiprocessors(h.device) // groups)
        return min(self.tiles(h), wanted)

    @property
    def options(self) -> dict[str, int]:
        return {"rows": self.rows, "num_warps": self.warps, "num_stages": self.stages}


class Scanning(NamedTuple):
    per_lane: int  # channels in one thread, which share its loads of B and C
    ahead: int  # steps that the cache is filled in advance
    unroll: int
    registers: int | None


class Rewinding(NamedTuple):
    interval: int  # steps between two checkpoints of the state
    states: int  # of all its channels together, in one warp


SELECT = Tiling(64, 4, 3, 12)
MIX = Tiling(64, 4, 2, 12)
SCAN = Scanning(1, 8, 2, None)
SURPRISE = Tiling(64, 4, 1, 12)
SURPRISE_CLASSES = 32

TRAINING_SELECT = Tiling(64, 4, 1, 12)
TRAINING_MIX = Tiling(64, 4, 1, 4)
TRAINING_SCAN = Scanning(1, 16, 2, None)
FEED_FORWARD_BACKWARD = Tiling(16, 4, 2, 2)
GATE_BACKWARD = Tiling(64, 4, 1, 6)
SCAN_BACKWARD = Rewinding(4, 256)
SELECT_BACKWARD = Tiling(32, 4, 2, 2)
INPUT_BACKWARD = Tiling(64, 4, 1, 16)

# The scan cuts sequences into segments until each multiprocessor has this many warps.
BUSY_WARPS = 8
SHORTEST_SEGMENT = 32
