"""Compile every kernel of a preset with no GPU: the interpreter checks no PTX.

Takes a compute capability, such as 90, and the preset.
Prints each kernel's name and the bytes of shared memory that it needs.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from oddflow.models.disenmamba.fold import fold
from oddflow.models.disenmamba.gpu import autograd
from oddflow.models.disenmamba.gpu.engine import GpuEngine
from oddflow.models.presets import PRESETS
from tests.disenmamba.cases import batch, network, results, state


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def main():
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled = launch(kernel, *arguments, **options | {"warmup": True})
        print(kernel.__name__, compiled.metadata.shared)

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    config = PRESETS[sys.argv[2]].disenmamba
    model, inputs = network(config), batch(config, 1)
    results(GpuEngine(state(model), config, "cpu"), inputs)
    folded = fold(dict(model.named_parameters()), config, torch)
    autograd.encode(config, folded, model.embed(inputs[0]))[0].sum().backward()


if __name__ == "__main__":
    main()
