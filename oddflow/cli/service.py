"""`oddflow serve`, and its roles as processes of their own: `gateway`, `worker` and `capture`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import (
    Captures,
    Device,
    DeviceOption,
    FalseAlarmRateOption,
    ModelOption,
    TokenOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.service.limits import MEBIBYTE, Limits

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
Port = Annotated[
    int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes any free port.")
]
OnnxCuda = Annotated[
    bool,
    typer.Option(
        "--onnx-cuda", help="On a GPU, run FreeUp on ONNX Runtime's CUDA provider, not on torch."
    ),
]
MetricsPort = Annotated[
    int | None,
    typer.Option(metavar="PORT", min=0, max=65535, help="Serve /metrics and the probes here."),
]
State = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="For eve.json and thresholds.  [default: the user's state folder]"
    ),
]
MaxUpload = Annotated[int, typer.Option(metavar="N", min=1, help="The largest body, in MiB.")]
MaxRequests = Annotated[int, typer.Option(metavar="N", min=1, help="Uploads at one time.")]
MaxStreams = Annotated[int, typer.Option(metavar="N", min=1, help="Open chunk streams.")]
StreamIdle = Annotated[
    float, typer.Option(metavar="S", gt=0, help="When an idle chunk stream is flushed to alerts.")
]


def serve(
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    onnx_cuda: OnnxCuda = False,
    false_alarm_rate: FalseAlarmRateOption = None,
    host: Host = LOOPBACK,
    port: Port = PORT,
    token: TokenOption = None,
    redis: Annotated[str | None, _REDIS] = None,
    state: State = None,
    max_upload_mib: MaxUpload = Limits.upload_bytes // MEBIBYTE,
    max_requests: MaxRequests = Limits.requests,
    max_streams: MaxStreams = Limits.streams,
    stream_idle_seconds: StreamIdle = Limits.stream_idle_seconds,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Run the gateway and a scoring worker in one process."""
    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.web import Listener

    listener = Listener.bind(host, port, token)
    bus, metrics = roles.start(redis)
    limits = Limits(max_upload_mib * MEBIBYTE, max_requests, max_streams, stream_idle_seconds)
    front = _gateway(bus, metrics, state, limits, tzsp_ports)
    scorer = _worker(bus, metrics, model, device, onnx_cuda, false_alarm_rate)
    stop = roles.become_service()
    with roles.working(scorer, stop), answering(front, listener):
        stop.wait()


def gateway(
    redis: Redis,
    host: Host = LOOPBACK,
    port: Port = PORT,
    token: TokenOption = None,
    state: State = None,
    max_upload_mib: MaxUpload = Limits.upload_bytes // MEBIBYTE,
    max_requests: MaxRequests = Limits.requests,
    max_streams: MaxStreams = Limits.streams,
    stream_idle_seconds: StreamIdle = Limits.stream_idle_seconds,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Answer HTTP and write alerts, for workers on Redis."""
    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.web import Listener

    listener = Listener.bind(host, port, token)
    bus, metrics = roles.start(redis)
    limits = Limits(max_upload_mib * MEBIBYTE, max_requests, max_streams, stream_idle_seconds)
    front = _gateway(bus, metrics, state, limits, tzsp_ports)
    stop = roles.become_service()
    with answering(front, listener):
        stop.wait()


def worker(
    redis: Redis,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    onnx_cuda: OnnxCuda = False,
    false_alarm_rate: FalseAlarmRateOption = None,
    metrics_port: MetricsPort = None,
    host: Host = LOOPBACK,
    token: TokenOption = None,
) -> None:
    """Score the flows that gateways and capture workers put on Redis."""
    from oddflow.service import roles

    listener = _metrics_listener(host, metrics_port, token)
    bus, metrics = roles.start(redis)
    scorer = _worker(bus, metrics, model, device, onnx_cuda, false_alarm_rate)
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
    from oddflow.service.capture import CaptureWorker

    listener = _metrics_listener(host, metrics_port, token)
    bus, metrics = roles.start(redis)
    reader = CaptureWorker(bus, metrics, captures, traffic_options(tzsp_ports), live, wait)
    stop = roles.become_service()
    with _reporting(listener, metrics, reader.check_ready):
        show_summary(reader.run(stop))


def _gateway(
    bus: "Bus", metrics: "Metrics", state: Path | None, limits: Limits, tzsp_ports: list[int] | None
) -> "Gateway":
    from oddflow.service.gateway.core import Gateway
    from oddflow.service.state import open_state

    front = Gateway(bus, open_state(state), metrics, traffic_options(tzsp_ports), limits)
    front.warm_up()
    return front


def _worker(
    bus: "Bus",
    metrics: "Metrics",
    folder: Path | None,
    device: Device,
    onnx_cuda: bool,
    rate: float | None,
) -> "ScoringWorker":
    from oddflow.models.card import STARTER_NOTE
    from oddflow.models.model import load
    from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE
    from oddflow.service.loops import log
    from oddflow.service.worker import ScoringWorker

    model = load(folder, device.value, onnx_cuda)
    model.warm_up()
    log.info("model %s is ready on %s", model.card.id, model.device)
    if not model.card.calibrated:
        log.warning(STARTER_NOTE)
    return ScoringWorker(bus, model, rate or DEFAULT_FALSE_ALARM_RATE, metrics)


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
