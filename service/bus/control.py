"""The control record: the model and the thresholds that a deployment scores by.

Only the monitor writes it. Every other role reads it, and goes on with the last one that it read
while the bus has none.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from oddflow.models.results import Thresholds
from oddflow.service.bus import Bus, Group, UnavailableError

SETTING = "control"
MODEL_ID_PATTERN = r"^[0-9a-f]{16}$"
ANSWER_SECONDS = 5.0
POLL_SECONDS = 0.05

ModelId = Annotated[str, Field(pattern=MODEL_ID_PATTERN)]  # it becomes a folder's name
Rate = Annotated[float, Field(gt=0, lt=1)]


class Claim(BaseModel, frozen=True):
    """A state folder's claim to be the deployment's."""

    id: str = Field(default_factory=lambda: uuid4().hex)
    takeovers: int = 0
    since_ns: int = Field(default_factory=time.time_ns)

    @property
    def rank(self) -> tuple[int, int, str]:
        """The latest takeover wins. Without one, the folder that came first does."""
        return self.takeovers, -self.since_ns, self.id


class ModelRef(BaseModel, frozen=True):
    id: ModelId
    source: Literal["learned", "given"]


class GivenModel(BaseModel, frozen=True):
    """What a worker's `--model` folder holds."""

    id: ModelId
    folder: str


class Selection(BaseModel, frozen=True):
    current: ModelRef | None = None  # None for the starter weights
    previous: ModelRef | None = None
    given: tuple[GivenModel, ...] = ()  # those that the monitor has acted on

    @property
    def ids(self) -> list[str]:
        return [model.id for model in (self.current, self.previous) if model]

    def was_given(self, model: str) -> bool:
        return any(given.id == model for given in self.given)


class ThresholdSettings(BaseModel, frozen=True):
    """What an operator set while the service ran."""

    false_alarm_rate: Rate | None = None
    raw: dict[str, FiniteFloat] = {}
    model: str = ""  # raw thresholds mean something only for the model that they were set for

    def apply(self, model: str, default_rate: float) -> Thresholds:
        rate = self.false_alarm_rate or default_rate
        return Thresholds(rate, self.raw if model == self.model else {})


class Quota(BaseModel, frozen=True):
    """How much more traffic the first baseline wants. A backlog beyond it waits for the model."""

    flows: int = 0
    seconds: float = 0

    @property
    def open(self) -> bool:
        return self.flows > 0 and self.seconds > 0


class Control(BaseModel, frozen=True):
    claim: Claim | None = None  # None until a monitor has written a record
    models: Selection = Selection()
    thresholds: ThresholdSettings = ThresholdSettings()
    sampled_share: float = 0  # of the tap's flows, those whose packets the baseline wants
    quota: Quota | None = Quota()  # None while a model with only profiles judges the backlog
    answers: dict[str, int] = {}  # by the ID of a ThresholdRequest: 0, or an errno


class ControlReader:
    """Safe to share between threads."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._last = b"", Control()

    def read(self) -> Control:
        """The record on the bus, or else the last that was there."""
        return self.published() or self._last[1]

    def published(self) -> Control | None:
        """None if the bus has no record, or a damaged one."""
        text, last = self._bus.setting(SETTING), self._last
        if not text:
            return None
        if text != last[0]:
            try:
                self._last = last = text, Control.model_validate_json(text)
            except ValidationError:
                return None
        return last[1]


class ThresholdRequest(BaseModel, frozen=True):
    id: str = Field(default_factory=lambda: uuid4().hex)
    false_alarm_rate: Rate | None = None  # None keeps the rate
    raw: dict[str, FiniteFloat] = {}
    reset: bool = False  # back to the workers' settings


def ask_monitor(bus: Bus, request: ThresholdRequest) -> None:
    """Returns once the monitor has stored and published the change, or raises its OSError.

    A request lasts only while its gateway waits, so one that timed out is not applied later.
    """
    reader, deadline = ControlReader(bus), time.monotonic() + ANSWER_SECONDS
    try:
        while (error := reader.read().answers.get(request.id)) is None:
            if time.monotonic() > deadline:
                raise UnavailableError("the monitor, which keeps the thresholds, does not answer")
            bus.announce(request.id, request.model_dump_json().encode(), Group.REQUESTS)
            time.sleep(POLL_SECONDS)
    finally:
        with suppress(UnavailableError):
            bus.announce(request.id, None, Group.REQUESTS)
    if error:
        raise OSError(error, os.strerror(error))


def waiting_requests(bus: Bus) -> Iterator[ThresholdRequest]:
    for text in bus.members(Group.REQUESTS):
        with suppress(ValidationError):
            yield ThresholdRequest.model_validate_json(text)
