"""Kills the roles at random, and accounts for every flow and alert: python -m benchmarks.crashes.

A capture worker follows a growing capture, in which each second brings new connections and a port
scan from a new host. Again and again the capture worker, the scoring worker, the gateway or Redis
gets SIGKILL, ready or not, and starts again at once. Redis comes back empty.

So that a hundred kills take minutes, roles are forked with their imports done, and a lease lasts
1.5 s. The exit status is 1 if anything is missing or was counted twice.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from random import Random

import httpx

from tests.outputs.receivers import web_server
from tests.packets import RAW, connection, ip, pcap, tcp
from tests.service.processes import run_oddflow, wait_until
from tests.service.redis_server import RedisServer, reserved_port
from tests.tap.wire import Samples

LEASE_SECONDS = 1.5
TOKEN = "a-token-for-this-benchmark"
PRELOADED = (
    *("oddflow.cli", "oddflow.service.roles", "oddflow.service.bus.redis"),
    *("oddflow.service.capture.tap", "oddflow.service.gateway.app"),
    *("oddflow.service.worker.loader", "onnxruntime"),
)
# A round is written each second, and holds this much packet time.
ROUND_SECONDS, CONNECTIONS, PROBES = 30, 60, 100
BASELINE_ROUNDS = 40
SETTLE_SECONDS = 90
SCANNER = re.compile(r"\b10\.7\.\d+\.\d+\b")


def scanner(number: int) -> str:
    return f"10.7.{number // 250}.{number % 250 + 1}"


def normal_round(number: int) -> Iterator[tuple[float, bytes]]:
    chance = Random(number)
    for turn in range(CONNECTIONS):
        start = (number + chance.random() * 0.9) * ROUND_SECONDS
        ends = {"client": f"10.0.0.{chance.randrange(1, 21)}", "server": f"10.0.1.{turn % 3 + 1}"}
        port = 1024 + (number * CONNECTIONS + turn) % 60_000
        data = b"GET /%d HTTP/1.1\r\n\r\n" % chance.randrange(1000), b"HTTP/1.1 204 OK\r\n\r\n"
        for step, packet in enumerate(connection(port, data=data, **ends)):
            yield start + step / 1000, packet


def scan(number: int) -> Iterator[tuple[float, bytes]]:
    target = scanner(number).replace("10.7.", "10.8.")
    for port in range(1, PROBES + 1):
        seconds = (number + 0.5) * ROUND_SECONDS + port / 1000
        yield seconds, ip(scanner(number), target, tcp(45_000, port, "S"))
        yield seconds + 1e-4, ip(target, scanner(number), tcp(port, 45_000, "RA", ack=1001))


def write_traffic(path: Path, stop: threading.Event, scanners: list[str]) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(header := pcap([], RAW))
        while not stop.wait(1):
            number = BASELINE_ROUNDS + len(scanners)
            file.write(pcap(sorted([*normal_round(number), *scan(number)]), RAW)[len(header) :])
            scanners.append(scanner(number))


def make_model(folder: Path) -> Path:
    packets = sorted(packet for n in range(BASELINE_ROUNDS) for packet in normal_round(n))
    (folder / "normal.pcap").write_bytes(pcap(packets, RAW))
    done = run_oddflow("calibrate", folder / "normal.pcap", "--out", folder / "model")
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return folder / "model"


def run_role(folder: Path, args: list[str]) -> None:
    """In a forked process. The gateway also notes each flow that its incident manager is given."""
    from oddflow.cli import main
    from oddflow.service.bus import redis
    from oddflow.service.monitor.incidents import IncidentManager

    def noting(method: str, ids_of: Callable) -> None:
        real = getattr(IncidentManager, method)

        def add(manager, batch):
            real(manager, batch)
            os.write(seen, f"\n{json.dumps([method, batch.batch_id, ids_of(batch)])}".encode())

        setattr(IncidentManager, method, add)

    appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    seen, log = (os.open(folder / name, appending) for name in ("seen", f"{args[0]}.log"))
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    redis.RedisBus = partial(redis.RedisBus, lease=LEASE_SECONDS)
    noting("add_scores", lambda batch: batch.results.flows["flow_id"].tolist())
    noting("add_records", lambda batch: batch.records["flow_id"].to_list())
    main(args)


class ForkedRole:
    def __init__(self, folder: Path, *args: object) -> None:
        self._args = folder, [*map(str, args)]
        self.start()

    def start(self) -> None:
        self._process = multiprocessing.Process(target=run_role, args=self._args)
        self._process.start()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def terminate(self) -> None:
        self._process.terminate()
        self._process.join(60)

    @property
    def alive(self) -> bool:
        return self._process.is_alive()


def flows_seen(folder: Path) -> dict[str, tuple[int, int]]:
    """For scores and for records: the flows, and those that came under more than one batch ID."""
    batches: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for line in (folder / "seen").read_text().splitlines():
        with suppress(ValueError):  # a kill cut it short
            method, batch_id, flows = json.loads(line)
            for flow in flows:
                batches[method][flow].add(batch_id)
    return {
        method: (len(batches[method]), sum(len(ids) > 1 for ids in batches[method].values()))
        for method in ("add_scores", "add_records")
    }


def alerted(events: list[dict]) -> tuple[int, int]:
    """The scanners that have an alert, and the alerts that came again."""
    new = [each for each in events if each["alert"]["metadata"].get("occasion") != ["escalation"]]
    counts = Counter(event["src_ip"] for event in new if SCANNER.fullmatch(event.get("src_ip", "")))
    return len(counts), counts.total() - len(counts)


def account(folder: Path, http: httpx.Client, posts: list, scans: int) -> dict[str, tuple]:
    """For each thing: how many were sent, how many came, and how many counted twice."""
    flows, seen = scans * (CONNECTIONS + PROBES), flows_seen(folder)
    logged = http.get("/flows", params={"limit": 1}).raise_for_status().json()["total"]
    query = {"ip": "10.7.0.0/16", "limit": 1000}
    incidents = http.get("/alerts", params=query).raise_for_status().json()["alerts"]
    probes: Counter[str] = Counter()
    for incident in incidents:
        probes[incident["src_ip"]] += incident["flows"]
    counted = sum(min(count, PROBES) for count in probes.values())
    eve = [*map(json.loads, (folder / "state" / "eve.json").read_text().splitlines())]
    return {
        "Scores at the monitor": (flows, *seen["add_scores"]),
        "Flow records at the monitor": (flows, *seen["add_records"]),
        "Flows in the flow log": (flows, min(logged, flows), max(logged - flows, 0)),
        "Probes in incidents": (scans * PROBES, counted, probes.total() - counted),
        "Alerts in eve.json": (scans, *alerted(eve)),
        "Alerts at the webhook": (scans, *alerted([body for _, _, body in posts])),
    }


def crash(folder: Path, kills: int, pause: float, seed: int) -> bool:
    chance, scanners, stop = Random(seed), [], threading.Event()
    (captures := folder / "captures").mkdir()
    model, state, port = make_model(folder), folder / "state", reserved_port()
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer("redis-server", folder))
        webhook, posts = stack.enter_context(web_server())
        victims = {"Redis": redis}
        for name, options in {
            "worker": ("--model", model, "--device", "cpu"),
            "capture": ("--follow", captures, "--state", state),
            "gateway": (
                *("--port", port, "--token", TOKEN, "--state", state),
                *("--webhook", webhook, "--alerts-a-day", 100_000),
            ),
        }.items():
            victims[name] = ForkedRole(folder, name, "--redis", redis.url, *options)
            stack.callback(victims[name].stop)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60)
        writer = threading.Thread(target=write_traffic, args=(captures / "1.pcap", stop, scanners))
        stack.callback(stop.set)
        writer.start()
        wait_until(lambda: posts, SETTLE_SECONDS)

        killed: Counter[str] = Counter()
        started, posts_before = time.monotonic(), len(posts)
        for _ in range(kills):
            time.sleep(chance.uniform(0, 2 * pause))
            (name,) = chance.choices([*victims], weights=[1, 3, 3, 3])
            killed[name if getattr(victims[name], "alive", True) else "ended by itself"] += 1
            victims[name].stop()
            victims[name].start()
        stop.set()
        writer.join()
        print(f"{kills} kills in {time.monotonic() - started:.0f} s: {dict(killed)}")
        print(f"Alerts that came between the kills: {len(posts) - posts_before}\n")

        rows, deadline = {}, time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(2)
            with suppress(httpx.HTTPError):
                rows = account(folder, http, posts, len(scanners))
                if all(sent == came for sent, came, _ in rows.values()):
                    break
        value = Samples(http.get("/metrics").text)

    print("| What | Sent | Came | Missing | Twice |\n|---|---|---|---|---|")
    for what, (sent, came, twice) in rows.items():
        print(f"| {what} | {sent:,} | {came:,} | {sent - came:,} | {twice:,} |")
    logs = "".join(path.read_text() for path in folder.glob("*.log"))
    faults = {
        "Dead letters": logs.count("a batch was set aside"),
        "Tracebacks": logs.count("Traceback"),
        "Alerts counted as lost": int(value("alerts_lost_total")),
    }
    print("", *(f"{what}: {count}" for what, count in faults.items()), sep="\n")
    # An output gets an alert at least once, so only those may come twice.
    whole = all(
        sent == came and (not twice or what.startswith("Alerts"))
        for what, (sent, came, twice) in rows.items()
    )
    return bool(rows) and whole and not any(faults.values()) and "ended by itself" not in killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--pause", type=float, default=2.2, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder, for the state and the logs")
    args = parser.parse_args()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["__main__", *PRELOADED])
    with tempfile.TemporaryDirectory() as name:
        if args.keep:
            args.keep.mkdir()
        sys.exit(not crash(args.keep or Path(name), args.kills, args.pause, args.seed))


if __name__ == "__main__":
    main()
