"""Old names."""

from oddflow.service.bus import Bus
from oddflow.service.bus.messages import Origin as Origin
from oddflow.service.bus.messages import ScoredBatch
from oddflow.service.bus.sampling import ALWAYS_WITH_PACKETS as ALWAYS_WITH_PACKETS
from oddflow.service.bus.sampling import HIGHEST_WITH_PACKETS as HIGHEST_WITH_PACKETS
from oddflow.service.bus.sampling import draws
from oddflow.service.bus.sampling import rows_with_packets as rows_with_packets

Findings, lots = ScoredBatch, draws
_SHARE_SETTING = "sampled_share"


def ask_for_share(bus: Bus, share: float) -> None:
    """Have workers send the packets of every tap flow whose lot is below `share`."""
    bus.set_setting(_SHARE_SETTING, repr(share).encode())


def sampled_share(bus: Bus, origin: Origin) -> float:
    return float(bus.setting(_SHARE_SETTING) or 0) if origin is Origin.TAP else 0.0
