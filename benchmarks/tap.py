"""A tap on a veth pair, as root: python -m benchmarks.tap [--packets N] [--model DIR].

It shows the loss at the fastest rate that tcpreplay reaches, and the time to a first score.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.traffic import bulk_flows, short_flows
from tests.packets import pcap
from tests.service.processes import START_SECONDS, wait_until
from tests.service.redis_server import RedisServer
from tests.tap.rig import datagram
from tests.tap.wire import TAP, Wire

# Each is replayed from memory again and again, with other addresses each time.
TRAFFIC = {"Short flows": (short_flows, 65_536, 5), "Bulk": (bulk_flows, 256, 308)}
TRIALS = 10


@contextmanager
def serving(wire, model, *source, **options):
    """Yields `oddflow serve`, which is both the tap and the worker."""
    with tempfile.TemporaryDirectory() as state:
        args = [*source, "--port", 0, "--state", state, *(["--model", model] if model else [])]
        with wire.role("serve", *args, **options) as serve:
            serve.wait_for("listening")
            yield serve


@contextmanager
def over_redis(wire, model, *source):
    """Yields `oddflow capture`, with Redis and its `peers`: a gateway and a worker."""
    with tempfile.TemporaryDirectory() as folder, wire.inside(), ExitStack() as stack:
        redis = "--redis", stack.enter_context(RedisServer("redis-server", Path(folder))).url
        roles = [
            stack.enter_context(wire.role(*args, *redis))
            for args in (
                ("gateway", "--port", 0, "--state", folder),
                ("worker", "--metrics-port", 0, *(["--model", model] if model else [])),
                ("capture", "--metrics-port", 0, *source),
            )
        ]
        for role in roles:
            role.wait_for("listening")
        *peers, capture = roles
        capture.peers = peers
        yield capture


def all_read(wire, role, sent):
    """The metrics, once every packet is accounted for."""

    def settled():
        time.sleep(0.25)
        value = wire.metrics(role)
        return value("packets_total") + value("packets_dropped_total") >= sent and value

    return wait_until(settled, START_SECONDS)


def loss(start, model, path, loops):
    with Wire() as wire, start(wire, model, "--interface", TAP) as role:
        options = "--topspeed", "--preload-pcap", "--unique-ip", f"--loop={loops}"
        before = wire.metrics(role)("process_cpu_seconds_total")
        sent, rate = wire.replay(path, *options)
        value = all_read(wire, role, sent)
    seconds = value("process_cpu_seconds_total") - before
    bits = 8 * (path.stat().st_size * loops / sent - 16) * rate
    counts = [sent, rate, value("packets_dropped_total"), value("flows_total")]
    counts.append(value("flows_dropped_total"))
    return [*(f"{count:,.0f}" for count in counts), f"{bits / 1e9:.1f}", f"{seconds:.1f}"]


def first_scores(wire, serve, send):
    """From sending a flow's only packet, on a silent link, to its result showing in /metrics."""
    seconds = []
    for number in range(1, TRIALS + 1):
        started = time.monotonic()
        send([datagram(40_000 + number)])
        time.sleep(1.9)
        wait_until(lambda n=number: wire.metrics(serve)("flows_scored_total") == n)
        seconds.append(time.monotonic() - started)
    return f"{statistics.median(seconds):.2f} | {max(seconds):.2f}"


def print_losses(model, packets):
    print(
        "| Role | Traffic | Packets | A second | Dropped | Flows | Shed | Gbit/s | CPU seconds |"
        "\n|---|---|---|---|---|---|---|---|---|"
    )
    for name, (make, flows, packets_a_flow) in TRAFFIC.items():
        with tempfile.NamedTemporaryFile(suffix=".pcap") as file:
            file.writelines(make(flows))
            file.flush()
            loops = max(1, round(packets / (flows * packets_a_flow)))
            for role, start in {"capture": over_redis, "serve": serving}.items():
                cells = loss(start, model, Path(file.name), loops)
                print(f"| `{role}` | {name} | {' | '.join(cells)} |", flush=True)


def print_first_scores(model):
    print("| Source | Median seconds to a first score | Longest |\n|---|---|---|")
    with Wire() as wire:
        with serving(wire, model, "--interface", TAP) as serve:
            print(f"| Interface | {first_scores(wire, serve, wire.send)} |", flush=True)
        with serving(wire, model, "-", stdin=subprocess.PIPE) as serve:

            def write(frames):
                serve.process.stdin.write(pcap(frames))
                serve.process.stdin.flush()

            print(f"| Pipe | {first_scores(wire, serve, write)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packets", type=int, default=20_000_000, help="in each replay")
    parser.add_argument("--model", help="a model folder; without one, the service learns")
    args = parser.parse_args()
    print_losses(args.model, args.packets)
    print()
    print_first_scores(args.model)


if __name__ == "__main__":
    main()
