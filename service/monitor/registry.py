"""The model registry: the current, previous and candidate models, in the state folder.

The operator's latest act decides which is current. Activating and rolling back are acts. So are
adding `--model`, changing the model in its folder, and removing it from every worker.
"""

from __future__ import annotations

import math
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oddflow.errors import ModelError, OddflowError
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.archive import Archive, Archives
from oddflow.service.bus.control import MODEL_ID_PATTERN, ModelRef, Selection
from oddflow.service.bus.members import WorkerStatus
from oddflow.service.metrics import Metrics, Refusals
from oddflow.service.monitor.learning.training_set import Trial
from oddflow.service.runtime import log
from oddflow.service.state import DamagedError, Json, JsonStore, counting_errors

MANIFEST = "models.json"
REFUSED = "refused"  # the last folder that would not open, kept for a look
# Workers start in any order, so `--model` counts as removed only when none has had it for a while.
# One that ran beside workers without it may just be restarting, and is given longer.
REMOVAL_SECONDS = 15.0
RESTART_SECONDS = 300.0


class ConflictError(OddflowError):
    """The request does not fit the present state."""


class Manifest(Selection, frozen=True):
    activated_ns: int = 0
    candidate: ModelRef | None = None
    trial: Trial | None = None  # of the candidate

    @property
    def roles(self) -> dict[str, ModelRef | None]:
        return {"current": self.current, "previous": self.previous, "candidate": self.candidate}

    def but(self, **changes: Any) -> Manifest:
        return self.model_copy(update=changes)

    def using(self, model: ModelRef | None) -> Manifest:
        if model and self.current and model.id == self.current.id:
            return self
        return self.but(current=model, previous=self.current, activated_ns=time.time_ns())


def _from_version_1(saved: Json) -> Json:
    choice: Json = saved.pop("choice")
    offer = choice["offer"]
    given = [{"id": offer["model"]["id"], "folder": offer["folder"]}] if offer["model"] else []
    return saved | choice | {"activated_ns": choice["changed_ns"], "given": given}


