"""A SYN flood through `oddflow serve`, as root: python -m benchmarks.flood [--flows N].

The flood is a made-up capture, replayed on a veth pair in a namespace with no way out. TCP
connections and UDP exchanges go on beside it, and must all be scored.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks.tap import all_read, over_redis, serving
from oddflow.service.capture.options import TapOptions
from tests.packets import CLIENT, SERVER, connection, ethernet, ip, pcap, tcp, udp
from tests.service.processes import START_SECONDS, peak_mib, wait_until
from tests.tap.wire import TAP, Wire

CAPTURE_FLOWS = 100_000  # tcpreplay changes the addresses each time round
TALKS_AT_ONCE, TALK_SECONDS = 10, 0.1
REPORTS = 10


def syns(flows):
    for number in range(flows):
        sender = f"172.{16 + number % 16}.{number // 16 % 251}.1"
        yield ethernet(ip(sender, "198.51.100.1", tcp(1024 + number // 16, 80, "S", seq=number)))


def talk(number):
    """A TCP connection and a UDP exchange, each of a whole head."""
    port, text = 1024 + number % 60_000, b"%d" % number
    yield from connection(port, data=[b"GET /" + text, b"200 OK"], seq=number)
    for turn in range(4):
        yield ip(CLIENT, SERVER, udp(port, 443 + number // 60_000, b"%d" % turn))
        yield ip(SERVER, CLIENT, udp(443 + number // 60_000, port, b"%d" % turn))


def report(wire, roles):
    value = wire.metrics(roles[0])
    names = "flows_total", "results_total", "flows_dropped_total", "flows_waiting", "flows_open"
    cells = [*map(value, names), *map(peak_mib, roles)]
    print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flows", type=int, default=10_000_000)
    parser.add_argument("--rate", type=int, default=200_000, help="SYNs a second")
    parser.add_argument("--model", help="a model folder; without one, the service learns")
    parser.add_argument("--split", action="store_true", help="run the roles apart, over Redis")
    parser.add_argument("--buffer-mib", type=int, default=TapOptions.buffer_mib)
    args = parser.parse_args()
    start = over_redis if args.split else serving
    names = ["capture", "gateway", "worker"] if args.split else ["serve"]
    columns = ["Flows", "Scored", "Shed", "Waiting", "Open", *(f"Peak MiB, {n}" for n in names)]
    with (
        tempfile.NamedTemporaryFile(suffix=".pcap") as file,
        Wire() as wire,
        start(wire, args.model, "--interface", TAP, "--buffer-mib", args.buffer_mib) as tap,
        ThreadPoolExecutor(1) as thread,
    ):
        file.write(pcap(syns(min(args.flows, CAPTURE_FLOWS))))
        file.flush()
        roles = [tap, *tap.peers] if args.split else [tap]
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        options = "--preload-pcap", "--unique-ip", f"--pps={args.rate}", "--pps-multi=100"
        loops = max(1, args.flows // CAPTURE_FLOWS)
        flood = thread.submit(wire.replay, file.name, *options, "--timer=nano", f"--loop={loops}")
        numbers, report_due = count(), 0.0
        while not flood.done():
            if time.monotonic() > report_due:
                report(wire, roles)
                report_due = time.monotonic() + args.flows / args.rate / REPORTS
            talks = [talk(next(numbers)) for _ in range(TALKS_AT_ONCE)]
            wire.send(ethernet(packet) for packets in talks for packet in packets)
            time.sleep(TALK_SECONDS)
        (sent, rate), talked, ended = flood.result(), next(numbers), time.monotonic()
        dropped = all_read(wire, tap, sent + 16 * talked)("packets_dropped_total")

        def exchanges():
            time.sleep(0.25)
            return wire.metrics(roles[-1])("flows_scored_total", protocol="UDP")

        if not dropped:
            wait_until(lambda: exchanges() >= talked, START_SECONDS)
        late = time.monotonic() - ended
        value = report(wire, roles)
        print(f"\n{sent:,} SYNs at {rate:,.0f} a second; the kernel dropped {dropped:,.0f} packets")
        print(f"UDP exchanges scored {late:.1f} s after its end: {exchanges():,.0f} of {talked:,}")
        print(f"Established flows shed: {value('established_flows_shed_total'):,.0f}")
        print(f"Warnings: {value('tap_warning'):.0f}")
        stopping = time.monotonic()
        print(f"SIGTERM: status {tap.terminate()} after {time.monotonic() - stopping:.1f} s")


if __name__ == "__main__":
    main()
