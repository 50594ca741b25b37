"""The flow log's limits. The command line shows these, so this imports nothing heavy."""

import math
from dataclasses import dataclass
from typing import Annotated

import typer

from oddflow.settings import SettingsError


@dataclass(frozen=True)
class FlowLogOptions:
    flow_log_days: Annotated[
        float, typer.Option(metavar="N", help="How long the flow log keeps a flow.")
    ] = 30
    flow_log_mib: Annotated[
        int, typer.Option(metavar="N", min=0, help="The flow log's size. 0 keeps no flows.")
    ] = 10_240

    def __post_init__(self) -> None:
        if not 0 < self.flow_log_days < math.inf:
            raise SettingsError("--flow-log-days must be a number above 0")
