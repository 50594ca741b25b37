"""From tokens to each network's raw score, written once for NumPy arrays and torch tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.disenmamba.config import HIDDEN, DisenMambaConfig
from oddflow.models.encoding import fields, raw
from oddflow.models.presets import Preset
from oddflow.traffic.heads import HEAD_PACKETS

Array = Any  # a NumPy array or a torch tensor
IGNORED = -1  # the target of a position that is shown


def _halves() -> NDArray[np.bool_]:
    """Two masks that hide each position once.

    A field is hidden in all packets together. Otherwise an odd TTL, say, could be copied from the
    packet before, and would be no surprise. For the same reason, other rows are hidden whole.
    """
    row, column = np.divmod(np.arange(fields.POSITIONS), fields.COLUMNS)
    first = np.where(row < HEAD_PACKETS, column, row) % 2 == 0
    return np.stack([first, ~first])


HALVES = _halves()


def telling_absences(config: DisenMambaConfig) -> NDArray[np.bool_]:
    """Where DisenMamba must predict that a field is absent.

    Most of a grid is absent, and the fields of the whole flow already say which packets and
    payloads are.
    """
    position = np.arange(fields.POSITIONS)
    of_the_flow = (position >= HEAD_PACKETS * fields.COLUMNS) & (position < fields.NAME)
    return of_the_flow | config.predicts_all_absences


def hide(tokens: Array, masks: Array, absences: Array = True) -> tuple[Array, Array]:
    """What DisenMamba is shown and what it must predict, as [batch, row, column] each."""
    shape = (-1, fields.ROWS, fields.COLUMNS)
    shown = tokens + (HIDDEN - tokens) * masks
    asked = masks & ((tokens != fields.ABSENT) | absences)
    targets = (tokens - IGNORED) * asked + IGNORED
    return shown.reshape(shape), targets.reshape(shape)


def leading_bytes(tokens: Array, preset: Preset) -> Array:
    """The corner of the raw bytes that DisenMamba reads."""
    packets = tokens.reshape(len(tokens), -1, raw.SNAP_BYTES)
    return packets[:, : preset.disenmamba.packets, : preset.disenmamba.length]


class NetworkScores:
    """Runs the two networks, whichever engines they are on.

    `disenmamba` has the reference's `score` and `surprise`, `freeup` is called like its reference,
    and `constant` puts a NumPy array where those engines compute.
    """

    def __init__(
        self,
        preset: Preset,
        disenmamba: Any,
        freeup: Callable[[Array], Array],
        constant: Callable[[NDArray[Any]], Array] = np.asarray,
    ) -> None:
        self._preset, self._disenmamba, self._freeup = preset, disenmamba, freeup
        self._halves, self._importance = constant(HALVES), constant(fields.IMPORTANCE)
        self._absences = constant(telling_absences(preset.disenmamba))

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        return self.disenmamba(tokens), self.freeup(tokens)

    def disenmamba(self, tokens: Array) -> Array:
        if not self._preset.has_fields:
            return self._disenmamba.score(leading_bytes(tokens, self._preset))
        return self._total(self._surprises(tokens), tokens)

    def _surprises(self, tokens: Array) -> Array:
        """How much less likely each field is than DisenMamba expected it to be, in nats.

        Taking off the entropy leaves a field that is always unpredictable with no surprise.
        """
        shown, targets = hide(tokens[:, None], self._halves, self._absences)
        nll, entropy = self._disenmamba.surprise(shown, targets)
        return (nll - entropy).clip(min=0).reshape(-1, len(HALVES), fields.POSITIONS).sum(1)

    def freeup(self, tokens: Array) -> Array:
        scores = self._freeup(tokens)
        return self._total(scores, tokens) if self._preset.has_fields else scores[:, 0]

    def _total(self, errors: Array, tokens: Array) -> Array:
        """Discounted by the number of fields, since a flow with more has more to get wrong."""
        present = ((tokens != fields.ABSENT) * self._importance).sum(1)
        return (errors * self._importance).sum(1) / present**0.5
