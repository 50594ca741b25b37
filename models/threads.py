"""Threads for kernels that release the GIL.

numba's own default thread pool aborts the process when two threads enter it at once.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from numba import config

Result = TypeVar("Result")


def usable_cores() -> int:
    """Those that this process may run on, or NUMBA_NUM_THREADS if that is set."""
    return int(config.NUMBA_NUM_THREADS)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child inherits a pool without its threads."""
    return ThreadPoolExecutor(usable_cores(), thread_name_prefix="kernel")


def in_parts(work: Callable[[slice], Result], count: int, threads: int) -> list[Result]:
    """Call `work` on up to `threads` even slices of range(count), all at once."""
    parts = max(1, min(threads, count))
    first, *rest = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    others = [_pool(os.getpid()).submit(work, part) for part in rest]
    return [work(first), *(other.result() for other in others)]
