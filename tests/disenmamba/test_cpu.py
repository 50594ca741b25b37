"""The numba kernels, against the reference."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from scipy.special import expit

from oddflow.models.disenmamba.config import ABLATIONS, CLASSES, TOKENS, DisenMambaConfig
from oddflow.models.disenmamba.cpu import simd
from oddflow.models.disenmamba.cpu.engine import CpuEngine
from oddflow.models.disenmamba.network import DisenMamba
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

CONFIGS = {
    "paper": DisenMambaConfig(length=37),
    "masked": small(**MASKED, packets=8, length=19, width=32, state=8, patch=3),
    "wide": small(width=64, state=32, conv=6, layers=1, residual=True, feed_forward=256),
    "no-convolution": small(objective="masked", fixed_decay=True, conv=1, length=45),
    **{ablation: small(ablation=ablation) for ablation in ABLATIONS},
}


def arrays(inputs):
    return [x.numpy() for x in inputs]


@numba.njit
def _activations(x, out):
    for column in range(0, x.shape[1], simd.LANES):
        simd.store(out, 0, column, simd.exp2(simd.load(x, 0, column)))
        simd.store(out, 1, column, simd.sigmoid(simd.load(x, 0, column)))
        simd.store(out, 2, column, simd.softplus(simd.load(x, 0, column)))


def test_vector_activations():
    x = np.r_[np.linspace(-30, 30, 1020), -1e30, -200, 200, 1e30].astype(np.float32)
    out = np.empty((3, len(x)), np.float32)
    _activations(x[None], out)
    x = x.astype(float)
    np.testing.assert_allclose(out[0, x <= 0], np.exp2(x[x <= 0]), rtol=3e-7, atol=1e-18)
    np.testing.assert_allclose(out[1:], [expit(x), np.logaddexp(0, x)], rtol=3e-6, atol=1e-18)


@pytest.mark.parametrize("name", CONFIGS)
def test_kernels_match_the_reference(name):
    model = network(CONFIGS[name])
    inputs = batch(model.config, 5, model.config.packets - 1)
    expected, gradients = results(model, inputs), loss_and_gradients(model, inputs)
    model.backend, model.threads = "kernels", 2
    assert_each_close(loss_and_gradients(model, inputs), gradients, 1e-3)
    torch.testing.assert_close(results(model, inputs), expected, rtol=1e-4, atol=1e-5)
    got = results(CpuEngine(state(model), model.config), arrays(inputs))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_the_engine_at_the_paper_size():
    model = network(DisenMambaConfig())
    inputs = batch(model.config, 1)
    got = results(CpuEngine(state(model), model.config), arrays(inputs))
    torch.testing.assert_close(got, results(model, inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["paper", "masked"])
def test_a_result_depends_on_no_batch_and_no_other_caller(name):
    model = network(CONFIGS[name])
    inputs = arrays(batch(model.config, 130))
    whole = results(CpuEngine(state(model), model.config, threads=1), inputs)
    engine = CpuEngine(state(model), model.config, threads=3)
    parts = [slice(0, 0), slice(7, 8), slice(3, 70), slice(None, None, -1), slice(1, None, 3)]
    with ThreadPoolExecutor(len(parts)) as pool:
        got = pool.map(lambda part: results(engine, [x[part] for x in inputs]), parts)
    for part, result in zip(parts, got, strict=True):
        np.testing.assert_array_equal(result, whole.numpy()[part])


def test_training_learns_to_read_a_hidden_token_from_the_packet_before():
    torch.manual_seed(0)
    model = DisenMamba(small(**MASKED, packets=2, length=4, disentangle_weight=0.01))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        shown = torch.randint(0, 4, (32, 1, 4)).short().repeat(1, 2, 1)
        targets = torch.full_like(shown, -1)
        targets[:, 1], shown[:, 1] = shown[:, 1], TOKENS - 1
        optimiser.zero_grad()
        value = loss(model, (shown, targets))
        value.backward()
        optimiser.step()
    assert value < 0.2 * np.log(4)


def test_bad_batches_are_refused():
    config = small(**MASKED)
    engine, (shown, targets) = CpuEngine(state(network(config)), config), arrays(batch(config, 2))
    for arguments, message in (
        ((np.full_like(shown, TOKENS), targets), "tokens must be from 0 to 257"),
        ((np.full_like(shown, -1), targets), "tokens must be from 0 to 257"),
        ((shown, np.full_like(targets, CLASSES)), "targets must be under 257"),
        ((shown, targets[:1]), "differ in shape"),
        ((shown[:, :, :4], targets[:, :, :4]), "expected tokens of shape"),
        ((shown.repeat(2, 1), targets.repeat(2, 1)), "expected tokens of shape"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.surprise(*arguments)
    with pytest.raises(ValueError, match="needs the objective 'reconstruct'"):
        engine.score(shown)


def test_weights_of_another_size_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        CpuEngine(state(network(small(**MASKED))), small(**MASKED, length=6))
    with pytest.raises(ValueError, match="do not fit"):
        CpuEngine(state(network(small(width=32))), small())


def test_the_engine_imports_neither_torch_nor_triton():
    code = f"import sys, {CpuEngine.__module__}; print({{'torch', 'triton'}} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
