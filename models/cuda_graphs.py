"""Run a function of CUDA tensors on NumPy batches, through CUDA graphs and pinned buffers."""

import bisect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]

BATCH_SIZES = (1, 4, 16, 64, 256, 512, 1024, 2048)
# While one lane computes, the host and the copy engines fill and empty the other.
LANES = 2


class GraphRunner:
    """Calls `function` on host arrays of any number of rows, and returns host arrays.

    `function` takes tensors and returns a sequence of tensors, all with rows as their first axis.
    It must treat each row alone, keep no state, and never wait for the GPU: a batch is padded to
    the next of `batch_sizes` with earlier rows, and a longer one is cut up.

    `examples` has one valid row of each argument, which also fixes its shape and type. Every graph
    is captured here, so the runner is warm once it exists. Without `graphs`, or on a CPU, the
    function is called directly. Several threads may share a runner.
    """

    def __init__(
        self,
        function: Function,
        examples: Sequence[NDArray[Any]],
        batch_sizes: Sequence[int] = BATCH_SIZES,
        device: torch.device | str = "cuda",
        graphs: bool = True,
    ) -> None:
        self._sizes = sorted(set(batch_sizes))
        self._lock = threading.Lock()
        self._lanes = [
            _Lane(function, examples, self._sizes, torch.device(device), graphs)
            for _ in range(LANES)
        ]

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        rows, first = len(arrays[0]), self._lanes[0]
        given = [(array.shape, array.dtype) for array in arrays]
        expected = [((rows, *buffer.shape[1:]), buffer.dtype) for buffer in first.inputs]
        if given != expected:
            raise ValueError(f"expected arrays of {expected}, not {given}")

        results = [np.empty((rows, *buffer.shape[1:]), buffer.dtype) for buffer in first.outputs]
        largest = self._sizes[-1]
        parts = [slice(start, min(start + largest, rows)) for start in range(0, rows, largest)]
        with self._lock:
            for i in range(len(parts) + LANES):
                lane = self._lanes[i % LANES]
                if i >= LANES:
                    lane.collect([result[parts[i - LANES]] for result in results])
                if i < len(parts):
                    size = self._sizes[
                        bisect.bisect_left(self._sizes, parts[i].stop - parts[i].start)
                    ]
                    lane.submit([array[parts[i]] for array in arrays], size)
        return results


class _Lane:
    """A stream with its own buffers, and a graph for each size: copy in, compute, copy out."""

    def __init__(
        self,
        function: Function,
        examples: Sequence[NDArray[Any]],
        sizes: list[int],
        device: torch.device,
        graphs: bool,
    ) -> None:
        self._function, self._device = function, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        rows = [torch.tensor(example[None]) for example in examples]
        on_device = [row.to(device) for row in rows]
        with torch.no_grad(), torch.cuda.device_of(on_device[0]):
            results = function(*on_device)
        # These copies also wait for the caller's stream, which may still be moving its weights.
        self._inputs, self._outputs = (
            [self._buffer(row, sizes[-1]) for row in side] for side in (rows, results)
        )
        self.inputs, self.outputs = (
            [buffer.numpy() for buffer in side] for side in (self._inputs, self._outputs)
        )

        pool = None
        # Largest first, so that the smaller graphs fit in the memory that it leaves.
        for size in reversed(sizes):
            self.submit([], size)  # Compiles kernels, which capture would not allow.
            self.collect([])
            if graphs and self._stream is not None:
                graph = torch.cuda.CUDAGraph()
                with (
                    torch.cuda.device(device),
                    torch.cuda.graph(graph, pool, self._stream, "thread_local"),
                ):
                    self._compute(size)
                self._graphs[size], pool = graph, graph.pool()

    def submit(self, arrays: Sequence[NDArray[Any]], size: int) -> None:
        self._wait()  # An interrupted call may have left work that still reads the buffers.
        for buffer, array in zip(self.inputs, arrays, strict=False):
            buffer[: len(array)] = array
        with torch.cuda.stream(self._stream):
            if size in self._graphs:
                self._graphs[size].replay()
            else:
                self._compute(size)

    def collect(self, results: Sequence[NDArray[Any]]) -> None:
        self._wait()
        for buffer, result in zip(self.outputs, results, strict=False):
            result[:] = buffer[: len(result)]

    def _wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _buffer(self, row: Tensor, rows: int) -> Tensor:
        buffer = torch.empty(
            rows, *row.shape[1:], dtype=row.dtype, pin_memory=self._stream is not None
        )
        return buffer.copy_(row.cpu())

    @torch.no_grad()
    def _compute(self, size: int) -> None:
        results = self._function(
            *(buffer[:size].to(self._device, non_blocking=True) for buffer in self._inputs)
        )
        for buffer, result in zip(self._outputs, results, strict=True):
            buffer[:size].copy_(result, non_blocking=True)
