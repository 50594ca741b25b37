"""Measures flow heads into the field grid of the `default` preset.

A field that was not captured is absent, unless `with_unknown` asks to have it marked.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import version1, version2
from oddflow.models.encoding.headers import SNAP_BYTES
from oddflow.models.encoding.sheet import MISSING, UNCAPTURED, VALUE, Sheet
from oddflow.traffic.heads import Heads
from oddflow.traffic.names.text import with_bytes

__all__ = ["SNAP_BYTES", "encode", "measure", "tokens_of"]


def encode(heads: Heads, version: int = f.VERSION, with_unknown: bool = False) -> NDArray[np.int16]:
    """Tokens, [flow, position]."""
    return _run(heads, version, with_unknown, np.empty((1, f.POSITIONS, 4), np.int32))


def measure(heads: Heads, version: int = f.VERSION, with_unknown: bool = False) -> Sheet:
    """The values behind the tokens: a sheet for each flow."""
    sheets = np.zeros((len(heads), f.POSITIONS, 4), np.int32)
    _run(heads, version, with_unknown, sheets)
    if not with_unknown:
        np.maximum(sheets[..., VALUE], MISSING, out=sheets[..., VALUE])
    return sheets


def tokens_of(values: NDArray[np.int32]) -> NDArray[np.int16]:
    """The tokens of measured values, [flow, position]."""
    tokens = np.where(values == MISSING, np.int16(f.ABSENT), f.TOKENS[f.SCALES, values])
    tokens[values == UNCAPTURED] = f.UNKNOWN
    return tokens


def _run(heads: Heads, version: int, with_unknown: bool, sheets: Sheet) -> NDArray[np.int16]:
    tokens = np.empty((len(heads), f.POSITIONS), np.int16)
    columns = with_bytes(heads.flows), heads.packets, heads.data, heads.offsets
    if version == 1:
        version1.encode(*columns, f.TOKENS, sheets, tokens)
    else:
        uncaptured = f.UNKNOWN if with_unknown else f.ABSENT
        version2.encode(*columns, f.TOKENS, uncaptured, sheets, tokens)
    return tokens
