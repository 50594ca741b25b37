"""The torch reference, against values worked out independently."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine
from scipy.special import expit
from scipy.stats import entropy

from oddflow.models.disenmamba.config import ABLATIONS, ABSENT, CLASSES, DisenMambaConfig
from oddflow.models.disenmamba.layer import cross_covariance, from_view, to_view
from oddflow.models.disenmamba.mamba import MambaBlock, selective_scan
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.disenmamba.positions import sine_cosine
from tests.disenmamba.cases import MASKED, batch, loss_and_gradients, network, small, state


def test_the_paper_size():
    block = 32 * 128 + 64 * 5 + 64 * 34 + 64 * 3 + 64 * 16 + 64 + 64 * 32
    branches = 32 * 32 + 4 * 2 * 32 * 8 + 128 * 32
    feed_forward = 64 + 33 * 128 + 129 * 32
    expected = 3 * (4 * block + branches + feed_forward) + 4 * 32 + 33
    assert sum(p.numel() for p in DisenMamba(DisenMambaConfig()).parameters()) == expected


def test_a_block_has_mamba_ssm_keys_and_initial_values():
    block = MambaBlock(DisenMambaConfig())
    assert {name: x.shape for name, x in state(block).items()} == {
        "A_log": (64, 16),
        "D": (64,),
        "in_proj.weight": (128, 32),
        "conv1d.weight": (64, 1, 4),
        "conv1d.bias": (64,),
        "x_proj.weight": (34, 64),
        "dt_proj.weight": (64, 2),
        "dt_proj.bias": (64,),
        "out_proj.weight": (32, 64),
    }
    steps = np.logaddexp(0, state(block)["dt_proj.bias"])
    assert 0.99e-3 < steps.min() < 1e-2 < steps.max() < 0.101
    np.testing.assert_allclose(np.exp(state(block)["A_log"][5]), np.arange(1, 17), rtol=1e-6)


def test_the_scan_by_hand():
    u, b, c = (torch.tensor(x).view(1, 3, 1) for x in ([1.0, 2, 4], [1.0, 1, 2], [1.0, 2, 1]))
    step, halving = torch.tensor([1.0, 1, 2]).view(1, 3, 1), torch.tensor([[-math.log(2)]])
    # The states are 1, 1/2 + 2, and 2.5/4 + 2*2*4.
    assert selective_scan(u, step, halving, b, c).flatten().tolist() == pytest.approx(
        [1, 5, 16.625]
    )


def test_a_block_against_the_closed_form():
    block = network(small()).layers[0].blocks[0]
    w = {name: x.astype(float) for name, x in state(block).items()}
    sequence = torch.randn(1, 7, 16)
    x, gate = np.split(sequence[0].numpy() @ w["in_proj.weight"].T, 2, axis=1)
    taps = w["conv1d.weight"][:, 0, ::-1]
    x = np.stack([np.convolve(x[:, e], taps[e])[:7] for e in range(32)], 1) + w["conv1d.bias"]
    u = x * expit(x)
    low, b, c = np.split(u @ w["x_proj.weight"].T, [1, 5], axis=1)
    step = np.logaddexp(0, low @ w["dt_proj.weight"].T + w["dt_proj.bias"])
    y = u * w["D"]
    for t in range(7):
        for earlier in range(t + 1):
            decay = np.exp(-step[earlier + 1 : t + 1].sum(0)[:, None] * np.exp(w["A_log"]))
            y[t] += decay @ (b[earlier] * c[t]) * step[earlier] * u[earlier]
    expected = (y * gate * expit(gate)) @ w["out_proj.weight"].T
    np.testing.assert_allclose(block(sequence)[0].detach(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("view", "order"),
    [
        (0, [0, 1, 2, 3, 4, 5]),
        (1, [0, 3, 1, 4, 2, 5]),
        (2, [5, 4, 3, 2, 1, 0]),
        (3, [5, 2, 4, 1, 3, 0]),
    ],
)
def test_the_order_of_each_view(view, order):
    h = torch.arange(6).view(1, 2, 3, 1)
    assert to_view(h, view).flatten().tolist() == order
    assert torch.equal(from_view(to_view(h, view), view, 2), h)


def test_positions():
    assert sine_cosine(4, 4)[3] == pytest.approx(
        [math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)]
    )


def test_cross_covariance_is_the_sum_of_squared_correlations():
    first, second = np.random.default_rng(0).normal(3, 2, (2, 20, 4))
    expected = np.square(np.corrcoef(first.T, second.T)[:4, 4:]).sum()
    got = cross_covariance(torch.tensor(first), torch.tensor(second))
    assert got.item() == pytest.approx(expected, rel=1e-4)


def test_branches_and_fusion():
    model = network(small())
    w, parts = state(model.layers[0]), model.representations(*batch(small(), 2))[0]
    views = parts.views.detach().numpy()
    shared = [view @ w["shared"] for view in views]
    private = [(views[v] - shared[v]) @ w["private_down"][v] @ w["private_up"][v] for v in range(4)]
    fused = sum(shared) + np.concatenate(private, axis=-1) @ w["private_fusion"]
    for got, expected in zip(parts[1:], (shared, private, fused), strict=True):
        np.testing.assert_allclose(got.detach(), expected, atol=1e-5)


def test_the_loss_and_score_of_a_reconstruction():
    model, (tokens,) = network(small()), batch(small(), 6)
    h, layers = model.embed(tokens), []
    for layer in model.layers:
        h, parts = layer(h)
        layers.append(parts)
    rebuilt = model.head(h).flatten(1).detach().numpy()
    original = torch.where(tokens == ABSENT, 0, tokens).flatten(1).numpy().astype(float)
    scores = [cosine(*pair) for pair in zip(original, rebuilt, strict=True)]
    penalties = [
        cross_covariance(shared.mean((1, 2)), private.mean((1, 2))).item()
        for parts in layers
        for shared, private in zip(parts.shared, parts.private, strict=True)
    ]
    assert model.score(tokens).tolist() == pytest.approx(scores, abs=1e-6)
    assert model.loss(tokens).item() == pytest.approx(sum(scores) + np.mean(penalties), rel=1e-4)


def test_surprise_and_masked_loss_follow_from_the_logits():
    config = small(**MASKED, disentangle_weight=0)
    model, (shown, targets) = network(config), batch(config, 3)
    odds = model.logits(shown).detach().double().exp().numpy()
    assert odds.shape == (*shown.shape, CLASSES)
    asked = (targets >= 0).numpy()
    chosen = odds[asked][np.arange(asked.sum()), targets[targets >= 0]]
    expected = np.log(odds[asked].sum(1) / chosen)
    nll, spread = (x.detach().numpy() for x in model.surprise(shown, targets))
    np.testing.assert_allclose(nll[asked], expected, rtol=1e-5)
    np.testing.assert_allclose(spread[asked], entropy(odds[asked], axis=1), rtol=1e-5)
    assert not nll[~asked].any() and not spread[~asked].any()
    assert model.masked_loss(shown, targets).item() == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize(("ablation", "reaches"), [(None, False), ("no_stop_gradient", True)])
def test_where_gradients_stop(ablation, reaches):
    layer, views = network(small(ablation=ablation)).layers[0], torch.randn(4, 6, 16)
    for value in (layer.disentangle(views).private.sum(), layer.disentanglement_loss(views)):
        weights = [layer.shared, layer.private_down]
        shared, private = torch.autograd.grad(value, weights, materialize_grads=True)
        assert shared.any() == reaches
        assert private.any()


# Views; whether there is a shared branch, a private one, and a disentanglement loss.
STRUCTURES = {
    None: (4, True, True, True),
    "unidirectional": (1, False, False, False),
    "summation": (4, False, False, False),
    "no_disentangle": (4, True, True, False),
    "no_shared": (4, False, True, False),
    "no_private": (4, True, False, False),
    "no_disentanglement_loss": (4, True, True, False),
    "no_low_rank": (4, True, True, True),
    "no_stop_gradient": (4, True, True, True),
}


@pytest.mark.parametrize("ablation", [None, *ABLATIONS])
def test_each_ablation_changes_what_it_should(ablation):
    model, (tokens,) = network(small(ablation=ablation, length=20)), batch(small(length=20), 4)
    views, shared, private, fused = model.representations(tokens)[0]
    penalised = not torch.isclose(model.loss(tokens), model.score(tokens).sum())
    assert (len(views), shared is not None, private is not None, penalised) == STRUCTURES[ablation]
    if private is None:
        torch.testing.assert_close(fused, (views if shared is None else shared).sum(0))
        return
    rank = torch.linalg.matrix_rank(private[0].flatten(0, -2), rtol=1e-5)
    assert rank == (16 if ablation == "no_low_rank" else 8)
    if shared is not None:
        model.layers[0].shared.data.zero_()
        unmoved = torch.equal(model.representations(tokens)[0].private, private)
        assert unmoved == (ablation == "no_disentangle")


@pytest.mark.parametrize("backend", ["reference", "kernels"])
@pytest.mark.parametrize("flows", [1, 4])
@pytest.mark.parametrize("config", [small(), small(**MASKED)], ids=["reconstruct", "masked"])
def test_identical_empty_flows_give_finite_gradients(config, flows, backend):
    model = network(config)
    model.backend = backend
    tokens = torch.full((flows, 3, 5), ABSENT, dtype=torch.int16)
    inputs = (tokens, torch.full_like(tokens, -1))[: len(batch(config, 1))]
    assert all(x.isfinite().all() for x in loss_and_gradients(model, inputs).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 24}, "width must be a power of two"),
        ({"state": 2}, "state must be a power of two from 4"),
        ({"layers": 0}, "layers must be at least 1"),
        ({"objective": "guess"}, "objective must be one of"),
        ({"ablation": "no_mamba"}, "ablation must be one of"),
    ],
)
def test_bad_sizes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        DisenMambaConfig(**changes)
