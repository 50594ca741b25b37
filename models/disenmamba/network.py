"""DisenMamba in float32 torch. Equation numbers are the paper's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddflow.models.disenmamba.config import (
    BYTE_VALUES,
    CLASSES,
    COSINE_EPSILON,
    EMBEDDING_TAPS,
    NORM_EPSILON,
    TOKENS,
    DisenMambaConfig,
)
from oddflow.models.disenmamba.cpu import autograd as cpu
from oddflow.models.disenmamba.fold import Ends, fold
from oddflow.models.disenmamba.layer import DisentangledLayer, Representations
from oddflow.models.disenmamba.positions import sine_cosine

Backend = Literal["kernels", "reference", "mamba-ssm"]


class _Encoded(NamedTuple):
    h: Tensor  # [batch, tokens, width]
    # Each layer's mean token of each view, [views, batch, width]. Only training asks for them.
    embeddings: Callable[[], Sequence[Tensor]]
    cpu_ends: Ends | None  # The folded head, if the CPU kernels are to run it.


class DisenMamba(nn.Module):
    """Takes integer tokens of shape [batch, packets, length * patch].

    `packets` may be under the config's. `loss` and `score` belong to the objective "reconstruct";
    `logits`, `masked_loss` and `surprise` to "masked".

    The back end "kernels" runs numba on a CPU and Triton on a GPU. "reference" is plain torch, and
    "mamba-ssm" is the reference with its Mamba blocks on that package.

    The CPU kernels run on `threads` threads, by default as many as torch's. Train with
    `torch.set_num_threads(1)` and `threads` set: torch's idle threads spin on the same cores.
    """

    def __init__(
        self, config: DisenMambaConfig, backend: Backend = "kernels", threads: int | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.threads = threads
        shape = (config.packets, config.length, config.width)
        self.position: Tensor
        if config.objective == "reconstruct":
            self.embedding: nn.Module = nn.Conv1d(1, config.width, EMBEDDING_TAPS, padding="same")
            table = torch.from_numpy(sine_cosine(config.packets * config.length, config.width))
            self.register_buffer("position", table.view(shape), persistent=False)
            self.head = nn.Linear(config.width, 1)
        else:
            table = torch.randn(config.patch * TOKENS, config.width) / config.patch**0.5
            self.embedding = nn.Embedding(len(table), config.width, _weight=table)
            self.position = nn.Parameter(torch.randn(shape))
            self.head_norm = nn.RMSNorm(config.width, NORM_EPSILON)
            self.head = nn.Linear(config.width, config.patch * CLASSES)
        self.layers = nn.ModuleList(DisentangledLayer(config) for _ in range(config.layers))

    def embed(self, tokens: Tensor) -> Tensor:
        """Equation 2: [batch, packets, length, width]."""
        if self.config.objective == "reconstruct":
            data: Tensor = self.embedding(_magnitudes(tokens)[:, None]).mT
            data = data.unflatten(1, tokens.shape[1:])
        else:
            places = torch.arange(self.config.patch, device=tokens.device)
            patches = torch.unflatten(tokens, 2, (-1, self.config.patch))
            data = self.embedding(patches + places * TOKENS).sum(3)
        return data + self.position[: tokens.shape[1]]

    def representations(self, tokens: Tensor) -> list[Representations]:
        """Each layer's views, branches and fusion, for an analysis such as CKA.

        The kernels never form these, so this runs the reference, or mamba-ssm if that is chosen.
        """
        self.config.check_input(self.config.objective, tokens.shape)
        return self._run_layers(tokens)[1]

    def loss(self, tokens: Tensor) -> Tensor:
        """Equations 10 and 11."""
        self.config.check_input("reconstruct", tokens.shape)
        encoded = self._encode(tokens)
        return self._cosine_distance(tokens, encoded.h).sum() + self._disentanglement(encoded)

    def score(self, tokens: Tensor) -> Tensor:
        """Equation 12: [batch]."""
        self.config.check_input("reconstruct", tokens.shape)
        return self._cosine_distance(tokens, self._encode(tokens).h)

    def logits(self, shown: Tensor) -> Tensor:
        """[batch, packets, length * patch, CLASSES]."""
        self.config.check_input("masked", shown.shape)
        return torch.unflatten(self._classify(self._encode(shown).h), 1, shown.shape[1:])

    def masked_loss(self, shown: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy where targets >= 0, plus the disentanglement loss over the batch size.

        That is equation 11 divided by the batch size, as equation 10 is a sum over flows.
        """
        self.config.check_input("masked", shown.shape, targets.shape)
        encoded = self._encode(shown)
        if encoded.cpu_ends is not None:
            total = cpu.surprise(encoded.cpu_ends, encoded.h, targets, self._threads())[0].sum()
        else:
            # On a GPU, picking out the targets would stall the host and rule out CUDA graphs.
            logits, wanted = self._classify(encoded.h).flatten(0, 1), targets.flatten().long()
            total = functional.cross_entropy(
                logits, wanted.clamp_min(-1), ignore_index=-1, reduction="none"
            ).sum()
        return total / (targets >= 0).sum().clamp_min(1) + self._disentanglement(encoded) / len(
            shown
        )

    def surprise(self, shown: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's negative log-likelihood, and the prediction's entropy, in nats.

        Both have the shape of `targets`, and are 0 where targets < 0. The entropy has no gradient.
        """
        self.config.check_input("masked", shown.shape, targets.shape)
        encoded = self._encode(shown)
        if encoded.cpu_ends is not None:
            return cpu.surprise(encoded.cpu_ends, encoded.h, targets, self._threads())
        log_p = self._classify(encoded.h).unflatten(1, shown.shape[1:]).log_softmax(-1)
        nll = -log_p.gather(-1, targets.clamp_min(0).long()[..., None])[..., 0]
        entropy = -(log_p.exp() * log_p).sum(-1).detach()
        return nll.where(targets >= 0, 0), entropy.where(targets >= 0, 0)

    def _threads(self) -> int:
        return self.threads or torch.get_num_threads()

    def _run_layers(self, tokens: Tensor) -> tuple[Tensor, list[Representations]]:
        h, layers = self.embed(tokens), []
        for layer in self.layers:
            h, parts = layer(h, self.backend == "mamba-ssm")
            layers.append(parts)
        return h, layers

    def _encode(self, tokens: Tensor) -> _Encoded:
        if self.backend != "kernels":
            h, layers = self._run_layers(tokens)
            return _Encoded(
                h.flatten(1, 2), lambda: [parts.views.mean((2, 3)) for parts in layers], None
            )

        weights = dict(self.named_parameters()) | {"position": self.position}
        folded = fold(weights, self.config, torch, Tensor.detach)
        if tokens.is_cpu:
            h, sums = cpu.encode(self.config, folded, tokens, self._threads())
        else:
            from oddflow.models.disenmamba.gpu import autograd as gpu

            h, sums = gpu.encode(self.config, folded, self.embed(tokens))
        means = sums.transpose(0, 1).unflatten(0, (self.config.layers, -1)) / h.shape[1]
        return _Encoded(
            h,
            lambda: (means @ folded.view_projection).unbind(),
            folded.ends if tokens.is_cpu else None,
        )

    def _disentanglement(self, encoded: _Encoded) -> Tensor:
        """Equation 7."""
        layers = cast(Iterable[DisentangledLayer], self.layers)
        pairs = zip(layers, encoded.embeddings(), strict=True)
        losses = [layer.disentanglement_loss(embeddings) for layer, embeddings in pairs]
        return self.config.disentangle_weight * torch.stack(losses).mean()

    def _classify(self, h: Tensor) -> Tensor:
        logits: Tensor = self.head(self.head_norm(h))
        return logits.reshape(len(h), h.shape[1] * self.config.patch, CLASSES)

    def _cosine_distance(self, tokens: Tensor, h: Tensor) -> Tensor:
        # In double precision, because 1 - cosine cancels most of a float32's digits.
        original, rebuilt = _magnitudes(tokens).double(), self.head(h).flatten(1).double()
        return (1 - functional.cosine_similarity(original, rebuilt, eps=COSINE_EPSILON)).float()


def _magnitudes(tokens: Tensor) -> Tensor:
    """[batch, packets * length] in [0, 1]. ABSENT counts as zero, the paper's padding."""
    return (tokens.flatten(1).int() % BYTE_VALUES) / (BYTE_VALUES - 1)
