"""What a model says of itself. Importing this loads no numerical library."""

from dataclasses import dataclass
from typing import Any

STARTER_NOTE = (
    "The starter weights rank flows but raise no alerts. To get alerts, train on this network's "
    "normal traffic with `oddflow train NORMAL.pcap --out DIR`, then pass `--model DIR`."
)


@dataclass(frozen=True)
class ModelCard:
    id: str  # a digest of everything in the model folder
    preset: str
    snap_bytes: int  # how much of each packet the model reads
    calibrated: bool  # for the network that it was trained on; the starter weights are not
    detectors: list[str]
    trained_on: dict[str, Any]
