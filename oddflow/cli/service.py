"""`oddflow serve`, and its roles as processes of their own: `gateway`, `worker` and `capture`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import (
    Captures,
    Device,
    DeviceOption,
    FalseAlarmRateOption,
    ModelOption,
    StateOption,
    TokenOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.service.alerts.options import AlertOptions
from oddflow.service.learning.options import LearningOptions
from oddflow.service.limits import MEBIBYTE, Limits
from oddflow.service.outputs.options import OutputOptions
from oddflow.service.tap.options import TapOptions

if TYPE_CHECKING:
    from collections.abc import Callable

    from oddflow.service.bus import Bus
    from oddflow.service.gateway.core import Gateway
    from oddflow.service.metrics import Metrics
    from oddflow.service.web import Listener
    from oddflow.service.worker import ScoringWorker

LOOPBACK = "127.0.0.1"
PORT = 8000
_REDIS = typer.Option(
    "--redis", metavar="URL", show_default=False, help="The bus, as redis://[:PASSWORD@]HOST:PORT."
)

Redis = Annotated[str, _REDIS]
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
    device: DeviceOption = Device.auto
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


def serve(
    tap: TapOptions,
    scoring: ScoringOptions,
    learning: LearningOptions,
    alerting: AlertOptions,
    outputs: OutputOptions,
    http: GatewayOptions,
    redis: Annotated[str | None, _REDIS] = None,
) -> None:
    """Run the gateway and a scoring worker in one process."""
    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.web import Listener

    listener = Listener.bind(http.host, http.port, http.token)
    bus, metrics = roles.start(redis)
    front = _gateway(bus, metrics, http, alerting, learning, outputs)
    scorer = _worker(bus, metrics, scoring)
    stop = roles.become_service()
    with roles.working(scorer, stop), answering(front, listener):
        stop.wait()


def gateway(
    redis: Redis,
    learning: LearningOptions,
    alerting: AlertOptions,
    outputs: OutputOptions,
    http: GatewayOptions,
) -> None:
    """Answer HTTP, keep alerts and learn, for workers on Redis."""
    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.web import Listener

    listener = Listener.bind(http.host, http.port, http.token)
    bus, metrics = roles.start(redis)
    front = _gateway(bus, metrics, http, alerting, learning, outputs)
    stop = roles.become_service()
    with answering(front, listener):
        stop.wait()


def worker(
    redis: Redis,
    scoring: ScoringOptions,
    metrics_port: MetricsPort = None,
    host: Host = LOOPBACK,
    token: TokenOption = None,
) -> None:
    """Score the flows that gateways and capture workers put on Redis."""
    from oddflow.service import roles

    listener = _metrics_listener(host, metrics_port, token)
    bus, metrics = roles.start(redis)
    scorer = _worker(bus, metrics, scoring)
    stop = roles.become_service()
    with _reporting(listener, metrics, scorer.check_ready), roles.working(scorer, stop):
        stop.wait()


def capture(
    captures: Captures,
    redis: Redis,
    live: Annotated[
        bool,
        typer.Option(
            "--live",
            help="The input is a tap, such as `tcpdump -U -w -`. If it outruns the workers, "
            "the networks see only its most suspicious flows.",
        ),
    ] = False,
    wait: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            min=0,
            help="How long to wait for Redis or a worker.  [default: 60; with --live, for ever]",
        ),
    ] = None,
    metrics_port: MetricsPort = None,
    host: Host = LOOPBACK,
    token: TokenOption = None,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Put the flows of captures on Redis. A gateway writes the odd ones to eve.json."""
    from oddflow.cli.tables import show_summary
    from oddflow.service import roles
    from oddflow.service.tap.worker import CaptureWorker

    listener = _metrics_listener(host, metrics_port, token)
    bus, metrics = roles.start(redis)
    reader = CaptureWorker(bus, metrics, captures, traffic_options(tzsp_ports), live, wait)
    stop = roles.become_service()
    with _reporting(listener, metrics, reader.check_ready):
        show_summary(reader.run(stop))


def _gateway(
    bus: "Bus",
    metrics: "Metrics",
    http: GatewayOptions,
    alerting: AlertOptions,
    learning: LearningOptions,
    outputs: OutputOptions,
) -> "Gateway":
    from oddflow.service.gateway.core import Gateway
    from oddflow.service.monitor import Monitor
    from oddflow.service.state import open_state

    state = open_state(http.state)
    monitor = Monitor(bus, state, metrics, alerting, learning, outputs)
    front = Gateway(bus, state, metrics, traffic_options(http.tzsp_ports), http.limits, monitor)
    front.warm_up()
    return front


def _worker(bus: "Bus", metrics: "Metrics", scoring: ScoringOptions) -> "ScoringWorker":
    from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE
    from oddflow.service.learning.supply import ModelSupply
    from oddflow.service.worker import ScoringWorker

    supply = ModelSupply(bus, metrics, scoring.model, scoring.device.value, scoring.onnx_cuda)
    return ScoringWorker(bus, supply, scoring.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE, metrics)


def _metrics_listener(host: str, port: int | None, token: str | None) -> "Listener | None":
    if port is None:
        return None
    from oddflow.service.web import Listener

    return Listener.bind(host, port, token)


def _reporting(
    listener: "Listener | None", metrics: "Metrics", check_ready: "Callable[[], object]"
) -> AbstractContextManager[None]:
    if listener is None:
        return nullcontext()
    from oddflow.service.web import base_app, serving

    return serving(base_app(metrics, check_ready), listener)
