"""The Triton kernels, against the reference: in the interpreter everywhere, and on CUDA if any."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.cpu import autograd as cpu
from oddflow.models.presets import PRESETS
from tests.disenmamba.cases import (
    MASKED,
    assert_each_close,
    batch,
    loss,
    loss_and_gradients,
    network,
    results,
    small,
    state,
)

pytest.importorskip("triton")

from oddflow.models.disenmamba.gpu import autograd as gpu
from oddflow.models.disenmamba.gpu import engine

ROOT = Path(__file__).parents[2]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_cuda = [pytest.mark.gpu, needs_cuda]

TINY = {
    "tiny-reconstruct": (small(packets=2, length=3, layers=1), 2),
    "tiny-masked": (small(**MASKED, packets=4, length=2, conv=2, patch=3), 2),
    # Several tiles and segments, the last of each cut short.
    "tiny-long": (small(**MASKED, packets=3, length=34, layers=1, ablation="unidirectional"), 1),
}
FULL = {
    "paper": (DisenMambaConfig(), 3),
    "masked": (small(**MASKED, packets=17, length=16, width=32, state=8, feed_forward=64), 300),
    "default": (PRESETS["default"].disenmamba, 300),
    "residual": (small(width=32, length=50, residual=True, feed_forward=128), 5),
}
CASES = [
    pytest.param(*case, id=name, marks=[] if INTERPRETED else on_cuda)
    for name, case in (TINY if INTERPRETED else TINY | FULL).items()
]


def prepare(config, flows):
    """A reference network and inputs. Masked batches have fewer packets than their network."""
    return network(config), batch(config, flows, config.packets - (config.objective == "masked"))


def on_device(inputs):
    return [x.to(DEVICE) for x in inputs]


@pytest.mark.parametrize(("config", "flows"), CASES)
def test_kernels_score_as_the_reference(config, flows, monkeypatch):
    model, inputs = prepare(config, flows)
    per_flow = config.views * inputs[0][0].numel() // config.patch * config.inner
    monkeypatch.setattr(engine, "PART_VALUES", per_flow * max(1, flows - 1))
    got = results(engine.GpuEngine(state(model), config, DEVICE), on_device(inputs))
    tolerance = 3e-2 if config.objective == "masked" else 1e-3
    torch.testing.assert_close(got, results(model, inputs), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("config", "flows"), CASES)
def test_kernels_train_as_the_reference(config, flows, monkeypatch):
    model, inputs = prepare(config, flows)

    # Two flows are always fully correlated, which leaves that loss nothing but rounding to follow.
    # Its inputs get a gradient of their own here.
    def pull(layer, embeddings):
        return embeddings.sin().sum()

    monkeypatch.setattr(type(model.layers[0]), "disentanglement_loss", pull)
    expected = loss_and_gradients(model, inputs)
    model.to(DEVICE).backend = "kernels"
    monkeypatch.setattr(
        cpu, "encode", lambda c, folded, x, _: gpu.encode(c, folded, model.embed(x))
    )
    got = loss_and_gradients(model, on_device(inputs))
    # The interpreter multiplies in float32, a GPU in TF32.
    assert_each_close(got, expected, 1e-3 if INTERPRETED else 5e-2)


@pytest.mark.skipif(INTERPRETED, reason="this is the run that it starts")
def test_in_the_interpreter():
    """Triton reads the setting when it is first imported, hence a process of its own."""
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            __file__,
            "-k",
            "as_the",
        ],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert f"{2 * len(TINY)} passed" in run.stdout, run.stdout


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("preset", "capability", "shared_kib"), [("default", 90, 227), ("paper", 86, 99)]
)
def test_the_kernels_compile_and_fit(preset, capability, shared_kib):
    """Compiling is slow, so each preset meets one GPU: the larger one that with less memory."""
    command = [sys.executable, "-m", "tests.disenmamba.compile_ahead", str(capability), preset]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    launches = [line.split() for line in output.splitlines()]
    assert len({name for name, _ in launches}) == 10
    assert max(int(shared) for _, shared in launches) <= shared_kib * 1024


@pytest.mark.gpu
@needs_cuda
def test_training_on_cuda_repeats_exactly():
    model, inputs = prepare(*FULL["paper"])
    model.cuda().backend = "kernels"
    first, second = (loss_and_gradients(model, on_device(inputs)) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first if "layers" in name)


@pytest.mark.gpu
@needs_cuda
def test_mamba_ssm_agrees_with_the_reference():
    mamba_ssm = pytest.importorskip("mamba_ssm")
    model, inputs = prepare(DisenMambaConfig(length=40), 8)
    block, theirs, sequence = model.layers[0].blocks[0], mamba_ssm.Mamba(32), torch.randn(2, 99, 32)
    theirs.load_state_dict(block.state_dict())
    torch.testing.assert_close(
        theirs.cuda()(sequence.cuda()).cpu(), block(sequence), rtol=1e-3, atol=1e-4
    )
    expected = loss(model, inputs).item()
    model.cuda().backend = "mamba-ssm"
    assert loss(model, on_device(inputs)).item() == pytest.approx(expected, rel=1e-3)
