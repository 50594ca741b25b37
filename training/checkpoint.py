"""The state of a training run on disk, from which an interrupted run resumes."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError
from safetensors import torch as safetensors
from torch import Tensor

from oddflow.files import replace_file

Tensors = dict[str, Tensor]


class Checkpoint:
    """`run` names the data and the settings, so that another run's state is never taken up."""

    def __init__(self, path: Path, run: str) -> None:
        self._path, self._run = path, run
        self._tensors: Tensors = {}
        try:
            stored = safetensors.load(path.read_bytes())
        except (FileNotFoundError, SafetensorError):
            return
        self._tensors = {key: value for key, value in stored.items() if key.startswith(run)}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def get(self, group: str) -> Tensors:
        prefix = f"{self._run}/{group}/"
        held = self._tensors.items()
        return {key.removeprefix(prefix): value for key, value in held if key.startswith(prefix)}

    def save(self, groups: dict[str, Tensors]) -> None:
        for group, tensors in groups.items():
            for name, value in tensors.items():
                key = f"{self._run}/{group}/{name}"
                self._tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        replace_file(self._path, safetensors.save(self._tensors))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
