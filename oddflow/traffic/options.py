"""Settings and limits of the traffic layer. Importing this loads neither numba nor NumPy."""

from dataclasses import dataclass

from oddflow.errors import OddflowError

MIB = 1 << 20
HEAD_SECONDS = 2.0  # a head has the packets of so long at most


@dataclass(frozen=True)
class TrafficOptions:
    snap_bytes: int = 256  # kept of each head packet, from the IP header on
    tzsp_ports: tuple[int, ...] = (37008,)
    idle_seconds: float = 120.0
    windows: bool = True  # later looks at long flows
    records: bool = False  # flow records, which wait until they are taken
    deduplicate: bool = True  # leave out the second copies that a mirror makes
    max_flows: int = 1 << 20  # open at once; a full table evicts
    pool_bytes: int = 128 * MIB  # for heads that wait; a full pool emits the oldest early
    max_record_bytes: int = 16 * MIB  # the largest offload frames are 512 KiB
    max_decompressed_bytes: int = 1 << 40  # in one stream
    batch_flows: int = 4096  # the most heads in one batch

    def __post_init__(self) -> None:
        for name, low, high in (
            ("snap_bytes", 0, 0xFFFF),
            ("idle_seconds", 0.001, 1e7),
            ("max_flows", 1, 1 << 29),
            ("pool_bytes", 1, 1 << 37),
            ("max_record_bytes", 1, 1 << 30),
            ("batch_flows", 2, 1 << 20),
        ):
            if not low <= getattr(self, name) <= high:
                raise OddflowError(f"{name} must be between {low} and {high}")
        if not all(0 < port <= 0xFFFF for port in self.tzsp_ports):
            raise OddflowError("tzsp_ports must be between 1 and 65535")
