"""DisenMamba's kernels beside their peers: python -m benchmarks.disenmamba --device cpu|cuda.

The peer has the same weights. On a CPU it is the plain torch reference, and both use one thread.
On a GPU it is mamba-ssm with causal-conv1d, at the best of several batch sizes and precisions,
if those are installed. A `default` flow here is one masked pass, of the two that scoring takes.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import Rate, Row, measure, print_table
from oddflow.models.cuda_graphs import GraphRunner
from oddflow.models.disenmamba.config import BYTE_VALUES, HIDDEN, DisenMambaConfig
from oddflow.models.disenmamba.cpu.engine import CpuEngine
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.presets import PRESETS

PRECISIONS = (torch.bfloat16, torch.float16, torch.float32)
# Batch sizes: the engine's, the peer's, and the one that both train on.
CPU_BATCHES = {"paper": ((8,), (2, 8), 2), "default": ((256,), (32, 256), 32)}
GPU_BATCHES = {
    "paper": ((512, 768), (64, 128, 512), 128),
    "default": ((8192, 16384), (1024, 4096), 256),
}


def random_batch(config: DisenMambaConfig, flows: int, device: str) -> list[Tensor]:
    shape = (flows, config.packets, config.length * config.patch)
    tokens = torch.randint(BYTE_VALUES, shape, dtype=torch.int16, device=device)
    if config.objective == "reconstruct":
        return [tokens]
    hide = torch.rand(shape, device=device) < 0.5
    return [torch.where(hide, HIDDEN, tokens), torch.where(hide, tokens, -1)]


@torch.no_grad()
def score(scorer: Any, *inputs: Any) -> Any:
    masked = scorer.config.objective == "masked"
    return scorer.surprise(*inputs) if masked else [scorer.score(*inputs)]


def scoring(scorer: Any, flows: int, device: str, dtype: torch.dtype = torch.float32) -> Rate:
    inputs: list[Any] = random_batch(scorer.config, flows, device)
    if isinstance(scorer, CpuEngine):
        inputs = [x.numpy() for x in inputs]
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        return measure(partial(score, scorer, *inputs), flows, device, label(scorer, dtype))


def training(
    model: DisenMamba, flows: int, device: str, dtype: torch.dtype = torch.float32
) -> Rate:
    inputs = random_batch(model.config, flows, device)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    loss: Callable[..., Tensor] = model.masked_loss if len(inputs) == 2 else model.loss

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            value = loss(*inputs)
        value.backward()
        optimiser.step()

    return measure(step, flows, device, label(model, dtype))


def label(scorer: Any, dtype: torch.dtype) -> str:
    on_peer = isinstance(scorer, DisenMamba) and scorer.backend == "mamba-ssm"
    return str(dtype).removeprefix("torch.") if on_peer else ""


def cpu_rows(preset: str, model: DisenMamba, weights: dict[str, Any]) -> Iterator[Row]:
    ours, theirs, train = CPU_BATCHES[preset]
    engine, peer = (
        CpuEngine(weights, model.config, threads=1),
        DisenMamba(model.config, "reference"),
    )
    peer.load_state_dict(model.state_dict())
    yield (
        "scoring",
        max(scoring(engine, n, "cpu") for n in ours),
        max(scoring(peer, n, "cpu") for n in theirs),
    )
    yield "training", training(model, train, "cpu"), training(peer, train, "cpu")


def gpu_rows(preset: str, model: DisenMamba, weights: dict[str, Any]) -> Iterator[Row]:
    from oddflow.models.disenmamba.gpu.engine import GpuEngine

    ours, theirs, train = GPU_BATCHES[preset]
    engine, peer = GpuEngine(weights, model.config), DisenMamba(model.config, "mamba-ssm").cuda()
    peer.load_state_dict(model.state_dict())

    def best_peer(run: Callable[..., Rate], *batches: int) -> Rate | None:
        if not (find_spec("mamba_ssm") and find_spec("causal_conv1d")):
            return None
        return max(run(peer, n, "cuda", dtype) for n in batches for dtype in PRECISIONS)

    yield "scoring", max(scoring(engine, n, "cuda") for n in ours), best_peer(scoring, *theirs)
    one = [x.numpy() for x in random_batch(model.config, 1, "cpu")]
    runner = GraphRunner(partial(score, engine), [x[0] for x in one], [1])
    yield (
        "one flow",
        measure(partial(runner, *one), 1, "cuda", "from host memory"),
        best_peer(scoring, 1),
    )
    yield "training", training(model.cuda(), train, "cuda"), best_peer(training, train)


def rows(device: str, presets: list[str]) -> Iterator[Row]:
    for preset in presets:
        model = DisenMamba(PRESETS[preset].disenmamba)
        weights = {name: x.numpy().copy() for name, x in model.state_dict().items()}
        for work, *rates in (gpu_rows if device == "cuda" else cpu_rows)(preset, model, weights):
            yield f"DisenMamba, `{preset}`, {work}", *rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["paper", "default"])
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_table(rows(args.device, args.presets), args.device)


if __name__ == "__main__":
    main()
