"""DisenMamba in float32 torch. Equation numbers are the paper's."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddflow.models.disenmamba.config import (
    BYTE_VALUES,
    CLASSES,
    COSINE_EPSILON,
    NORM_EPSILON,
    TOKENS,
    DisenMambaConfig,
)
from oddflow.models.disenmamba.layer import DisentangledLayer, Representations
from oddflow.models.disenmamba.positions import sine_cosine

Backend = Literal["kernels", "reference"]
EMBEDDING_TAPS = 3


class DisenMamba(nn.Module):
    """Takes integer tokens of shape [batch, packets, length]; `packets` may be under the config's.

    `loss` and `score` belong to the objective "reconstruct"; `logits`, `masked_loss` and
    `surprise` to "masked".
    """

    def __init__(self, config: DisenMambaConfig, backend: Backend = "kernels") -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        shape = (config.packets, config.length, config.width)
        self.position: Tensor
        if config.objective == "reconstruct":
            self.embedding: nn.Module = nn.Conv1d(1, config.width, EMBEDDING_TAPS, padding="same")
            table = torch.from_numpy(sine_cosine(config.packets * config.length, config.width))
            self.register_buffer("position", table.view(shape), persistent=False)
            self.head = nn.Linear(config.width, 1)
        else:
            self.embedding = nn.Embedding(TOKENS, config.width)
            self.position = nn.Parameter(torch.randn(shape))
            self.head_norm = nn.RMSNorm(config.width, NORM_EPSILON)
            self.head = nn.Linear(config.width, CLASSES)
        self.layers = nn.ModuleList(DisentangledLayer(config) for _ in range(config.layers))

    def embed(self, tokens: Tensor) -> Tensor:
        """Equation 2: [batch, packets, length, width]."""
        self.config.check_shape(tokens.shape)
        if self.config.objective == "reconstruct":
            data: Tensor = self.embedding(_magnitudes(tokens)[:, None]).mT
            data = data.unflatten(1, tokens.shape[1:])
        else:
            data = self.embedding(tokens.int())
        return data + self.position[: tokens.shape[1]]

    def encode(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's output, and the weighted disentanglement loss (equation 7)."""
        h = self.embed(tokens)
        losses = []
        for layer in self.layers:
            assert isinstance(layer, DisentangledLayer)
            h, parts = layer(h, self.backend)
            losses.append(layer.disentanglement_loss(parts.views.mean((2, 3))))
        return h, self.config.disentangle_weight * torch.stack(losses).mean()

    def representations(self, tokens: Tensor) -> list[Representations]:
        """Each layer's views, branches and fusion, for an analysis such as CKA."""
        h = self.embed(tokens)
        layers = []
        for layer in self.layers:
            h, parts = layer(h, self.backend)
            layers.append(parts)
        return layers

    def loss(self, tokens: Tensor) -> Tensor:
        """Equations 10 and 11."""
        h, disentanglement = self.encode(tokens)
        return self._cosine_distance(tokens, h).sum() + disentanglement

    def score(self, tokens: Tensor) -> Tensor:
        """Equation 12: [batch]."""
        return self._cosine_distance(tokens, self.encode(tokens)[0])

    def logits(self, shown: Tensor) -> Tensor:
        """[batch, packets, length, CLASSES]."""
        return self._classify(self.encode(shown)[0])

    def masked_loss(self, shown: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy where targets >= 0, plus the disentanglement loss over the batch size.

        That is equation 11 divided by the batch size, as equation 10 is a sum over flows.
        """
        self.config.check_shape(shown.shape, targets.shape)
        h, disentanglement = self.encode(shown)
        asked = targets >= 0
        logits = self._classify(h[asked])
        total = functional.cross_entropy(logits, targets[asked].long(), reduction="sum")
        return total / asked.sum().clamp_min(1) + disentanglement / len(shown)

    def surprise(self, shown: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's negative log-likelihood, and the prediction's entropy, in nats.

        Both are [batch, packets, length], and 0 where targets < 0.
        """
        self.config.check_shape(shown.shape, targets.shape)
        asked = targets >= 0
        log_p = self._classify(self.encode(shown)[0][asked]).log_softmax(-1)
        nll, entropy = log_p.new_zeros(2, *targets.shape)
        nll = nll.masked_scatter(asked, -log_p.gather(1, targets[asked].long()[:, None]))
        return nll, entropy.masked_scatter(asked, -(log_p.exp() * log_p).sum(-1))

    def _classify(self, h: Tensor) -> Tensor:
        logits: Tensor = self.head(self.head_norm(h))
        return logits

    def _cosine_distance(self, tokens: Tensor, h: Tensor) -> Tensor:
        # In double precision, because 1 - cosine cancels most of a float32's digits.
        original, rebuilt = _magnitudes(tokens).double(), self.head(h).flatten(1).double()
        return (1 - functional.cosine_similarity(original, rebuilt, eps=COSINE_EPSILON)).float()


def _magnitudes(tokens: Tensor) -> Tensor:
    """[batch, packets * length] in [0, 1]. ABSENT counts as zero, the paper's padding."""
    return (tokens.flatten(1).int() % BYTE_VALUES) / (BYTE_VALUES - 1)
