"""`oddflow score`"""

import heapq
import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oddflow.cli.options import (
    Captures,
    DeviceOption,
    FalseAlarmRateOption,
    JsonOption,
    ModelOption,
    TokenOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.tables import show_results, show_summary
from oddflow.cli.terminal import Counter, note, write
from oddflow.settings import SettingsError

if TYPE_CHECKING:
    from oddflow.models.results import Results

Record = dict[str, Any]

# One call of the model: long enough to be efficient, short enough for Ctrl-C and progress.
CALL_SECONDS = 0.4


def score(
    context: typer.Context,
    captures: Captures,
    model: ModelOption = None,
    false_alarm_rate: FalseAlarmRateOption = None,
    as_json: JsonOption = False,
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many of the oddest flows the table shows.")
    ] = 50,
    device: DeviceOption = "auto",
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            show_default=False,
            help="Score on this gateway.",
        ),
    ] = None,
    token: TokenOption = None,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Score the flows in captures. The table has the oddest, and --json has every flow."""
    with Counter("flows scored", shown=not (as_json and sys.stdout.isatty())) as counter:
        output = _Output(as_json, top, counter)
        if url and _url_applies(context):
            summary = _score_remotely(captures, url, token, false_alarm_rate, output)
        else:
            summary = _score_locally(captures, model, device, false_alarm_rate, tzsp_ports, output)
    show_results(output.oddest)
    show_summary(summary)
    if not as_json and summary["flows"] + summary["windows"] > top:
        note(f"These are the {top:,} oddest. --top shows more, and --json every flow.")


class _Output:
    """Writes JSON as it comes, or keeps only the records that the table will show."""

    def __init__(self, as_json: bool, top: int, counter: Counter) -> None:
        self.oddest: list[Record] = []
        self._as_json = as_json
        self._top = top
        self._counter = counter

    def add_results(self, results: "Results") -> None:
        from oddflow.output import result_lines, result_records

        if self._as_json:
            write(result_lines(results))
        else:
            self._rank(result_records(results))
        self._counter.add(len(results))

    def add_lines(self, lines: Sequence[bytes]) -> None:
        import orjson

        if self._as_json:
            write(b"\n".join([*lines, b""]))
        else:
            self._rank([orjson.loads(line) for line in lines])
        self._counter.add(len(lines))

    def _rank(self, records: list[Record]) -> None:
        self.oddest = heapq.nlargest(self._top, self.oddest + records, key=_standing)


def _standing(record: Record) -> tuple[bool, float]:
    """With raw thresholds, a flow can be anomalous without the highest score."""
    return bool(record["anomalous"]), record["score"] or 0.0


def _url_applies(context: typer.Context) -> bool:
    """A gateway has its own model. What was typed beats what a variable or the file says."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    local = typed & {"model", "device", "tzsp_ports"}
    if local and "url" in typed:
        raise SettingsError("with --url, the gateway sets --model, --device and --tzsp-port")
    return not local


def _score_locally(
    captures: list[Path],
    folder: Path | None,
    device: str,
    rate: float | None,
    tzsp_ports: list[int] | None,
    output: _Output,
) -> Record:
    from concurrent.futures import ThreadPoolExecutor

    from oddflow.captures import CaptureReader
    from oddflow.chunks import is_pipe
    from oddflow.models.model import load
    from oddflow.models.results import Thresholds
    from oddflow.output import ResultSummary
    from oddflow.prefetch import Prefetch
    from oddflow.service.bus.producer import POLL_SECONDS, Segment, segments
    from oddflow.service.worker.pacing import Pace

    model = load(folder, device)
    thresholds = Thresholds(rate) if rate else Thresholds()
    options = traffic_options(tzsp_ports, snap_bytes=model.card.snap_bytes)
    reader = CaptureReader(captures, options)
    pace = Pace(model.device, CALL_SECONDS)
    totals = ResultSummary(model.card.id, model.card.calibrated)
    # Three threads: the next flows are decoded, and the last written, while these are scored.
    live = any(map(is_pipe, reader.files))  # a silence must not hold back what has been read
    feed = Prefetch(map(Segment, reader) if live else segments(reader.steps()))
    with ThreadPoolExecutor(1, "output") as writer:
        written = writer.submit(lambda: None)
        while not feed.ended:
            if (segment := feed.poll(POLL_SECONDS)) is None:
                written.result()  # a closed pipe shows even while the input is silent
                continue
            done = 0
            while done < len(segment.heads):
                heads, started = segment.heads.slice(done, done + pace.slice_flows), monotonic()
                results = model.judge(heads, thresholds)
                pace.record(len(heads), monotonic() - started)
                totals.add(results, model.card.id)
                written.result()
                written = writer.submit(output.add_results, results)
                done += len(heads)
        written.result()
    if feed.error:
        raise feed.error
    return totals.summary(reader.summary())


def _score_remotely(
    captures: list[Path], url: str, token: str | None, rate: float | None, output: _Output
) -> Record:
    from contextlib import closing

    from oddflow.chunks import Upload
    from oddflow.client import Client

    files: Sequence[Path | Upload] = captures
    reader = None
    if len(captures) > 1 or captures[0].is_dir():  # they may overlap, and a gateway cannot merge
        from oddflow.captures import CaptureReader
        from oddflow.traffic.merging import as_pcapng

        reader = CaptureReader(captures, traffic_options(None))
        frames, files = reader.frames(), reader.files
        if len(files) > 1:
            files = [Upload("the merged captures", lambda: as_pcapng(frames))]
    with Client(url, token) as client, closing(client.score_lines(files, rate)) as batches:
        for lines in batches:
            output.add_lines(lines)
    notes = reader.summary().notes if reader else ()
    return {**client.summary, "notes": [*notes, *client.summary["notes"]]}
