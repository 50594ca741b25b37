"""Threads for kernels that release the GIL.

numba's own default thread pool aborts the process when two threads enter it at once.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_POOL = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="disenmamba")


def in_parts(work: Callable[[int, int], object], count: int, threads: int) -> None:
    """Call `work(start, stop)` on up to `threads` even parts of range(count), all at once."""
    parts = max(1, min(threads, count))
    edges = [count * part // parts for part in range(parts + 1)]
    others = [_POOL.submit(work, edges[part], edges[part + 1]) for part in range(1, parts)]
    try:
        work(edges[0], edges[1])
    finally:
        for other in others:
            other.result()
