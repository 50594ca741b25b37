"""oddflow through each of its interfaces: python -m benchmarks.service [ROW...].

The generated flows are all distinct, so the score cache never helps. A model that was trained on
other traffic flags most of them and explains each; --train makes one that flags few, as in use.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import redis

import oddflow
from benchmarks.traffic import web_flows
from oddflow.captures import CaptureReader
from oddflow.models.model import load
from oddflow.models.results import DETECTORS, Results, Thresholds
from oddflow.prefetch import Prefetch
from oddflow.service import roles
from oddflow.service.bus import Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import SNAP_BYTES, Origin
from oddflow.service.bus.producer import Producer, Segment
from oddflow.service.bus.redis import RedisBus
from oddflow.service.metrics import Metrics
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests.service.doubles import CARD, gateway_on, worker_on
from tests.service.processes import ODDFLOW, Role, environment, wait_until
from tests.service.redis_server import RedisServer

SUSPECT = Path(__file__).parent.parent / "samples" / "suspect.pcap.gz"
REPEATS = 5
SMALL_FLOWS = 10
SMALL_REQUESTS = 300
LARGE_SECONDS = 8  # a large input is sized to take the model about this long
MAX_FLOWS = 1_000_000
TRAINING_FLOWS = 5_000


def distinct_flows(flows: int, seed: int) -> bytes:
    return b"".join(web_flows(flows, seed))


class NoModel:
    """Takes no time, which leaves the ceiling that the service puts on any model."""

    device = "cuda"  # for a GPU's batch sizes
    card = CARD

    def judge(self, heads: Heads, *_: object) -> Results:
        scores = np.random.default_rng().random((len(heads), len(DETECTORS)), np.float32)
        return Results(heads.flows, scores[:, 0], scores, np.zeros(len(heads), np.int8), {})


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def command(*args: object) -> None:
    done = subprocess.run(
        [*ODDFLOW, *map(str, args)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environment(),
    )
    if done.returncode:
        raise SystemExit(done.stderr.decode())


def upload(url: str, path: Path) -> None:
    with (
        path.open("rb") as file,
        httpx.stream(
            "POST", f"{url}/score", content=iter(lambda: file.read(1 << 20), b""), timeout=None
        ) as reply,
    ):
        for _ in reply.raise_for_status().iter_raw():
            pass


def spread(seconds: list[float]) -> str:
    middle, tail = np.percentile(seconds, [50, 99]) * 1000
    return f"median {middle:.1f} ms, p99 {tail:.1f} ms, of {len(seconds)}"


class Bench:
    """Each method that yields is a row, and yields (what was measured, the figure)."""

    def __init__(self, folder: Path, model: Path | None, device: str) -> None:
        self.folder, self.model, self.device = folder, model, device
        self.options = ["--device", device, *(["--model", model] if model else [])]
        self.seeds = count(1)

    def capture(self, flows: int) -> Path:
        """New flows each time, under one name for each size."""
        path = self.folder / f"{flows}.pcap"
        path.write_bytes(distinct_flows(flows, next(self.seeds)))
        return path

    def rate(self, work: Callable[[Path], object], flows: int) -> str:
        path = self.capture(flows)
        return f"{flows / timed(lambda: work(path)):,.0f} flows/s, of {flows:,}"

    @cached_property
    def loaded(self):
        model = load(self.model, self.device)
        model.warm_up()
        return model

    def heads(self, flows: int) -> list[Heads]:
        options = TrafficOptions(snap_bytes=SNAP_BYTES, batch_flows=16_384)
        return list(CaptureReader([self.capture(flows)], options))

    @cached_property
    def speed(self) -> float:
        flows = 16
        while True:
            heads = Heads.concat(self.heads(flows))
            started = time.perf_counter()
            self.flagged = (self.loaded.judge(heads, Thresholds()).anomalous == 1).mean()
            seconds = time.perf_counter() - started
            if flows > 64 and (seconds > 0.5 or flows > MAX_FLOWS / 8):
                return flows / seconds
            flows *= 4

    @property
    def large(self) -> int:
        return min(int(self.speed * LARGE_SECONDS), MAX_FLOWS)

    @contextmanager
    def redis_server(self) -> Iterator[str]:
        if not (program := shutil.which("redis-server")):
            raise SystemExit("The rows redis and bus need redis-server.")
        with RedisServer(program, self.folder) as server:
            yield server.url

    def latency(self, url: str, more: Callable[[int], bool] = lambda n: n < SMALL_REQUESTS) -> str:
        seconds: list[float] = []
        with httpx.Client(base_url=url, timeout=None) as http:
            while more(len(seconds)):
                body = distinct_flows(SMALL_FLOWS, next(self.seeds))
                started = time.perf_counter()
                http.post("/score", content=body).raise_for_status()
                seconds.append(time.perf_counter() - started)
        return spread(seconds)

    def start(self):
        small = self.capture(SMALL_FLOWS)
        for what, args in {
            "oddflow --help": ["--help"],
            "oddflow score, 10 flows": ["score", small, *self.options],
            "oddflow score, the sample": ["score", SUSPECT, *self.options],
        }.items():
            runs = [timed(lambda args=args: command(*args)) for _ in range(REPEATS)]
            yield what, f"{statistics.median(runs):.2f} s, whole process"

    def cli(self):
        score = ["score", "--json", *self.options]
        yield "oddflow score --json", self.rate(lambda path: command(*score, path), self.large)
        flows = MAX_FLOWS // 2
        yield "oddflow flows --json", self.rate(lambda p: command("flows", "--json", p), flows)

    def python(self):
        yield "Model.judge alone", f"{self.speed:,.0f} flows/s, {self.flagged:.1%} flagged"
        detector = oddflow.load(self.model, device=self.device)
        seconds = []
        for _ in range(SMALL_REQUESTS // 3 + 1):
            path = self.capture(SMALL_FLOWS)
            seconds.append(timed(lambda path=path: list(detector.score(path))))
        yield "load().score(), 10 flows", spread(seconds[1:])
        yield "load().score()", self.rate(lambda path: list(detector.score(path)), self.large)

    def http(self):
        large = self.large
        with Role("serve", *self.options, "--port", 0, "--state", self.folder) as serve:
            url = serve.url
            yield "/score, 10 flows", self.latency(url)
            yield "/score", self.rate(lambda path: upload(url, path), large)
            remote = ["score", "--json", "--url", url]
            yield "oddflow score --url", self.rate(lambda path: command(*remote, path), large)
            with ThreadPoolExecutor() as threads:
                busy = threads.submit(upload, url, self.capture(large // 2))
                figure = self.latency(url, lambda _: not busy.done())
                yield "/score, 10 flows, beside an upload", figure

    def redis(self):
        large = self.large
        with self.redis_server() as bus, ExitStack() as running:
            gateway = Role("gateway", "--redis", bus, "--port", 0, "--state", self.folder)
            url = running.enter_context(gateway).url
            for workers in (1, 2):
                # One thread each, or the first worker would already have every core.
                threads = {"NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
                worker = Role("worker", "--redis", bus, *self.options, **threads)
                running.enter_context(worker).wait_for("is ready")
                wait_until(lambda n=workers: len(RedisBus(bus).members()) == n)
                if workers == 1:
                    yield "/score over Redis, 10 flows", self.latency(url)
                figure = self.rate(lambda path: upload(url, path), large)
                yield f"/score over Redis, {workers} one-thread workers", figure

    def ceiling(self):
        bus = MemoryBus()
        with worker_on(bus, NoModel()), gateway_on(bus, self.folder) as front:
            roles.tune_interpreter()
            upload(front.url, self.capture(MAX_FLOWS // 4))
            figure = self.rate(lambda path: upload(front.url, path), MAX_FLOWS // 2)
            yield "/score with no model", figure

    def bus(self):
        batches = self.heads(65_536) * 16
        flows = sum(map(len, batches))
        with self.redis_server() as url, worker_on(bus := RedisBus(url), NoModel()):
            feed = Prefetch(map(Segment, batches))
            producer = Producer(bus, Metrics(bus), feed, Queue.UPLOAD, Origin.UPLOAD, patience=10)
            server = redis.Redis.from_url(url)
            seconds = timed(lambda: sum(1 for _ in producer.replies(lambda: False)))
            used = server.info("cpu")
            busy = used["used_cpu_sys"] + used["used_cpu_user"]
            size = server.info("stats")["total_net_input_bytes"] / flows
        yield "Redis, one producer and worker, no model", f"{flows / seconds:,.0f} flows/s"
        yield "Redis, for each second of its CPU", f"{flows / busy:,.0f} flows of {size:,.0f} bytes"


ROWS = ("start", "cli", "python", "http", "ceiling", "redis", "bus")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", type=Path, help="the default is the starter weights")
    source.add_argument("--train", action="store_true", help="first train on generated flows")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bench = Bench(folder, folder / "model" if args.train else args.model, args.device)
        if args.train:
            command("train", bench.capture(TRAINING_FLOWS), "--out", bench.model, "--effort", 0.1)
        for row in args.rows or ROWS:
            for what, figure in getattr(bench, row)():
                print(f"{what:45}{figure}", flush=True)


if __name__ == "__main__":
    main()
