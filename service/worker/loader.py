"""The model that a scoring worker should use now. New ones are loaded in a thread of their own."""

from __future__ import annotations

import math
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from oddflow.errors import ModelError
from oddflow.models import engines
from oddflow.models.folder import STARTER
from oddflow.models.model import Model
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.archive import Parcel
from oddflow.service.bus.choice import (
    Choice,
    Named,
    Offer,
    later_than,
    latest_offer,
    newest_choice,
)
from oddflow.service.bus.refusals import Refusals
from oddflow.service.bus.registry import Catalogue
from oddflow.service.bus.workers import Stock, WorkerStatus, ready_workers
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import log, repeating
from oddflow.service.worker.watch import FolderWatch

LOOK_SECONDS = 0.5
# A new worker that finds no model on the bus gives a gateway this long to put its own there.
GATEWAY_SECONDS = 2.0
TRY_AGAIN_SECONDS = 60.0
STARTER_ADVICE = (
    "There is no model of this network yet, so flows are ranked but raise no alerts. One is "
    "learned from a tap (--interface, --follow or --live), or give --model from `oddflow train`."
)


class ModelSupply:
    """`models` has the one to use, then perhaps an earlier one for batches that were cut for it."""

    def __init__(
        self, bus: Bus, metrics: Metrics, folder: Path | None, device: str, onnx_on_cuda: bool
    ) -> None:
        self._bus = bus
        self._device = engines.choose_device(device)
        self._onnx_on_cuda = onnx_on_cuda
        self._catalogue = Catalogue(bus)
        self._refusals = Refusals(metrics)
        self._watch = FolderWatch(folder) if folder else None
        self._choice: Choice | None = None
        self._reached_at = math.inf  # when the bus first answered
        self._unfit_choice: int | None = None
        self._try_again_at = 0.0
        self._fresh: Parcel | None = None  # from the folder, and not yet dealt with
        self._parcels: tuple[Parcel, ...] = ()
        self.models: tuple[Model, ...] = ()
        self.ready = False  # False while the model in hand may not be the one that was chosen
        # Capturing a CUDA graph takes a stream from a pool that the model in use draws on too, and
        # allows no waiting on it. So on a GPU, loading and scoring take turns.
        self.turn: AbstractContextManager[object] = (
            threading.Lock() if self._device == "cuda" else nullcontext()
        )
        self._load_first(folder)
        with suppress(UnavailableError):
            self._step()

    def running(self) -> AbstractContextManager[None]:
        return repeating("looking for a new model", self._step, LOOK_SECONDS)

    def stock(self) -> Stock:
        return Stock(
            offer=self._offer,
            models=[parcel.card.id for parcel in self._parcels],
            refused=self._refusals.reasons,
            unfit_choice=self._unfit_choice,
        )

    def _load_first(self, folder: Path | None) -> None:
        """The chosen model, or else the one before it, or else this worker's own."""
        with suppress(UnavailableError):
            self._read_choice()
        known = (self._choice or Choice()).offer
        self._offer, self._own, fault = known, None, None
        try:
            self._own = Parcel.read(folder or STARTER)
            self._offer = self._offer_of(self._own)
        except ModelError as error:
            # A folder that has served before was damaged since. Any other is a mistake.
            if not self._watch or known.folder != str(self._watch.path):
                raise
            self._refusals.add(fault := error)
        with suppress(UnavailableError):
            wanted = self._wanted(self._offer, ready_workers(self._bus))
            for model in wanted.models if wanted.current else []:
                if self._own and model.id == self._own.card.id:
                    break
                if self._try(model.id):
                    return
        if self._own is None:
            raise ModelError(str(fault))
        self._use(self._own, self._build(self._own))

    def _step(self) -> None:
        self._read_choice()
        workers = ready_workers(self._bus)
        self._catalogue.keep(self._parcels)
        self._follow_folder(workers)
        wanted = self._wanted(self._offer, workers)
        usual = self._own or self._parcels[0]
        model = wanted.current.id if wanted.current else usual.card.id
        if model != self._parcels[0].card.id and self._try(model):
            self._refusals.clear()
        settled = self._choice is not None and model == self._parcels[0].card.id
        if not self.ready and (settled or time.monotonic() - self._reached_at > GATEWAY_SECONDS):
            self._catalogue.keep(self._parcels)
            self.ready = True
            self._say_ready()
        needed = [model for worker in workers for model in worker.stock.models]
        chosen = [model.id for model in (self._choice or wanted).models]
        self._catalogue.sweep([*needed, *chosen, *self.stock().models])

    def _read_choice(self) -> None:
        choice = newest_choice(self._bus, self._choice)
        self._reached_at = min(self._reached_at, time.monotonic())
        if choice != self._choice:
            self._choice, self._try_again_at = choice, 0.0

    def _wanted(self, offer: Offer, workers: list[WorkerStatus]) -> Choice:
        """Another worker's offer counts once a gateway has acted on it."""
        choice = self._choice or Choice()
        if offer.model or not latest_offer([offer, *(w.stock.offer for w in workers)]).model:
            return choice.after(offer)
        return choice

    def _offer_of(self, own: Parcel) -> Offer:
        now = later_than((self._choice or Choice()).offer.at_ns)
        if self._watch is None:
            return Offer(at_ns=now)
        model = Named(id=own.card.id, source="given")
        return Offer(model=model, folder=str(self._watch.path), at_ns=now)

    def _follow_folder(self, workers: list[WorkerStatus]) -> None:
        """A model is offered to the others only when it has run here."""
        if self._watch is None:
            return
        try:
            self._fresh = fresh = self._watch.changed() or self._fresh
            if fresh is None:
                return
            if (offer := self._offer_of(fresh)).model != self._offer.model:
                chosen = self._wanted(offer, workers).current
                if chosen and chosen.id == fresh.card.id != self._parcels[0].card.id:
                    self._use(fresh, self._build(fresh))
                self._offer = offer
            self._own = fresh
            self._refusals.clear()
        except ModelError as error:
            self._refusals.add(error)
        self._fresh = None

    def _try(self, model: str) -> bool:
        """False if the model is not to be had now, or is refused."""
        if time.monotonic() < self._try_again_at and self.models:
            return False
        parcel = None
        try:
            own = self._own and self._own.card.id == model
            if parcel := self._own if own else self._catalogue.fetch(model):
                self._use(parcel, self._build(parcel))
        except ModelError as error:
            self._refusals.add(error)
            if parcel:  # it is whole, so another copy would do no better
                self._unfit_choice = (self._choice or Choice()).changed_ns
                self._try_again_at = time.monotonic() + TRY_AGAIN_SECONDS
            return False
        return parcel is not None

    def _build(self, parcel: Parcel) -> Model:
        contents = parcel.contents
        try:
            with self.turn:
                built = engines.build(
                    contents.networks, contents.neighbours, self._device, self._onnx_on_cuda
                )
                model = Model(parcel.card, contents, self._device, built)
                model.warm_up()
        except Exception as error:  # every engine has errors of its own
            raise ModelError(f"model {parcel.card.id} does not run: {error}") from error
        return model

    def _use(self, parcel: Parcel, model: Model) -> None:
        if not self.ready:
            self._parcels, self.models = (parcel,), (model,)
            return
        self._catalogue.keep([parcel])  # before the findings that will name it
        held = zip(self._parcels, self.models, strict=True)
        narrower = [pair for pair in held if pair[0].card.snap_bytes < parcel.card.snap_bytes]
        self._parcels, self.models = zip((parcel, model), *narrower[:1], strict=True)
        self._say_ready()

    def _say_ready(self) -> None:
        card = self._parcels[0].card
        log.info("model %s is ready on %s", card.id, self._device)
        if not card.calibrated:
            log.info(STARTER_ADVICE)
        if self._watch and self._own and self._own.card.id != card.id:
            log.info("it was chosen later than model %s in --model", self._own.card.id)
