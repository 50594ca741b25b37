"""The options of a tap. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TapOptions:
    pass
