from oddflow.service.bus.members import TapStatus as TapStatus  # old
from oddflow.service.bus.members import taps_on as taps_on
