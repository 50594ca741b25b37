"""The current, previous and candidate models, in the state folder and on the bus."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from oddflow.errors import ModelError
from oddflow.files import replace_file
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.archive import Parcel
from oddflow.service.bus.choice import ID_PATTERN, Choice, Named, latest_offer, newest_choice
from oddflow.service.bus.refusals import Refusals
from oddflow.service.bus.registry import Catalogue
from oddflow.service.bus.workers import WorkerStatus
from oddflow.service.monitor.learning.lesson import Trial
from oddflow.service.runtime import log
from oddflow.settings import SettingsError

FORMAT_VERSION = 1
LEDGER = "models.json"
REFUSED = "refused"  # the last folder that would not open, kept for a look


class Ledger(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    choice: Choice = Choice()
    candidate: Named | None = None
    trial: Trial | None = None  # of the candidate

    @property
    def roles(self) -> dict[str, Named | None]:
        choice = self.choice
        return {"current": choice.current, "previous": choice.previous, "candidate": self.candidate}


class Shelf:
    """One thread at a time may change it. Changes count at once, and are saved when they can be."""

    def __init__(self, folder: Path, bus: Bus, catalogue: Catalogue, refusals: Refusals) -> None:
        self.folder = folder
        self._bus = bus
        self._catalogue = catalogue
        self._refusals = refusals
        self._saved: Ledger | None = None
        self._refused: list[str] = []
        self.ledger = Ledger()
        self.parcels: dict[str, Parcel] = {}  # by ID; has every model of the ledger

    @property
    def current(self) -> Parcel | None:
        model = self.ledger.choice.current
        return self.parcels.get(model.id) if model else None

    def load(self) -> None:
        """Writes nothing. A damaged model is taken from the bus, or else given up."""
        ledger, self._saved, self._refused = self._read_ledger(), None, []
        for model in filter(None, reversed(ledger.roles.values())):
            if self._find(model):
                continue
            if model == ledger.candidate:
                ledger = Ledger(choice=ledger.choice)
            else:
                ledger = ledger.model_copy(update={"choice": ledger.choice.without(model)})
        self.ledger = ledger

    def share(self, workers: Sequence[WorkerStatus] = ()) -> None:
        """Bring the bus and the shelf to the newer of their choices, and heed the workers."""
        self._publish()
        if (newest := newest_choice(self._bus, self.ledger.choice)) != self.ledger.choice:
            self._adopt(newest)
        if workers:
            self._adopt(self.ledger.choice.after(latest_offer(w.stock.offer for w in workers)))
            self._retreat_if_unfit(workers)
            newest_choice(self._bus, self.ledger.choice)

    def is_unfit(self, workers: Sequence[WorkerStatus]) -> bool:
        """Whether every worker has tried the current model, and cannot run it."""
        return {w.stock.unfit_choice for w in workers} == {self.ledger.choice.changed_ns}

    def add_candidate(self, parcel: Parcel, trial: Trial | None) -> None:
        self.parcels[parcel.card.id] = parcel
        model = Named(id=parcel.card.id, source="learned")
        self.ledger = Ledger(choice=self.ledger.choice, candidate=model, trial=trial)

    def activate(self) -> bool:
        if model := self.ledger.candidate:
            self.ledger = Ledger(choice=self.ledger.choice.using(model))
            self._refusals.clear()
            log.info("model %s is activated", model.id)
        return model is not None

    def roll_back(self) -> bool:
        if model := self.ledger.choice.previous:
            self._choose(self.ledger.choice.using(model))
            log.info("rolled back to model %s", model.id)
        return model is not None

    def save(self) -> None:
        """The folders first, so that the ledger never names one that is not whole."""
        if (ledger := self.ledger) == self._saved:
            return
        kept = {model.id for model in ledger.roles.values() if model}
        self.parcels = {model: self.parcels[model] for model in kept}
        self.folder.mkdir(exist_ok=True)
        while self._refused:
            if (damaged := self.folder / self._refused.pop()).is_dir():
                shutil.rmtree(self.folder / REFUSED, ignore_errors=True)
                damaged.rename(self.folder / REFUSED)
        for model, parcel in self.parcels.items():
            try:
                Parcel.read(self.folder / model)
            except ModelError:
                parcel.write(self.folder / model)
        replace_file(self.folder / LEDGER, ledger.model_dump_json(indent=1).encode())
        for role, named in ledger.roles.items():
            self._link(role, named)
        for path in self.folder.iterdir():
            if re.fullmatch(ID_PATTERN, path.name) and path.name not in kept:
                shutil.rmtree(path)
        self._saved = ledger

    def _link(self, role: str, model: Named | None) -> None:
        link, draft = self.folder / role, self.folder / f".{role}"
        with suppress(OSError):  # not every file system has links, and they are a convenience
            if model is None:
                link.unlink()
            else:
                draft.unlink(missing_ok=True)
                draft.symlink_to(model.id, target_is_directory=True)
                draft.replace(link)

    def _publish(self) -> None:
        self._catalogue.keep(self.parcels[model.id] for model in self.ledger.choice.models)

    def _choose(self, choice: Choice) -> None:
        if choice.current != self.ledger.choice.current:
            self._refusals.clear()
        self.ledger = self.ledger.model_copy(update={"choice": choice})

    def _adopt(self, choice: Choice | None) -> None:
        """Only when its current model is in hand."""
        if choice is None or (choice.current and not self._fetch(choice.current)):
            return
        if choice.previous and not self._fetch(choice.previous):
            choice = choice.without(choice.previous)
        self._choose(choice)

    def _retreat_if_unfit(self, workers: Sequence[WorkerStatus]) -> None:
        """If no worker can run the chosen model, say that the one they do run is the current."""
        previous = self.ledger.choice.previous
        if previous and self.is_unfit(workers) and {w.model for w in workers} == {previous.id}:
            self.roll_back()

    def _find(self, model: Named) -> bool:
        path = self.folder / model.id
        try:
            parcel = Parcel.read(path)
            if parcel.card.id != model.id:
                raise ModelError(f"{path} holds another model, {parcel.card.id}")
        except ModelError as error:
            self._refusals.add(error)
            self._refused.append(model.id)
            try:
                return self._fetch(model)
            except UnavailableError:
                return False
        self.parcels[model.id] = parcel
        return True

    def _fetch(self, model: Named) -> bool:
        try:
            if model.id not in self.parcels and (parcel := self._catalogue.fetch(model.id)):
                self.parcels[model.id] = parcel
        except ModelError as error:
            self._refusals.add(error)
        return model.id in self.parcels

    def _read_ledger(self) -> Ledger:
        path = self.folder / LEDGER
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise SettingsError(f"{path} was written by a newer oddflow: upgrade to open it")
            return Ledger.model_validate(saved)
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            log.warning("%s is damaged; going by the links beside it", path)
        current, previous, candidate = map(self._linked, Ledger().roles)
        choice = Choice(changed_ns=int(bool(current)), current=current, previous=previous)
        return Ledger(choice=choice, candidate=candidate)

    def _linked(self, role: str) -> Named | None:
        try:
            return Named(id=(self.folder / role).readlink().name, source="learned")
        except (OSError, ValidationError):
            return None
