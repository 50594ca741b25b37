"""FreeUp on ONNX Runtime. Importing this does not import torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.threads import in_parts, usable_cores

# Every run on a CPU has this many flows, so that a flow's rounding never depends on its batch.
CPU_BATCH = 16
CUDA_BATCH = 1024


class OnnxFreeUp:
    def __init__(self, model: bytes, gpu: int | None = None, threads: int | None = None) -> None:
        cuda = gpu is not None
        provider = "CUDAExecutionProvider" if cuda else "CPUExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise ModelError("this ONNX Runtime has no CUDA provider: install onnxruntime-gpu")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # whole flows to a thread scale better, and never spin
        settings = {"device_id": gpu} if cuda else {}
        self._session = onnxruntime.InferenceSession(model, options, [(provider, settings)])
        self._session.disable_fallback()
        if provider not in self._session.get_providers():  # it falls back without an error
            raise ModelError("ONNX Runtime could not start its CUDA provider")
        self._batch = CUDA_BATCH if cuda else CPU_BATCH
        self._threads = 1 if cuda else threads or usable_cores()

    def __call__(self, tokens: NDArray[Any]) -> NDArray[np.float32]:
        count = -(-len(tokens) // self._batch)
        batches = np.resize(tokens, (count, self._batch, tokens.shape[1]))

        def run(part: slice) -> list[NDArray[np.float32]]:
            return [self._session.run(None, {"tokens": batch})[0] for batch in batches[part]]

        parts = in_parts(run, count, self._threads)
        return np.concatenate([scores for part in parts for scores in part])[: len(tokens)]
