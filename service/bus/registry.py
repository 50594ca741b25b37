"""The models that are in use, as any role can get them from the bus.

A list names the models that the bus holds. Whoever has a model in use puts it back when the list
lacks it, which mends an emptied Redis, a damaged copy and a race between two writers alike.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Collection, Iterable

from oddflow.errors import ModelError
from oddflow.models.folder import Contents
from oddflow.service.bus import Bus
from oddflow.service.bus.archive import Parcel
from oddflow.service.bus.choice import ID_PATTERN

LIST = "models"
REMEMBERED_MODELS = 4
ASK_AGAIN_SECONDS = 1.0


class Catalogue:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._answers: dict[str, tuple[Contents | None, float]] = {}  # with when they were given
        self._unneeded_since: dict[str, float] = {}

    def contents(self, model: str) -> Contents | None:
        """By ID; cached, and cheap to call often. None if the bus does not have the model."""
        contents, asked_at = self._answers.get(model, (None, -ASK_AGAIN_SECONDS))
        if contents is None and time.monotonic() - asked_at >= ASK_AGAIN_SECONDS:
            try:
                parcel = self.fetch(model)
            except ModelError:
                parcel = None
            contents = parcel.contents if parcel else None
            with self._lock:
                self._answers[model] = contents, time.monotonic()
                if len(self._answers) > REMEMBERED_MODELS:
                    del self._answers[next(iter(self._answers))]
        return contents

    def fetch(self, model: str) -> Parcel | None:
        """A damaged copy raises ModelError, and is deleted so that a good one takes its place."""
        if not re.fullmatch(ID_PATTERN, model):
            return None
        if (data := self._bus.setting(_setting(model))) is None:
            self._delist(model)
            return None
        name = f"the bus's copy of model {model}"
        try:
            parcel = Parcel.open(data, name)
            if parcel.card.id != model:
                raise ModelError(f"{name} is another model")
        except ModelError:
            self._delete(model)
            raise
        return parcel

    def keep(self, parcels: Iterable[Parcel]) -> None:
        """See that the bus has these. That is one small read while it does."""
        listed = self._listed()
        for parcel in parcels:
            if parcel.card.id not in listed:
                self._bus.set_setting(_setting(parcel.card.id), parcel.data)
                self._list(self._listed() | {parcel.card.id})

    def sweep(self, needed: Collection[str]) -> None:
        """Delete the others, once a worker that has just put one would have announced it."""
        now = time.monotonic()
        unneeded = self._listed().difference(needed)
        self._unneeded_since = {model: self._unneeded_since.get(model, now) for model in unneeded}
        for model, since in self._unneeded_since.items():
            if now - since > 2 * self._bus.lease:
                self._delete(model)

    def _delete(self, model: str) -> None:
        self._bus.set_setting(_setting(model), None)
        self._delist(model)

    def _delist(self, model: str) -> None:
        if model in (listed := self._listed()):
            self._list(listed - {model})

    def _listed(self) -> set[str]:
        return set((self._bus.setting(LIST) or b"").decode(errors="replace").split())

    def _list(self, models: set[str]) -> None:
        self._bus.set_setting(LIST, " ".join(sorted(models)).encode())


def _setting(model: str) -> str:
    return f"model:{model}"
