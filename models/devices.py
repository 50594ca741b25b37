"""Chooses between the CPU and a GPU. Importing this loads no numerical library."""

import ctypes
import logging
import re

from oddflow.errors import ModelError

DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")
MIN_CAPABILITY = (8, 0)

log = logging.getLogger(__name__)


def choose_device(device: str) -> str:
    """From "auto", "cpu", "cuda" or "cuda:N" to a device that works, in torch's words."""
    if not DEVICE.fullmatch(wanted := device.lower()):
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if wanted == "cpu" or (wanted == "auto" and not _has_driver()):
        return "cpu"
    gpu = "cuda" if wanted == "auto" else wanted
    if (obstacle := _obstacle(gpu)) is None:
        return gpu
    if wanted != "auto":
        raise ModelError(f"CUDA was asked for, but {obstacle}")
    log.warning("this machine has a GPU driver, but oddflow uses the CPU, because %s", obstacle)
    return "cpu"


def _obstacle(gpu: str) -> str | None:
    import torch

    if not torch.cuda.is_available():
        if not torch.version.cuda:
            return "this PyTorch is a CPU build"
        return f"no GPU answers PyTorch's CUDA {torch.version.cuda} (CUDA 13 needs driver 580)"
    if (torch.device(gpu).index or 0) >= (count := torch.cuda.device_count()):
        return f"the last GPU here is cuda:{count - 1}"
    if torch.cuda.get_device_capability(gpu) < MIN_CAPABILITY:
        return "this GPU is too old: the kernels need compute capability 8.0"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds a C module, as every kernel's launch will
    except Exception as error:  # Triton has no error class of its own for this
        return f"Triton cannot start. It needs a C compiler and Python.h. It says: {error}"
    return None


def _has_driver() -> bool:
    """Spares a machine with no GPU the seconds that importing torch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
