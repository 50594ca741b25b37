from oddflow.service.bus.members import Connection as Connection  # old
from oddflow.service.bus.members import OwnConnections as OwnConnections
