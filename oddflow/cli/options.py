"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oddflow.models.devices import DEVICE

if TYPE_CHECKING:
    from oddflow.traffic.options import TrafficOptions


def _device(name: str) -> str:
    if not DEVICE.fullmatch(name.lower()):
        raise typer.BadParameter(f"{name!r} is not auto, cpu, cuda or cuda:N")
    return name.lower()


Captures = Annotated[
    list[Path],
    typer.Argument(
        metavar="CAPTURE",
        help="pcap or pcapng files (plain, gzip, zstd, bzip2 or xz), folders of them, "
        "or - for standard input.",
    ),
]
Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT",
        help="Captures, Zeek logs or Suricata's eve.json (plain or compressed), folders of them, "
        "or - for standard input.",
    ),
]
ModelOption = Annotated[
    Path | None,
    typer.Option(
        "--model",
        metavar="DIR",
        help="A folder made by `oddflow train`. Without one, starter weights rank flows "
        "but raise no alerts.",
    ),
]
DeviceOption = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="DEVICE",
        callback=_device,
        help="Where the networks run: auto, cpu, cuda, or cuda:N for the GPU with that number.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
FalseAlarmRateOption = Annotated[
    float | None,
    typer.Option(
        "--false-alarm-rate",
        metavar="R",
        gt=0,
        lt=1,
        help="The share of normal flows that may be flagged.  [default: 0.001]",
    ),
]
HomeNetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--home-net",
        metavar="CIDR",
        help="Your own subnets.  [default: the model's, or else the private ranges]",
    ),
]
TokenOption = Annotated[
    str | None,
    typer.Option(
        "--token",
        metavar="TOKEN",
        show_default=False,
        help="The service's bearer token. Prefer ODDFLOW_TOKEN, which `ps` does not show.",
    ),
]
StateOption = Annotated[
    Path | None,
    typer.Option(
        "--state",
        metavar="DIR",
        help="For eve.json, incidents and learned models.  [default: the user's state folder]",
    ),
]
TzspPortsOption = Annotated[
    list[int] | None,
    typer.Option(
        "--tzsp-port",
        metavar="PORT",
        min=1,
        max=65535,
        help="A UDP port that carries TZSP mirror traffic. Repeat it for several.  "
        "[default: 37008]",
    ),
]


def traffic_options(tzsp_ports: list[int] | None, **others: Any) -> "TrafficOptions":
    """The traffic options as typed; `others` are further fields, such as `snap_bytes`."""
    from oddflow.traffic.options import TrafficOptions

    if tzsp_ports:
        others["tzsp_ports"] = tuple(tzsp_ports)
    return TrafficOptions(**others)
