"""Makes runs in worker processes. This module stays light: a child inherits its peak memory."""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from benchmarks.detection.plan import Run

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def work_on(run: Run, options: argparse.Namespace) -> None:
    from benchmarks.detection.experiments import make

    make(run, options.data / run.set, options.work, options.device)


def make_all(runs: list[Run], options: argparse.Namespace) -> list[bool]:
    """Each run has a process of its own, so its peak memory is its own, and so is a crash."""
    slots: SimpleQueue[int] = SimpleQueue()
    for slot in range(options.jobs):
        slots.put(slot)
    cores = sorted(os.sched_getaffinity(0))
    if options.jobs > 1:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))

    def make_one(run: Run) -> bool:
        slot, start = slots.get(), time.monotonic()
        if options.jobs > 1:  # this thread's child inherits it, and the kernels count their cores
            os.sched_setaffinity(0, {cores[slot % len(cores)]})
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=work_on, args=(run, options))
        process.start()
        process.join()
        slots.put(slot)
        done = run.result_in(options.work).exists()
        outcome = "done" if done else "FAILED"
        print(f"{run.name}: {outcome} after {time.monotonic() - start:.0f} s", file=sys.stderr)
        return done

    with ThreadPoolExecutor(options.jobs) as pool:
        return list(pool.map(make_one, runs))
