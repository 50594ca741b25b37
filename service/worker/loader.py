"""The model that a scoring worker should use now. A new one is loaded in a thread of its own.

A worker follows the control record. The one exception is a model in its `--model` folder that the
monitor has not seen yet: the monitor will make that current, so the worker does not wait for it.
"""

from __future__ import annotations

import math
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from oddflow.errors import ModelError
from oddflow.models import engines
from oddflow.models.devices import choose_device
from oddflow.models.folder import STARTER
from oddflow.models.model import Model
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.archive import Archive, Archives
from oddflow.service.bus.control import ControlReader, GivenModel, Selection
from oddflow.service.bus.members import LoaderStatus
from oddflow.service.metrics import Metrics, Refusals
from oddflow.service.runtime import log, repeating

POLL_SECONDS = 0.5
# A new worker that finds no control record gives the monitor this long to write one.
MONITOR_SECONDS = 2.0
UNFIT_RETRY_SECONDS = 60.0
# A folder that is not whole may be a copy in progress, until it has stood still for this long.
SETTLE_SECONDS = 3.0
STARTER_ADVICE = (
    "There is no model of this network yet, so only blatant attacks raise alerts. One is "
    "learned from a tap (--interface, --follow or --live), or give --model from `oddflow train`."
)


class Loader:
    def __init__(
        self, bus: Bus, metrics: Metrics, folder: Path | None, device: str, onnx_on_cuda: bool
    ) -> None:
        """Loads the first model, and raises ModelError if there is none that runs."""
        self._device = choose_device(device)
        self._onnx_on_cuda = onnx_on_cuda
        self._control = ControlReader(bus)
        self._archives = Archives(bus)
        self._refusals = Refusals(metrics)
        self._folder = ModelFolder(folder) if folder else None
        self._own: Archive | None = None  # from `--model`, or the starter weights
        self._given: GivenModel | None = None
        self._selection = Selection()
        self._unfit: str | None = None
        self._retry_at = 0.0
        self._reached_at = math.inf  # when the bus first answered
        self.ready = False  # False while the model in hand may not be the current one
        # Capturing a CUDA graph takes a stream from a pool that the model in use draws on too, and
        # allows no waiting on it. So on a GPU, loading and scoring take turns.
        self.device_lock: AbstractContextManager[object] = (
            nullcontext() if self._device == "cpu" else threading.Lock()
        )
        with suppress(UnavailableError):
            self._selection = self._control.read().models
        self._archive, self.model = self._load_first()
        with suppress(UnavailableError):
            self._step()

    def running(self) -> AbstractContextManager[None]:
        return repeating("loading models", self._step, POLL_SECONDS)

    def status(self) -> LoaderStatus:
        return LoaderStatus(given=self._given, refused=self._refusals.reasons, unfit=self._unfit)

    def _load_first(self) -> tuple[Archive, Model]:
        """The current model, or else the previous one, or else this worker's own."""
        damage = None
        try:
            self._take_own(Archive.read(self._folder.path if self._folder else STARTER))
        except ModelError as error:
            # A folder that has served before was damaged since. Any other is a mistake.
            path = self._folder and str(self._folder.path)
            self._given = next(
                (each for each in self._selection.given if each.folder == path), None
            )
            if self._given is None:
                raise
            self._refusals.add(damage := error)
        with suppress(UnavailableError):
            for model in self._selection.ids if self._current() else ():
                if loaded := self._load(model):
                    return loaded
        if self._own is None:
            raise ModelError(str(damage))
        return self._own, self._build(self._own)

    def _step(self) -> None:
        control = self._control.read()
        self._selection = control.models
        self._reached_at = min(self._reached_at, time.monotonic())
        self._follow_folder()
        wanted = self._current() or (self._own or self._archive).card.id
        if wanted != self.model.card.id and (loaded := self._load(wanted)):
            self._use(*loaded)
        self._share(self._archive)
        settled = control.claim is not None and wanted == self.model.card.id
        if not self.ready and (settled or time.monotonic() - self._reached_at > MONITOR_SECONDS):
            self.ready = True
            self._log_model()

    def _current(self) -> str | None:
        """The ID in the control record, or None where this worker's own model counts."""
        if self._given and not self._selection.was_given(self._given.id):
            return None
        return self._selection.current.id if self._selection.current else None

    def _follow_folder(self) -> None:
        """A new model is named to the monitor only once it has run here."""
        try:
            if self._folder and (changed := self._folder.changed()):
                if not self._selection.was_given(changed.card.id):
                    self._use(changed, self._build(changed))
                self._take_own(changed)
                self._refusals.clear()
        except ModelError as error:
            self._refusals.add(error)

    def _take_own(self, archive: Archive) -> None:
        self._own = archive
        if self._folder:
            self._given = GivenModel(id=archive.card.id, folder=str(self._folder.path))

    def _load(self, model: str) -> tuple[Archive, Model] | None:
        """None if the model is not to be had now, or is refused."""
        if model == self._unfit and time.monotonic() < self._retry_at:
            return None
        archive = self._own if self._own and self._own.card.id == model else None
        try:
            archive = archive or self._archives.fetch(model)
            return (archive, self._build(archive)) if archive else None
        except ModelError as error:
            self._refusals.add(error)
            if archive:  # it is whole, so another copy would do no better
                self._unfit, self._retry_at = model, time.monotonic() + UNFIT_RETRY_SECONDS
            return None

    def _build(self, archive: Archive) -> Model:
        contents = archive.contents
        try:
            with self.device_lock:
                built = engines.build(
                    contents.networks, contents.neighbours, self._device, self._onnx_on_cuda
                )
                model = Model(archive.card, contents, self._device, built)
                model.warm_up()
        except Exception as error:  # every engine has errors of its own
            raise ModelError(f"model {archive.card.id} does not run: {error}") from error
        return model

    def _use(self, archive: Archive, model: Model) -> None:
        with suppress(UnavailableError):  # then the next step does it
            self._share(archive)  # before any result names it
        self._archive, self.model, self._unfit = archive, model, None
        self._refusals.clear()
        if self.ready:
            self._log_model()

    def _share(self, archive: Archive) -> None:
        """The monitor takes a given model from the bus, and gateways explain flows with it."""
        self._archives.keep([archive], spare=self._selection.ids)

    def _log_model(self) -> None:
        card = self.model.card
        log.info("model %s is ready on %s", card.id, self._device)
        if not card.calibrated and not self._archive.contents.profiles:
            log.info(STARTER_ADVICE)
        if self._given and self._given.id != card.id == self._current():
            log.info("it was chosen later than model %s in --model", self._given.id)


class ModelFolder:
    """Notices when `--model` changes. It polls, which also works on mounted volumes."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # not resolved: it may be a link that is swapped
        self._files = self._list()
        self._changed_at: float | None = None  # None once the change has been dealt with

    def changed(self) -> Archive | None:
        """The folder's model, once after each change. Raises ModelError once if it stays broken."""
        if (files := self._list()) != self._files:
            self._files, self._changed_at = files, time.monotonic()
        if self._changed_at is None:
            return None
        try:
            archive = Archive.read(self.path)
        except ModelError:
            if time.monotonic() - self._changed_at < SETTLE_SECONDS:
                return None
            self._changed_at = None
            raise
        self._changed_at = None
        return archive

    def _list(self) -> dict[str, tuple[int, int, int]] | None:
        try:
            files = {file.name: file.stat() for file in self.path.iterdir() if file.is_file()}
        except OSError:
            return None
        return {name: (file.st_ino, file.st_size, file.st_ctime_ns) for name, file in files.items()}
