"""`oddflow flows`"""

from oddflow.cli.options import Captures, JsonOption, TzspPortsOption, traffic_options
from oddflow.cli.terminal import write


def flows(
    captures: Captures, as_json: JsonOption = False, tzsp_ports: TzspPortsOption = None
) -> None:
    """List the flows in captures. Needs no model."""
    from oddflow.captures import CaptureReader
    from oddflow.output import json_lines
    from oddflow.traffic.records import flow_records

    for heads in CaptureReader(captures, traffic_options(tzsp_ports)):
        write(json_lines(flow_records(heads.flows)))
