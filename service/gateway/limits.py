"""A gateway's limits. The command line shows these, so this module imports nothing heavy."""

from dataclasses import dataclass

MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class Limits:
    upload_bytes: int = 16_384 * MEBIBYTE
    requests: int = 64
    streams: int = 64
    stream_idle_seconds: float = 300.0
    # Long enough for a worker, or Redis, to restart under a running request.
    outage_seconds: float = 15.0
