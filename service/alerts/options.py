"""The options of alerting. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AlertOptions:
    pass
