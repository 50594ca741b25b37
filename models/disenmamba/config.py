"""DisenMamba's sizes and variants. Importing this does not import torch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

BYTE_VALUES = 256
ABSENT = 256  # The token of a position past the end of a packet or flow.
HIDDEN = 257  # The token of a position that the network must predict.
CLASSES = 257  # What a hidden token may be: a byte, or ABSENT.
TOKENS = 258

VIEWS = ("flow", "packet", "flow reversed", "packet reversed")
NORM_EPSILON = 1e-5
COSINE_EPSILON = 1e-8
MIN_WIDTH = 16  # One SIMD vector, and the smallest side of a tensor-core product.
MIN_STATE = 4  # One 16-byte load on a GPU.
EMBEDDING_TAPS = 3

Objective = Literal["reconstruct", "masked"]
# The rows of the paper's Table 2, in order.
Ablation = Literal[
    "unidirectional",
    "summation",
    "no_disentangle",
    "no_shared",
    "no_private",
    "no_disentanglement_loss",
    "no_low_rank",
    "no_stop_gradient",
]
ABLATIONS: tuple[Ablation, ...] = get_args(Ablation)


@dataclass(frozen=True)
class DisenMambaConfig:
    """The defaults are the paper's (section 4.1), and standard Mamba's where it is silent."""

    packets: int = 4
    length: int = 600
    width: int = 32
    layers: int = 3
    state: int = 16
    expand: int = 2
    conv: int = 4
    rank: int = 8
    feed_forward: int = 128
    # Pre-normalised residual connections around the scan and the feed-forward network.
    residual: bool = False
    # Keep A at -1 to -state, so that every decay is a power of one exponential.
    fixed_decay: bool = False
    objective: Objective = "reconstruct"
    # So many values side by side make one token, as pixels do in a vision transformer. Each place
    # in a patch has its own embedding and its own head. `length` counts tokens.
    patch: int = 1
    # Whether scoring asks for every absent field, or only for those of the whole flow.
    predicts_all_absences: bool = True
    disentangle_weight: float = 1.0
    ablation: Ablation | None = None

    def __post_init__(self) -> None:
        for name in ("packets", "length", "layers", "expand", "conv", "rank", "patch"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        for name, size, least in (
            ("width", self.width, MIN_WIDTH),
            ("width * expand", self.inner, MIN_WIDTH),
            ("feed_forward", self.feed_forward, MIN_WIDTH),
            ("state", self.state, MIN_STATE),
        ):
            if size < least or size.bit_count() != 1:
                raise ValueError(f"{name} must be a power of two from {least} up, not {size}")
        if self.objective not in get_args(Objective):
            raise ValueError(f"objective must be one of {get_args(Objective)}: {self.objective!r}")
        if self.patch > 1 and self.objective != "masked":
            raise ValueError("patch must be 1 unless the objective is 'masked'")
        if self.ablation is not None and self.ablation not in ABLATIONS:
            raise ValueError(f"ablation must be one of {ABLATIONS}: {self.ablation!r}")

    @property
    def inner(self) -> int:
        """Channels inside one Mamba block."""
        return self.width * self.expand

    @property
    def step_rank(self) -> int:
        """Rank of the projection to a Mamba block's step sizes (mamba-ssm's dt_rank)."""
        return math.ceil(self.width / 16)

    @property
    def views(self) -> int:
        return 1 if self.ablation == "unidirectional" else len(VIEWS)

    def check_input(self, objective: Objective, *shapes: tuple[int, ...]) -> None:
        """Refuse a call meant for the other objective, or a batch of the wrong shape."""
        if objective != self.objective:
            raise ValueError(f"this needs the objective {objective!r}, not {self.objective!r}")
        shape, values = tuple(shapes[0]), self.length * self.patch
        if len(shape) != 3 or not 1 <= shape[1] <= self.packets or shape[2] != values:
            raise ValueError(
                f"expected tokens of shape [batch, 1 to {self.packets}, {values}], not {shape}"
            )
        if any(tuple(other) != shape for other in shapes):
            raise ValueError(f"tokens and targets differ in shape: {shapes}")
