"""Errors that the user can act on. Anything else that is raised is a bug in oddflow."""


class OddflowError(Exception):
    """Its message is one line, fit to show as it is."""


class CaptureError(OddflowError):
    """The input is not a capture that oddflow can read."""


class LimitError(OddflowError):
    """The input is past a stated limit."""


class ModelError(OddflowError):
    """A model cannot be trained, opened or run as asked."""
