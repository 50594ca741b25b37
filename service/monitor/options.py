"""The options of alerting. The command line shows these, so this imports nothing heavy."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from oddflow.addresses import HomeNet
from oddflow.settings import SettingsError


@dataclass(frozen=True)
class AlertOptions:
    home_net: Annotated[
        list[str] | None,
        typer.Option(metavar="CIDR", help="Your own subnets.  [default: the private ranges]"),
    ] = None
    alerts_a_day: Annotated[
        float,
        typer.Option(
            metavar="N",
            help="A ceiling: the rest go out as one digest, unless they are far stronger.",
        ),
    ] = 20
    suppressions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Rules for what never alerts. Read again on a change."),
    ] = None

    def __post_init__(self) -> None:
        HomeNet(self.home_net)
        if not 0 <= self.alerts_a_day < math.inf:
            raise SettingsError("--alerts-a-day must be a number, 0 or more")
