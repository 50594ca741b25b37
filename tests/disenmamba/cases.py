"""Networks, inputs and comparisons that the DisenMamba tests share."""

import torch

from oddflow.models.disenmamba.config import ABSENT, HIDDEN, DisenMambaConfig
from oddflow.models.disenmamba.network import DisenMamba

MASKED = {"objective": "masked", "residual": True, "fixed_decay": True, "expand": 1}


def small(**changes):
    sizes = {"packets": 3, "length": 5, "width": 16, "layers": 2, "state": 4, "feed_forward": 32}
    return DisenMambaConfig(**sizes | changes)


def network(config, seed=0):
    """A reference network, moved off its initial values so that every weight has an effect."""
    torch.manual_seed(seed)
    model = DisenMamba(config, "reference")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("dt_proj.bias"):
                weight.uniform_(-4, 1)
            elif name.endswith(("x_proj.weight", "in_proj.weight")):
                weight.mul_(2.5)
            elif weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def batch(config, flows, packets=None, seed=1):
    """The arguments of the objective's methods: (tokens,) or (shown, targets)."""
    random = torch.Generator().manual_seed(seed)
    shape = (flows, packets or config.packets, config.length * config.patch)
    tokens = torch.randint(0, 256, shape, generator=random).short()
    tokens[torch.rand(shape, generator=random) < 0.2] = ABSENT
    if config.objective == "reconstruct":
        return (tokens,)
    hide = torch.rand(shape, generator=random) < 0.5
    return torch.where(hide, HIDDEN, tokens), torch.where(hide, tokens, -1)


def state(model):
    return {name: weight.cpu().numpy() for name, weight in model.state_dict().items()}


@torch.no_grad()
def results(scorer, inputs):
    """What a network or an engine says of each flow, as one CPU tensor with flows first."""
    if scorer.config.objective == "reconstruct":
        return torch.as_tensor(scorer.score(*inputs)).cpu()
    return torch.stack([torch.as_tensor(x) for x in scorer.surprise(*inputs)], dim=1).cpu()


def loss(model, inputs):
    return (model.masked_loss if model.config.objective == "masked" else model.loss)(*inputs)


def loss_and_gradients(model, inputs):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    value = loss(model, inputs)
    gradients = torch.autograd.grad(value, list(weights.values()))
    return {"loss": value.detach().cpu()} | {
        name: gradient.cpu() for name, gradient in zip(weights, gradients, strict=True)
    }


def assert_each_close(got, expected, tolerance):
    """Every tensor within a relative error of its own, so that no large one hides a small one."""
    errors = {name: float((got[name] - x).norm() / x.norm()) for name, x in expected.items()}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
