"""The GPU engines against the CPU's. Without a GPU, only the neighbour kernel runs, interpreted."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from oddflow.models import engines, folder
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.encoding import grid
from oddflow.models.freeup.network import FreeUp
from oddflow.models.model import load
from oddflow.models.neighbours.search import NEAREST, Neighbours
from oddflow.models.presets import PRESETS
from oddflow.models.results import Thresholds
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.worker.loader import Loader
from oddflow.training.export import export
from oddflow.training.sample import Sample
from oddflow.training.train import Trainer, Watcher
from tests.conftest import ROOT
from tests.models.flows import NORMAL, SUSPECT, read
from tests.service.processes import wait_until

pytest.importorskip("triton")


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def on_cuda(test):
    return pytest.mark.gpu(needs_cuda(test))


def check_neighbour_kernel(device):
    from oddflow.models.neighbours.cuda import CudaNeighbours

    neighbours = Neighbours.fit(read(NORMAL).slice(0, 400))
    queries = grid.encode(read(SUSPECT))[-70:]
    found = CudaNeighbours(neighbours, device).nearest(torch.tensor(queries, device=device))
    distances, indices = (part.cpu().numpy() for part in found)
    np.testing.assert_array_equal(distances, neighbours.nearest(queries, NEAREST)[0])
    scores = neighbours.mean_distance(distances, indices)
    np.testing.assert_array_equal(scores, neighbours.score(queries))


def test_the_neighbour_kernel_is_exact_in_the_interpreter():
    program = "from tests.models.test_cuda import check_neighbour_kernel as check; check('cpu')"
    interpreted = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", program], env=interpreted, cwd=ROOT, check=True)


@on_cuda
def test_the_neighbour_kernel_is_exact():
    check_neighbour_kernel("cuda")


@on_cuda
def test_a_model_trained_on_a_gpu_judges_alike_on_both_devices(tmp_path):
    sample = Sample.draw([read(NORMAL)], 2000)
    Trainer(sample, PRESETS["default"], device="cuda", effort=0.1).train(tmp_path, Watcher())
    gpu, heads = load(tmp_path, "cuda"), read(SUSPECT)
    gpu.warm_up()
    expected = load(tmp_path, "cpu").judge(heads, Thresholds())
    for count in (1, 17, len(heads)):
        gpu.raw_scores.forget()
        results = gpu.judge(heads.slice(0, count), Thresholds())
        np.testing.assert_allclose(results.scores, expected.scores[:count], rtol=0.01, atol=0.05)
        np.testing.assert_allclose(results.score, expected.score[:count], rtol=0.01, atol=0.1)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)
def test_a_worker_swaps_its_model_while_it_scores(device, tmp_path):
    contents, heads, bus = folder.read(folder.STARTER)[1], read(SUSPECT), MemoryBus()
    folder.write(tmp_path, contents)
    loader = Loader(bus, Metrics(bus), tmp_path, device, onnx_on_cuda=False)

    def scores():
        with loader.device_lock:
            loader.model.raw_scores.forget()
            return loader.model.raw_scores(heads)

    def has_swapped():
        swapped = loader.model.card.id != first
        np.testing.assert_allclose(scores(), expected, rtol=1e-2)
        return swapped

    first, expected = loader.model.card.id, scores()
    with loader.running():
        folder.write(tmp_path, replace(contents, trained_on={**contents.trained_on, "seed": 1}))
        wait_until(has_swapped)


@on_cuda
def test_the_paper_networks_agree_on_both_devices():
    preset = PRESETS["paper"]
    torch.manual_seed(0)
    networks = export(preset, DisenMamba(preset.disenmamba), FreeUp(preset.freeup))
    tokens = preset.encode(read(SUSPECT).slice(0, 21))
    gpu, cpu = (engines.build(networks, None, device).networks for device in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu(tokens), cpu(tokens), rtol=5e-3)
