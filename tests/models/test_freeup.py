from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from oddflow.errors import ModelError
from oddflow.models.encoding import grid
from oddflow.models.freeup.config import ABLATIONS, SCORE_ABLATIONS, FreeUpConfig
from oddflow.models.freeup.evidence import Evidence
from oddflow.models.freeup.network import FreeUp, bit_planes
from oddflow.models.freeup.runtime import OnnxFreeUp
from oddflow.models.presets import PRESETS
from oddflow.training.export import to_onnx
from tests.models.flows import NORMAL, read

SMALL = FreeUpConfig(channels=2, side=12, width=8, latent=6, cutoff=2.0)


def network(config=SMALL):
    torch.manual_seed(0)
    return FreeUp(config)


def tokens(count=5):
    return torch.tensor(np.random.default_rng(0).integers(0, 256, (count, 2 * 12 * 12), np.uint8))


def evidence(seed):
    mean, v, alpha, beta = torch.tensor(np.random.default_rng(seed).uniform(0.1, 3, (4, 50)))
    return Evidence(mean, v, alpha + 1, beta)


def gaussian(side, cutoff):
    """The textbook mask, on a centred spectrum."""
    u, v = np.meshgrid(np.arange(side) - side // 2, np.arange(side) - side // 2)
    return np.fft.ifftshift(np.exp(-(u**2 + v**2) / (2 * cutoff**2)))


def test_the_paper_size_has_the_published_parameter_count():
    count = sum(parameter.numel() for parameter in FreeUp(FreeUpConfig()).parameters())
    assert count == pytest.approx(6.46e6, rel=0.002)


def test_bands_equal_gaussian_filters_in_the_frequency_domain():
    x = np.random.default_rng(0).random((2, 8, 40, 40), np.float32)
    model, mask = FreeUp(FreeUpConfig()), gaussian(40, 5)
    for name, passed in (("low", mask), ("high", 1 - mask)):
        expected = np.fft.ifft2(np.fft.fft2(x) * passed).real
        np.testing.assert_allclose(model.bands(torch.tensor(x))[name], expected, atol=1e-5)


def test_likelihood_is_a_student_t():
    e, x = evidence(0), torch.linspace(-2, 4, 50, dtype=torch.float64)
    scale = (e.beta * (1 + e.v) / (e.v * e.alpha)).sqrt()
    np.testing.assert_allclose(e.nll(x), -stats.t.logpdf(x, 2 * e.alpha, e.mean, scale))


def test_uncertainty_is_the_expected_variance_over_v():
    e = evidence(0)
    np.testing.assert_allclose(
        e.uncertainty(), stats.invgamma.mean(e.alpha, scale=e.beta) / e.v.numpy()
    )


def test_fusion_of_a_worked_example():
    low, high = Evidence(*torch.tensor([0.0, 1, 2, 3])), Evidence(*torch.tensor([4.0, 3, 5, 1]))
    # The mean is (1*0 + 3*4) / 4, and beta is 3 + 1 + (1 * 3**2 + 3 * 1**2) / 2.
    assert [float(value) for value in low.fuse(high)] == [3, 4, 7.5, 10]
    assert float(low.penalty(torch.tensor(-2.0))) == 2 * (2 * 1 + 2)


def test_each_branch_is_completed_with_the_other_band():
    model = network()
    x = model.image(tokens())
    low, high = model.bands(x)["low"], model.bands(x)["high"]
    rebuilt = [branch.mean for branch in model.branches(x)]
    torch.testing.assert_close(rebuilt[0], model.autoencoders[0](low) + high)
    torch.testing.assert_close(rebuilt[1], model.autoencoders[1](high) + low)


@torch.no_grad()
def test_the_loss_has_every_term_for_both_branches_and_their_fusion():
    model, mask = network(), gaussian(12, 2)
    x = model.image(tokens())
    low, high = model.branches(x)
    expected = 0
    for e, passed in ((low, mask), (high, 1 - mask), (low.fuse(high), 1)):
        mean, v, alpha, beta = (part.numpy() for part in e)
        error = np.abs(x.numpy() - mean)
        spectrum = np.abs(np.fft.fft2(x) * passed - np.fft.fft2(mean) * passed)
        typical = np.sqrt(np.square(error).mean((1, 2, 3), keepdims=True))  # one for each flow
        nll = -stats.t.logpdf(
            mean + typical, 2 * alpha, mean, np.sqrt(beta * (1 + v) / (v * alpha))
        )
        expected += error.mean() + 1e-2 * spectrum.mean() + 1e-2 * nll.mean()
        expected += 1e-4 * (error * (2 * v + alpha)).mean()
    assert model.loss(tokens()).item() == pytest.approx(expected, rel=1e-5)


def test_the_loss_reaches_every_parameter():
    model = network(replace(SMALL, width=32))
    model.loss(tokens()).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


@pytest.mark.parametrize("ablation", ABLATIONS)
@torch.no_grad()
def test_an_ablation_changes_the_loss_or_else_the_score(ablation):
    plain, ablated = network(), network(replace(SMALL, ablation=ablation))
    same_loss = torch.equal(plain.loss(tokens()), ablated.loss(tokens()))
    assert same_loss == (ablation in SCORE_ABLATIONS)
    assert torch.equal(plain(tokens()), ablated(tokens())) == (ablation == "no_frequency_loss")


def dense_network(**changes):
    model = network(replace(PRESETS["default"].freeup, **changes))
    grids = torch.tensor(grid.encode(read(NORMAL).slice(0, 6)))
    model.centre_on(grids)
    return model, grids


def test_the_likelihood_trains_only_the_evidence_of_a_dense_network():
    gradients = []
    for weight in (1e-3, 1.0):
        model, grids = dense_network(nll_weight=weight)
        model.loss(grids).backward()
        gradients.append([part[0][1].weight.grad for part in (model.autoencoders, model.heads)])
    assert [torch.equal(*pair) for pair in zip(*gradients, strict=True)] == [True, False]


@torch.no_grad()
def test_a_dense_network_scores_the_errors_of_both_branches_and_their_fusion():
    model, grids = dense_network()
    pixels = bit_planes()[grids.long()].mT.reshape(-1, 9, 16, 16)
    low, high = model.branches(model.image(grids))
    rebuilt = (e.mean / model.scale + pixels.mean(0) for e in (low, high, low.fuse(high)))
    expected = sum((pixels - image).square().mean(1).flatten(1) for image in rebuilt)
    torch.testing.assert_close(model(grids), expected)
    halved = model.half()(grids)  # as on a GPU
    torch.testing.assert_close(halved.float(), expected, rtol=0.02, atol=1e-3)


def test_near_tokens_differ_in_one_pixel_and_absent_ones_are_blank():
    planes = bit_planes()
    assert ((planes[1:256] - planes[:255]).abs().sum(1) == 1).all()
    assert len(planes.unique(dim=0)) == 257
    assert not planes[256].any()


def test_onnx_runtime_agrees_with_torch_in_any_batch():
    model, batch = network().eval(), tokens(19)
    exported = to_onnx(model, batch[:2])
    runtime = OnnxFreeUp(exported)
    scores = runtime(batch.numpy())
    np.testing.assert_allclose(scores, model(batch).detach(), rtol=1e-4)
    np.testing.assert_array_equal(runtime(batch[11:12].numpy()), scores[11:12])
    assert b"network.py" not in exported
    if not torch.cuda.is_available():
        with pytest.raises(ModelError, match="CUDA provider"):
            OnnxFreeUp(exported, gpu=0)
