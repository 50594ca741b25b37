"""The options that several of the service's roles share."""

from dataclasses import dataclass
from typing import Annotated

import typer

from oddflow.cli.options import (
    DeviceOption,
    FalseAlarmRateOption,
    ModelOption,
    StateOption,
    TokenOption,
    TzspPortsOption,
)
from oddflow.service.gateway.limits import MEBIBYTE, Limits

LOOPBACK = "127.0.0.1"
PORT = 8000
_REDIS = typer.Option(
    "--redis", metavar="URL", show_default=False, help="The bus, as redis://[:PASSWORD@]HOST:PORT."
)

Redis = Annotated[str, _REDIS]
OptionalRedis = Annotated[str | None, _REDIS]
Host = Annotated[
    str, typer.Option("--host", metavar="HOST", help="Any but loopback needs --token.")
]
MetricsPort = Annotated[
    int | None,
    typer.Option(metavar="PORT", min=0, max=65535, help="Serve /metrics and the probes here."),
]


@dataclass(frozen=True)
class ScoringOptions:
    model: ModelOption = None
    device: DeviceOption = "auto"
    onnx_cuda: Annotated[
        bool,
        typer.Option(
            "--onnx-cuda",
            help="On a GPU, run FreeUp on ONNX Runtime's CUDA provider, not on torch.",
        ),
    ] = False
    false_alarm_rate: FalseAlarmRateOption = None


@dataclass(frozen=True)
class GatewayOptions:
    host: Host = LOOPBACK
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes any free port.")
    ] = PORT
    token: TokenOption = None
    state: StateOption = None
    max_upload_mib: Annotated[
        int, typer.Option(metavar="N", min=1, help="The largest body, in MiB.")
    ] = Limits.upload_bytes // MEBIBYTE
    max_requests: Annotated[int, typer.Option(metavar="N", min=1, help="Uploads at one time.")] = (
        Limits.requests
    )
    max_streams: Annotated[int, typer.Option(metavar="N", min=1, help="Open chunk streams.")] = (
        Limits.streams
    )
    stream_idle_seconds: Annotated[
        float,
        typer.Option(metavar="S", gt=0, help="When an idle chunk stream is flushed to alerts."),
    ] = Limits.stream_idle_seconds
    tzsp_ports: TzspPortsOption = None

    @property
    def limits(self) -> Limits:
        upload_bytes = self.max_upload_mib * MEBIBYTE
        return Limits(upload_bytes, self.max_requests, self.max_streams, self.stream_idle_seconds)
