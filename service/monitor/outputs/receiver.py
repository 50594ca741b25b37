"""What every output is."""

from typing import Protocol

from oddflow.errors import OddflowError
from oddflow.output import Record

TIMEOUT_SECONDS = 10.0


class DeliveryError(OddflowError):
    """The receiver did not take an alert, but may later. The message holds no secret."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RefusedError(DeliveryError):
    """Sending the same alert again would not help."""


class Receiver(Protocol):
    kind: str
    place: str  # fit for a log
    address: str  # tells it from the others of its kind, and may be a secret

    def deliver(self, event: Record) -> None:
        """Returns once the receiver has it. Raises DeliveryError or OSError."""


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
