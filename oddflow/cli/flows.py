"""`oddflow flows`"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from oddflow.cli.options import Inputs, JsonOption, TzspPortsOption, traffic_options
from oddflow.cli.tables import FlowTable, show_summary
from oddflow.cli.terminal import write
from oddflow.errors import OddflowError

if TYPE_CHECKING:
    import polars as pl

    from oddflow.inputs import Batch

PAGE_FLOWS = 1 << 16  # of files; printed together, in the order of their starts


def flows(inputs: Inputs, as_json: JsonOption = False, tzsp_ports: TzspPortsOption = None) -> None:
    """List the flows in captures or logs, with their names and sizes. Needs no model."""
    from oddflow.chunks import is_pipe
    from oddflow.flow_json import flow_dicts, flow_lines
    from oddflow.inputs import InputReader

    reader = InputReader(inputs, traffic_options(tzsp_ports, snap_bytes=0, windows=False))
    live = any(is_pipe(path) and not path.is_dir() for path in inputs)
    table = FlowTable()
    for page in _pages(reader, 1 if live else PAGE_FLOWS):
        if as_json:
            write(flow_lines(page))
        else:
            table.show(flow_dicts(page))
    show_summary(asdict(reader.summary()))


def _pages(batches: "Iterable[Batch]", size: int) -> "Iterator[pl.DataFrame]":
    """Each flow's last record. Those before a fault in the input come out before the error."""
    import polars as pl

    held: list[pl.DataFrame] = []

    def take() -> Iterator[pl.DataFrame]:
        if held:
            page = pl.concat(held, rechunk=True).sort("start_ns", maintain_order=True)
            held.clear()
            yield from page.iter_slices(PAGE_FLOWS)

    count = 0
    try:
        for _, records in batches:
            if len(records) and len(ended := records.filter(records["state"] != "open")):
                held.append(ended)
                count += len(ended)
            if count >= size:
                count = 0
                yield from take()
    except OddflowError:
        yield from take()
        raise
    yield from take()
