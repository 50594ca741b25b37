"""What analysts have said of the tap's incidents, for the next training."""

from dataclasses import dataclass

from oddflow.incidents.incident import Incident
from oddflow.traffic.heads import Heads


@dataclass(frozen=True)
class Feedback:
    normal: Heads  # the examples of those that were marked normal
    confirmed: list[Incident]
