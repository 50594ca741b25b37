"""`oddflow explain`"""

from typing import Annotated

import typer

from oddflow.cli.options import (
    Captures,
    DeviceOption,
    FalseAlarmRateOption,
    JsonOption,
    ModelOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.tables import NO_WINDOWS, show_results
from oddflow.cli.terminal import note, write

NO_EXPLAINER = (
    "The starter weights know no normal flows, so they give no reasons and no heat. Train with "
    "`oddflow train NORMAL.pcap --out DIR`, then pass `--model DIR`."
)


def explain(
    captures: Captures,
    flow: Annotated[
        int,
        typer.Option(metavar="ID", min=0, help="A flow ID from `oddflow score` on the same input."),
    ],
    window: Annotated[
        int,
        typer.Option(metavar="N", min=0, max=0xFFFF, help="A later window of it. 0 is its head."),
    ] = 0,
    model: ModelOption = None,
    false_alarm_rate: FalseAlarmRateOption = None,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Show one flow's scores, reasons, odd bytes and dissected packets."""
    from oddflow.captures import CaptureReader
    from oddflow.cli.heatmap import show_packets
    from oddflow.dissection import DissectionError, dissect
    from oddflow.explanation import POOL_BYTES, WHOLE_PACKETS, explanation, find_flow
    from oddflow.models.model import load
    from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE, Thresholds
    from oddflow.output import json_lines

    options = traffic_options(tzsp_ports, snap_bytes=WHOLE_PACKETS, pool_bytes=POOL_BYTES)
    reader, loaded = CaptureReader(captures, options), load(model, device)
    head = find_flow(reader, flow, window)
    record = explanation(loaded, head, Thresholds(false_alarm_rate or DEFAULT_FALSE_ALARM_RATE))
    notes = [] if loaded.explainer else [NO_EXPLAINER]
    if window and loaded.contents.calibration.windows is None:
        notes.append(NO_WINDOWS)
    try:
        for packet, layers in zip(record["head"], dissect(head), strict=False):
            packet["layers"] = layers
    except DissectionError as error:
        notes.append(f"No dissection: {error}")

    if as_json:
        write(json_lines([record]))
    else:
        show_results([record])
        if record["anomalous"] is False:
            write(b"\nThis flow is not anomalous: those are only its least usual fields.\n")
        write(f"\nWireshark filter: {record['wireshark_filter']}\n".encode())
        show_packets(record["head"], with_heat=loaded.explainer is not None)
    for text in notes:
        note(text)
