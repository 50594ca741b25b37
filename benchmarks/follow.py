"""What a folder of many captures costs `--follow`: python -m benchmarks.follow [FILES].

The source runs alone, and each segment counts as stored at once. It needs Linux's /proc.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.capture.follow import Follower
from oddflow.service.capture.source import warm_up
from oddflow.service.metrics import Metrics
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.packets import connection, ethernet, pcap

OPTIONS = TrafficOptions(records=True)
NEW_FILES = 20


def write(folder: Path, number: int) -> None:
    """A minute of a quiet link."""
    frames = [(60 * number, ethernet(packet)) for packet in connection(1024 + number % 60_000)]
    (folder / f"{number}.pcap").write_bytes(pcap(frames))


def used() -> list[float]:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return [time.process_time(), int(counts["rchar"]) / 1024, int(counts["wchar"]) / 1024]


def measure(step: str, work: Callable[[], object]) -> None:
    before = used()
    work()
    seconds, read, written = (now - then for now, then in zip(used(), before, strict=True))
    print(f"| {step} | {seconds:.1f} s | {read:,.0f} KiB | {written:,.0f} KiB |", flush=True)


class Run:
    def __init__(self, folder: Path) -> None:
        self.source = Follower(folder, folder.parent, Metrics(MemoryBus()), OPTIONS)
        self.stream, self.stop = FlowStream(OPTIONS), threading.Event()
        self.records = 0
        self.thread = threading.Thread(target=self._follow)
        self.thread.start()

    def _follow(self) -> None:
        list(self.source.recall(self.stream, self.stop))
        for segment in self.source.segments(self.stream, self.stop, lambda: None):
            assert segment.checkpoint and segment.records is not None
            segment.checkpoint.stored()
            self.records += len(segment.records)
        self.source.close()

    def wait_for(self, records: int) -> None:
        while self.records < records:
            time.sleep(0.1)

    def end(self) -> None:
        self.stop.set()
        self.thread.join()


def main(files: int = 10_000) -> None:
    warm_up(OPTIONS)
    print("| Step | CPU | Read | Written |\n|---|---|---|---|")
    with TemporaryDirectory() as top:
        (folder := Path(top, "captures")).mkdir()
        for number in range(files):
            write(folder, number)
            os.utime(folder / f"{number}.pcap", (0, 0))
        first = Run(folder)
        measure(f"A backlog of {files:,} files", lambda: first.wait_for(files))
        first.end()
        write(folder, files)
        second = Run(folder)
        measure("A restart", lambda: second.wait_for(1))

        def add_files() -> None:
            for number in range(files + 1, files + 1 + NEW_FILES):
                write(folder, number)
                time.sleep(1)
            second.wait_for(1 + NEW_FILES)

        measure(f"{NEW_FILES} more files, one a second", add_files)
        measure("10 s of silence", lambda: time.sleep(10))
        second.end()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
