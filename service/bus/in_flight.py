"""A producer's batches that are on their way: kept until answered, and sent again if lost."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import count
from uuid import uuid4

from oddflow.service.bus import Bus, Message, Queue, messages
from oddflow.service.metrics import Metrics

# After this long without a reply, ask whether the bus still has the batches.
AUDIT_SECONDS = 1.0


@dataclass
class Sent:
    message: Message
    lane: Queue
    entry: str | None = None  # None while it is not on the bus
    reply: bytes | None = None
    error: str = ""  # from the reply


class Flight:
    """Its owner removes batches from `sent`. After an error, any call may be made again."""

    def __init__(self, bus: Bus, metrics: Metrics) -> None:
        self.sent: dict[str, Sent] = {}  # by ticket, oldest first
        self._bus = bus
        self._metrics = metrics
        self._inbox = uuid4().hex
        self._reply_to = self._inbox
        self._numbers = count()
        self._audit_due = time.monotonic() + AUDIT_SECONDS

    def add(self, lane: Queue, body: bytes) -> str:
        """Returns the batch's ticket."""
        ticket = f"{self._inbox}-{next(self._numbers)}"
        self.sent[ticket] = Sent(Message(ticket, self._reply_to, body), lane)
        return ticket

    def want_no_replies(self) -> None:
        """To later batches. They would lie on the bus, outside its limits, until they expire."""
        self._reply_to = ""

    def put(self) -> None:
        for sent in self.sent.values():
            if sent.entry is None and sent.reply is None:
                sent.entry = self._bus.put(sent.lane, sent.message)

    def collect(self, wait: float) -> None:
        for body in self._bus.replies(self._inbox, wait):
            receipt = messages.decode_receipt(body)
            if (sent := self.sent.get(receipt.ticket)) and sent.reply is None:
                sent.reply, sent.error = body, receipt.error
                if sent is next(iter(self.sent.values())):
                    self._audit_due = time.monotonic() + AUDIT_SECONDS

    def audit(self, now: bool = False) -> None:
        """Finishing a batch and replying are one step, so one that is gone unanswered was lost."""
        if not now and time.monotonic() < self._audit_due:
            return
        gone = [
            sent
            for sent in self.sent.values()
            if sent.entry and not sent.reply and not self._bus.holds(sent.lane, sent.entry)
        ]
        self.collect(0)
        for sent in gone:
            if sent.reply is None:
                sent.entry = None
                self._metrics.resent.inc()
        self._audit_due = time.monotonic() + AUDIT_SECONDS
