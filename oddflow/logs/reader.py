"""Files of logs -> batches of flow records, in order of time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import polars as pl

from oddflow.captures import MAX_NOTES, OnDamage
from oddflow.chunks import File, display_name, naming, read_chunks
from oddflow.errors import CaptureError, LimitError
from oddflow.logs.columns import DETAILS
from oddflow.logs.json_lines import parse_json
from oddflow.logs.lines import BadLines, Parsed, line_blocks
from oddflow.logs.naming import Namer
from oddflow.logs.sorting import Sorter
from oddflow.logs.tables import TableParser
from oddflow.records import SCHEMA, complete
from oddflow.traffic.compression import Unpacker, unpack
from oddflow.traffic.options import TrafficOptions

READ_BYTES = 1 << 20
MAX_JSON_THREADS = 4


class LogReader:
    """Every file is read before the first record comes, so they may be given in any order."""

    def __init__(
        self, files: Sequence[File], options: TrafficOptions, on_damage: OnDamage | None = None
    ) -> None:
        self.flows = 0  # read so far
        self.bad_lines = BadLines()
        self._files = files
        self._on_damage = on_damage
        self._max_bytes = options.max_decompressed_bytes
        self._damage: list[str] = []

    @property
    def notes(self) -> list[str]:
        count = self.bad_lines.count
        total = [f"{count:,} bad line{'s' * (count > 1)} left out"] if count else []
        return [*self._damage, *total, *self.bad_lines.named]

    def read(
        self, stop: threading.Event | None = None, on_progress: Callable[[], None] = lambda: None
    ) -> Iterator[pl.DataFrame]:
        self.flows, self.bad_lines, self._damage = 0, BadLines(), []
        with closing(Sorter()) as flows, closing(Sorter()) as details:
            has_flow_log = False
            for file in self._files:
                tables = TableParser()
                for parsed in _parsed(line_blocks(self._pieces(file, stop)), tables):
                    for lines in parsed.bad:
                        self.bad_lines.add(display_name(file), lines)
                    for kind, rows in parsed.rows:
                        if kind.gives_flows:
                            flows.add(_records(rows))
                        elif len(rows):
                            details.add(_details(rows))
                    self.flows = flows.rows
                    on_progress()
                has_flow_log |= tables.has_flow_log
                if stop and stop.is_set():
                    break
            else:
                if self._files and not flows.rows:
                    self._explain_no_flows(has_flow_log)
            namer = Namer(details.batches())
            for batch in flows.batches():
                yield complete(namer.name(batch).with_columns(part=0))

    def _pieces(self, file: File, stop: threading.Event | None) -> Iterator[memoryview]:
        """A file that is damaged or cut off costs only the rest of itself."""
        unpacker, fault = Unpacker(self._max_bytes), None
        try:
            with naming(file):
                try:
                    yield from unpack(read_chunks(file, READ_BYTES, stop), unpacker)
                    if unpacker.compressed:
                        fault = "it is cut off in its compressed data"
                except CaptureError as error:
                    fault = str(error)
        except (CaptureError, LimitError) as error:
            self._fail(error)
        if fault and len(self._damage) < MAX_NOTES:
            self._damage.append(f"{display_name(file)}: {fault}")

    def _explain_no_flows(self, has_flow_log: bool) -> None:
        if self.bad_lines.count:
            self._fail(CaptureError(f"{self.bad_lines.named[0]}; no line gave a flow"))
        elif not has_flow_log:
            names = display_name(self._files[0]) + " and the other logs" * (len(self._files) > 1)
            where = "in Zeek's conn log, and in the flow events of Suricata's eve.json"
            self._fail(CaptureError(f"{names}: no flows; those are {where}"))

    def _fail(self, error: CaptureError | LimitError) -> None:
        if self._on_damage is None:
            raise error
        self._on_damage(error)


def _parsed(blocks: Iterator[pl.DataFrame], tables: TableParser) -> Iterator[Parsed]:
    """JSON is slow to parse and needs no header, so several blocks of it are parsed at once."""
    waiting: deque[Future[Parsed]] = deque()
    at_once = min(pl.thread_pool_size(), MAX_JSON_THREADS)
    with ThreadPoolExecutor(at_once) as threads:
        for lines in blocks:
            is_json = lines["text"].str.starts_with("{")
            if is_json.any():
                waiting.append(threads.submit(parse_json, lines.filter(is_json)))
            yield tables.parse(lines.filter(~is_json))
            if len(waiting) > at_once:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def _records(rows: pl.DataFrame) -> pl.DataFrame:
    """Both tools give the same columns. Those that no log has are added last, to save room."""
    return rows.cast({name: SCHEMA[name] for name in rows.columns})


def _details(rows: pl.DataFrame) -> pl.DataFrame:
    typed = rows.cast({name: DETAILS[name] for name in rows.columns})
    return typed.match_to_schema(DETAILS, missing_columns="insert")
