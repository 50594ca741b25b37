"""The options of learning. The command line shows these, so this imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearningOptions:
    pass
