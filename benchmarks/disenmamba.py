"""DisenMamba's kernels beside their peers: python -m benchmarks.disenmamba --device cpu|cuda.

The peer has the same weights. On a CPU it is the plain torch reference, and both use one thread.
On a GPU it is mamba-ssm with causal-conv1d, at the best of several batch sizes and precisions.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddflow.models.cuda_graphs import GraphRunner
from oddflow.models.disenmamba.config import BYTE_VALUES, HIDDEN, DisenMambaConfig
from oddflow.models.disenmamba.cpu.engine import CpuEngine
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.presets import PRESETS

REPEATS = 5
PRECISIONS = (torch.bfloat16, torch.float16, torch.float32)
# Batch sizes: the engine's, the peer's, and the one that both train on.
CPU_BATCHES = {"paper": ((8,), (2, 8), 2), "default": ((256,), (32, 256), 32)}
GPU_BATCHES = {
    "paper": ((512, 768), (64, 128, 512), 128),
    "default": ((8192, 16384), (1024, 4096), 256),
}


class Rate(NamedTuple):
    flows_per_second: float
    setting: str


Row = tuple[str, Rate, Rate | None]


def random_batch(config: DisenMambaConfig, flows: int, device: str) -> list[Tensor]:
    shape = (flows, config.packets, config.length)
    tokens = torch.randint(BYTE_VALUES, shape, dtype=torch.int16, device=device)
    if config.objective == "reconstruct":
        return [tokens]
    hide = torch.rand(shape, device=device) < 0.5
    return [torch.where(hide, HIDDEN, tokens), torch.where(hide, tokens, -1)]


def measure(work: Callable[[], object], flows: int, device: str, setting: str = "") -> Rate:
    """The median of REPEATS runs, after one to warm up."""
    seconds = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return Rate(flows / statistics.median(seconds[1:]), f"batch {flows} {setting}".strip())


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


def describe(rate: Rate) -> str:
    if rate.setting.startswith("batch 1 "):
        return f"{1e3 / rate.flows_per_second:.3f} ms ({rate.setting})"
    return f"{rate.flows_per_second:,.1f} flows/s ({rate.setting})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread"
    print(f"{hardware}. A `default` flow is one masked pass.\n")
    print("| Work | oddflow | Peer | Ratio |\n|---|---|---|---|")
    for preset in ("paper", "default"):
        model = DisenMamba(PRESETS[preset].disenmamba)
        weights = {name: x.numpy().copy() for name, x in model.state_dict().items()}
        for work, ours, peer in (gpu_rows if device == "cuda" else cpu_rows)(
            preset, model, weights
        ):
            beside = (
                "not installed | "
                if peer is None
                else f"{describe(peer)} | {ours.flows_per_second / peer.flows_per_second:.1f}"
            )
            print(f"| `{preset}`, {work} | {describe(ours)} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
