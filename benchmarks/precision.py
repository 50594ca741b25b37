"""What half precision does to AUC: python -m benchmarks.precision MODEL NORMAL ANOMALOUS..."""

import sys

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from oddflow.captures import CaptureReader
from oddflow.models.model import load
from oddflow.models.results import DETECTORS
from oddflow.models.torch_networks import TorchNetworks
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions


def main(folder: str, normal: str, *anomalous: str) -> None:
    model = load(folder, "cuda")
    networks, options = (
        model.contents.networks,
        TrafficOptions(snap_bytes=model.card.snap_bytes, windows=False),
    )
    parts = [Heads.concat(list(CaptureReader(paths, options))) for paths in ([normal], anomalous)]
    labels = np.repeat([0, 1], [len(part) for part in parts])
    tokens = networks.preset.encode(Heads.concat(parts))
    half = model.engines.networks(tokens)
    torch.backends.cudnn.allow_tf32 = False
    full = TorchNetworks.stored(networks, "cuda", "reference")(tokens)
    for name, *both in zip(DETECTORS, full, half, strict=False):
        exact, fast = (100 * roc_auc_score(labels, scores) for scores in both)
        print(f"{model.card.preset} {name}: AUC {exact:.3f} in float32, {fast:.3f} in float16")


if __name__ == "__main__":
    main(*sys.argv[1:])
