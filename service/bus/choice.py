"""Which model is in use. The operator's latest act decides.

Activating and rolling back are acts. So is adding `--model`, changing what its folder holds, or
removing it. A restart with the same `--model` is none.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from oddflow.service.bus import Bus

SETTING = "model_choice"
ID_PATTERN = r"^[0-9a-f]{16}$"


class Named(BaseModel, frozen=True):
    id: Annotated[str, Field(pattern=ID_PATTERN)]  # it becomes a folder's name
    source: Literal["learned", "given"]


class Offer(BaseModel, frozen=True):
    """What a worker's `--model` holds, and since when. Without the option, `model` is None."""

    model: Named | None = None
    folder: str = ""
    at_ns: int = 0


class Choice(BaseModel, frozen=True):
    changed_ns: int = 0
    current: Named | None = None  # None for the starter weights
    previous: Named | None = None
    offer: Offer = Offer()  # the last that was acted on

    @property
    def models(self) -> list[Named]:
        return [model for model in (self.current, self.previous) if model]

    def using(self, model: Named) -> Choice:
        if self.current and self.current.id == model.id:
            return self._changed(self.current, self.previous, self.offer)
        return self._changed(model, self.current, self.offer)

    def after(self, offer: Offer) -> Choice:
        """Workers and the gateway both work this out, so a worker need not wait for a gateway."""
        if offer.model == self.offer.model or offer.at_ns <= self.offer.at_ns:
            return self
        if offer.model:
            return self.using(offer.model).model_copy(update={"offer": offer})
        if self.current and self.current.source == "given":
            if self.previous and self.previous.source == "learned":
                return self._changed(self.previous, self.current, offer)
            return self._changed(None, self.current, offer)
        return self._changed(self.current, self.previous, offer)

    def without(self, lost: Named) -> Choice:
        """A loss is no act, so any act that another gateway has seen since is still later."""
        current = self.previous if lost == self.current else self.current
        # A worker that still has the model in its folder may offer it anew.
        offer = Offer() if not current or lost == self.current == self.offer.model else self.offer
        return Choice(changed_ns=self.changed_ns + 1, current=current, offer=offer)

    def _changed(self, current: Named | None, previous: Named | None, offer: Offer) -> Choice:
        now = later_than(self.changed_ns)
        return Choice(changed_ns=now, current=current, previous=previous, offer=offer)


def later_than(time_ns: int) -> int:
    """Now, unless the machine that gave `time_ns` has a faster clock."""
    return max(time.time_ns(), time_ns + 1)


def latest_offer(offers: Iterable[Offer]) -> Offer:
    """`--model` counts as removed only when no worker has it."""
    return max(offers, key=lambda offer: (offer.model is not None, offer.at_ns))


def newest_choice(bus: Bus, known: Choice | None) -> Choice | None:
    """`known` goes on the bus if that has lost the choice, or holds an older or a damaged one."""
    try:
        shared = Choice.model_validate_json(bus.setting(SETTING) or b"")
    except ValidationError:
        shared = None
    if known and (shared is None or shared.changed_ns < known.changed_ns):
        bus.set_setting(SETTING, known.model_dump_json().encode())
        return known
    return shared
