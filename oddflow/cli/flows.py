"""`oddflow flows`"""

from dataclasses import asdict

from oddflow.cli.options import Captures, JsonOption, TzspPortsOption, traffic_options
from oddflow.cli.tables import FlowTable, show_summary
from oddflow.cli.terminal import write


def flows(
    captures: Captures, as_json: JsonOption = False, tzsp_ports: TzspPortsOption = None
) -> None:
    """List the flows in captures. Needs no model."""
    from oddflow.captures import CaptureReader
    from oddflow.output import json_lines
    from oddflow.traffic.records import flow_records

    reader = CaptureReader(captures, traffic_options(tzsp_ports, snap_bytes=0, windows=False))
    table = FlowTable()
    for heads in reader:
        records = flow_records(heads.flows)
        if as_json:
            write(json_lines(records))
        else:
            table.show(records)
    show_summary(asdict(reader.summary()))
