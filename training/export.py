"""Trained networks to what a model folder stores."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.encoding import fields, raw
from oddflow.models.folder import Networks
from oddflow.models.freeup.network import FreeUp
from oddflow.models.presets import Preset
from oddflow.models.torch_networks import TorchNetworks, weights_of, with_weights
from oddflow.traffic.heads import HEAD_PACKETS

PROBES = 4


def export(preset: Preset, disenmamba: DisenMamba, freeup: FreeUp) -> Networks:
    disenmamba_weights, freeup_weights = weights_of(disenmamba), weights_of(freeup)
    plain = with_weights(DisenMamba(preset.disenmamba, "reference"), disenmamba_weights)
    freeup = with_weights(FreeUp(preset.freeup), freeup_weights).eval()
    rng = np.random.default_rng(0)
    tokens: NDArray[Any]
    if preset.has_fields:
        tokens = rng.integers(0, fields.ABSENT + 1, (PROBES, fields.POSITIONS)).astype(np.int16)
    else:
        tokens = rng.integers(0, 256, (PROBES, HEAD_PACKETS * raw.SNAP_BYTES)).astype(np.uint8)
    scores = np.stack(TorchNetworks(preset, plain, freeup)(tokens), axis=1)
    onnx = to_onnx(freeup, torch.tensor(tokens))
    probes = {"tokens": tokens, "scores": scores}
    return Networks(preset, disenmamba_weights, freeup_weights, onnx, probes)


def to_onnx(freeup: FreeUp, example: torch.Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            freeup,
            (example,),
            input_names=["tokens"],
            output_names=["scores"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's source file, which would put this machine's paths in the model.
    ClearMetadataAndDocStringPass()(program.model)
    data: bytes = program.model_proto.SerializeToString()
    return data
