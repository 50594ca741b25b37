"""`oddflow serve`, and its roles as processes of their own: `gateway`, `worker` and `capture`."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import DeviceOption, TokenOption, TzspPortsOption, traffic_options
from oddflow.cli.service_options import (
    LOOPBACK,
    GatewayOptions,
    Host,
    MetricsPort,
    OptionalRedis,
    Redis,
    ScoringOptions,
)
from oddflow.errors import OddflowError
from oddflow.service.capture.options import TapOptions, check_tap
from oddflow.service.monitor.flow_log.options import FlowLogOptions
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions

if TYPE_CHECKING:
    from collections.abc import Callable

    from oddflow.service.bus import Bus
    from oddflow.service.bus.members import OwnConnections
    from oddflow.service.capture.tap import Tap
    from oddflow.service.gateway.core import Gateway
    from oddflow.service.http import Listener
    from oddflow.service.metrics import Metrics
    from oddflow.service.monitor.loop import MonitorOptions
    from oddflow.service.worker.loop import ScoringWorker


def serve(
    tap: TapOptions,
    scoring: ScoringOptions,
    learning: LearningOptions,
    alerting: AlertOptions,
    outputs: OutputOptions,
    flow_log: FlowLogOptions,
    http: GatewayOptions,
    redis: OptionalRedis = None,
    pipe: Annotated[
        Path | None,
        typer.Argument(metavar="[PIPE]", help="A live capture: - for standard input, or a FIFO."),
    ] = None,
) -> None:
    """Run the gateway, a scoring worker and, if one is named, a tap in one process."""
    pipes = [pipe] if pipe else []
    check_tap(tap, pipes, only_pipes=True)

    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.http import Listener
    from oddflow.service.monitor.loop import MonitorOptions
    from oddflow.service.state import open_state

    listener = Listener.bind(http.host, http.port, http.token)
    bus, metrics = roles.start(redis)
    state = open_state(http.state)
    own = roles.own_connections(bus, outputs.receivers())
    listener.guard(state)
    options = MonitorOptions(
        alerting, outputs, learning, scoring.device, listener.tokens.make, flow_log
    )
    front = _gateway(bus, redis, metrics, state, http, options)
    if redis is None and scoring.model is None:  # no other worker can have `--model`
        with front.monitor.control.changing() as registry:
            registry.remove_given()
    reader = _tap(bus, metrics, own, tap, pipes, state, http.tzsp_ports, math.inf)
    scorer = _worker(bus, metrics, scoring)
    failure = None
    with roles.in_service(own) as stop, roles.working(scorer, stop):
        if reader:
            listener.tokens.make()
            reader.open()  # so that a service which says that it is ready misses no packet
        with answering(front, listener):
            try:
                reader.run(stop) if reader else stop.wait()
            except OddflowError as error:
                failure = error  # raised here, it would cut short the alerts for the last flows
    if failure:
        raise failure


def gateway(
    redis: Redis,
    learning: LearningOptions,
    alerting: AlertOptions,
    outputs: OutputOptions,
    flow_log: FlowLogOptions,
    http: GatewayOptions,
    device: DeviceOption = "auto",
) -> None:
    """Answer HTTP, keep alerts and learn, for workers on Redis."""
    from oddflow.service import roles
    from oddflow.service.gateway.app import answering
    from oddflow.service.http import Listener
    from oddflow.service.monitor.loop import MonitorOptions
    from oddflow.service.state import open_state

    listener = Listener.bind(http.host, http.port, http.token)
    bus, metrics = roles.start(redis)
    listener.guard(state := open_state(http.state))
    options = MonitorOptions(alerting, outputs, learning, device, listener.tokens.make, flow_log)
    front = _gateway(bus, redis, metrics, state, http, options)
    own = roles.own_connections(bus, outputs.receivers())
    with roles.in_service(own) as stop, answering(front, listener):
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
    with (
        roles.in_service(roles.own_connections(bus)) as stop,
        _reporting(listener, metrics, scorer.check_ready),
        roles.working(scorer, stop),
    ):
        stop.wait()


def capture(
    redis: Redis,
    tap: TapOptions,
    captures: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[CAPTURE]...", help="Capture files, folders of them, or - for standard input."
        ),
    ] = None,
    wait: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            min=0,
            help="How long to wait for Redis or a worker.  [default: 60; for a tap, for ever]",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where --follow keeps its position.  [default: the user's state folder]",
        ),
    ] = None,
    metrics_port: MetricsPort = None,
    host: Host = LOOPBACK,
    token: TokenOption = None,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Put the flows of a tap, or of captures, on Redis. A gateway makes alerts of them."""
    paths, started_ns = captures or [], time.time_ns()
    check_tap(tap, paths, only_pipes=False)

    from oddflow.cli.tables import show_summary
    from oddflow.service import roles
    from oddflow.service.bus.members import Workers
    from oddflow.service.capture.files import read_files
    from oddflow.service.capture.pipe import is_live

    listener = _metrics_listener(host, metrics_port, token)
    bus, metrics = roles.start(redis)
    own, traffic = roles.own_connections(bus), traffic_options(tzsp_ports)
    reader = None
    if tap.live or not paths or (len(paths) == 1 and is_live(paths[0], started_ns, traffic)):
        patience = math.inf if wait is None else wait
        reader = _tap(bus, metrics, own, tap, paths, state, tzsp_ports, patience)
    with roles.in_service(own) as stop:
        if reader:
            reader.open()
        with _reporting(listener, metrics, lambda: Workers.on(bus)):
            if reader:
                show_summary(reader.run(stop))
            else:
                show_summary(read_files(bus, metrics, paths, traffic, tap.sensor, wait, stop))


def _tap(
    bus: "Bus",
    metrics: "Metrics",
    own: "OwnConnections",
    options: TapOptions,
    pipes: list[Path],
    state: Path | None,
    tzsp_ports: list[int] | None,
    patience: float,
) -> "Tap | None":
    if not (options.interface or options.follow or pipes):
        return None
    from oddflow.service.capture.tap import open_tap

    return open_tap(bus, metrics, own, options, pipes, state, traffic_options(tzsp_ports), patience)


def _gateway(
    bus: "Bus",
    redis: str | None,
    metrics: "Metrics",
    state: Path,
    http: GatewayOptions,
    options: "MonitorOptions",
) -> "Gateway":
    from oddflow.service.gateway.core import Gateway
    from oddflow.service.monitor.loop import Monitor

    monitor = Monitor(bus, redis, state, metrics, options)
    front = Gateway(bus, metrics, traffic_options(http.tzsp_ports), http.limits, monitor)
    front.warm_up()
    return front


def _worker(bus: "Bus", metrics: "Metrics", scoring: ScoringOptions) -> "ScoringWorker":
    from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE
    from oddflow.service.worker.loader import Loader
    from oddflow.service.worker.loop import ScoringWorker

    loader = Loader(bus, metrics, scoring.model, scoring.device, scoring.onnx_cuda)
    return ScoringWorker(bus, loader, scoring.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE, metrics)


def _metrics_listener(host: str, port: int | None, token: str | None) -> "Listener | None":
    if port is None:
        return None
    from oddflow.service.http import Listener

    return Listener.bind(host, port, token)


def _reporting(
    listener: "Listener | None", metrics: "Metrics", check_ready: "Callable[[], object]"
) -> AbstractContextManager[None]:
    if listener is None:
        return nullcontext()
    from oddflow.service.http import base_app, serving

    return serving(base_app(metrics, check_ready), listener)
