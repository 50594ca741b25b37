"""What analysts have said of incidents, for the next training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import Heads


@dataclass(frozen=True)
class Feedback:
    normal: Heads  # examples from the tap's incidents that were marked normal
    confirmed: Callable[[NDArray[np.void]], NDArray[np.bool_]]  # which FLOWs are in such incidents
    distrusted: list[str]  # the addresses that confirmed incidents are about