class Registry:
    """One thread at a time may change it.

    A request is stored before it counts, so a full disk refuses it. Any other change counts at
    once, and `save` stores it when it can.
    """

    def __init__(self, folder: Path, shared: Archives, metrics: Metrics) -> None:
        self.folder = folder
        self.manifest = Manifest()
        self.archives: dict[str, Archive] = {}  # by ID; has every model of the manifest
        self.refusals = Refusals(metrics)
        self._shared = shared
        self._store = JsonStore(
            folder / MANIFEST, Manifest, metrics, "models", {1: _from_version_1}
        )
        self._counting_errors = counting_errors(metrics, "models")
        self._saved = self.manifest
        self._unwritten: set[str] = set()
        self._beside_given: set[str] = set()  # the workers when one last had `--model`
        self._without_given_since = math.inf

    @property
    def current(self) -> Archive | None:
        return self.archives.get(model.id) if (model := self.manifest.current) else None

    def load(self) -> None:
        """A damaged model is taken from the bus, or else given up."""
        try:
            manifest = self._store.load()
        except DamagedError as error:
            log.warning("%s; going by the links beside it", error)
            manifest = None
        self._saved = manifest or Manifest()
        manifest = manifest or self._from_links()
        lost = {
            role for role, model in manifest.roles.items() if model and not self._open(model.id)
        }
        manifest = manifest.but(**dict.fromkeys(lost))
        if "current" in lost:  # a worker that still has a model in its folder gives it anew
            manifest = manifest.but(current=manifest.previous, previous=None, given=())
        self.manifest = manifest

    def adopt(self, selection: Selection) -> None:
        """After a takeover, go on with the models that the workers use."""
        if selection.current and self._fetch(selection.current.id):
            previous = selection.previous
            self.manifest = self.manifest.using(selection.current).but(
                previous=previous if previous and self._fetch(previous.id) else None,
                given=selection.given,
            )

    def follow(self, workers: Sequence[WorkerStatus]) -> None:
        """Act on the workers' `--model`, and take back a model that none of them can run."""
        given = list(dict.fromkeys(w.loader.given for w in workers if w.loader.given))
        if given or not workers:
            self._without_given_since = math.inf
        if given:
            self._beside_given = {worker.name for worker in workers}
            for model in given:
                if not self.manifest.was_given(model.id) and self._fetch(model.id):
                    self.manifest = self.manifest.but(given=(*self.manifest.given, model))
                    self._choose(self.manifest.using(ModelRef(id=model.id, source="given")))
            known = tuple(model for model in given if self.manifest.was_given(model.id))
            self.manifest = self.manifest.but(given=known)
        elif workers:
            self._without_given_since = min(self._without_given_since, time.monotonic())
            restarting = any(worker.name in self._beside_given for worker in workers)
            patience = RESTART_SECONDS if restarting else REMOVAL_SECONDS
            if time.monotonic() - self._without_given_since > patience:
                self.remove_given()
        previous = self.manifest.previous
        if previous and self.is_unfit(workers) and {w.model for w in workers} == {previous.id}:
            self._choose(self.manifest.using(previous))

    def remove_given(self) -> None:
        """No worker has `--model`. The previous model returns, if it was learned from the tap."""
        manifest, previous = self.manifest, self.manifest.previous
        if manifest.given and manifest.current and manifest.current.source == "given":
            manifest = manifest.using(
                previous if previous and previous.source == "learned" else None
            )
        self._choose(manifest.but(given=()))

    def is_unfit(self, workers: Sequence[WorkerStatus]) -> bool:
        """Whether every worker has tried the current model, and cannot run it."""
        current = self.manifest.current
        return current is not None and {w.loader.unfit for w in workers} == {current.id}

    def add_trained(self, archive: Archive, trial: Trial | None, activate: bool) -> None:
        model = ModelRef(id=archive.card.id, source="learned")
        self._add(archive)
        if activate:
            self._choose(self.manifest.using(model).but(candidate=None, trial=None))
        else:
            self.manifest = self.manifest.but(candidate=model, trial=trial)
            log.info("model %s waits for POST /model/activate", model.id)

    def activate(self, expected: str | None) -> None:
        if model := self._requested("candidate", expected):
            self._choose(self._write(self.manifest.using(model).but(candidate=None, trial=None)))

    def roll_back(self, expected: str | None) -> None:
        if model := self._requested("previous", expected):
            self._choose(self._write(self.manifest.using(model)))

    def save(self) -> None:
        if self.manifest != self._saved or self._unwritten:
            self._write(self.manifest)

    def _requested(self, role: str, expected: str | None) -> ModelRef | None:
        """None if the request has been met already."""
        model, current = self.manifest.roles[role], self.manifest.current
        if model and expected in (None, model.id):
            return model
        if current and current.id == expected:
            return None
        if model is None:
            raise ConflictError(f"there is no {role} model")
        raise ConflictError(f"the {role} model is now {model.id}, and not {expected}")

    def _choose(self, manifest: Manifest) -> None:
        if manifest.current != self.manifest.current:
            self.refusals.clear()
            log.info("the current model is %s", manifest.current.id if manifest.current else "none")
        self.manifest = manifest

    def _write(self, manifest: Manifest) -> Manifest:
        """The folders first, so that the manifest never names one that is not whole."""
        kept = {model.id for model in manifest.roles.values() if model}
        with self._counting_errors:
            for model in self._unwritten & kept:
                self.archives[model].write(self.folder / model)
                self._unwritten.remove(model)
        self._store.save(manifest)
        self._saved = manifest
        self._unwritten.clear()
        self.archives = {model: self.archives[model] for model in kept}
        for role, named in manifest.roles.items():
            self._link(role, named)
        for path in self.folder.iterdir():
            if re.fullmatch(MODEL_ID_PATTERN, path.name) and path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)
        return manifest

    def _link(self, role: str, model: ModelRef | None) -> None:
        link, draft = self.folder / role, self.folder / f".{role}"
        with suppress(OSError):  # not every file system has links, and they are a convenience
            if model is None:
                link.unlink()
            else:
                draft.unlink(missing_ok=True)
                draft.symlink_to(model.id, target_is_directory=True)
                draft.replace(link)

    def _from_links(self) -> Manifest:
        linked = {}
        for role in Manifest().roles:
            with suppress(OSError, ValidationError):
                linked[role] = ModelRef(id=(self.folder / role).readlink().name, source="learned")
        return Manifest().but(**linked)

    def _open(self, model: str) -> bool:
        path = self.folder / model
        try:
            self.archives[model] = Archive.read(path).checked(model, str(path))
        except ModelError as error:
            self.refusals.add(error)
            self.archives.pop(model, None)
            if path.is_dir():
                shutil.rmtree(self.folder / REFUSED, ignore_errors=True)
                path.rename(self.folder / REFUSED)
        with suppress(UnavailableError):
            return self._fetch(model)
        return False

    def _fetch(self, model: str) -> bool:
        try:
            if model not in self.archives and (archive := self._shared.fetch(model)):
                self._add(archive)
        except ModelError as error:
            self.refusals.add(error)
        return model in self.archives

    def _add(self, archive: Archive) -> None:
        self.archives[archive.card.id] = archive
        self._unwritten.add(archive.card.id)
