"""One call of the Trainer, for either module. Its rule: a checkpoint is always of a whole step."""

import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_grpo.log import log
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.plugin import loops
from lightning_grpo.plugin.last_checkpoint import keeper_of_last, save_last
from lightning_grpo.plugin.optimization import Optimization
from lightning_grpo.plugin.ownership import Locks
from lightning_grpo.plugin.sizing import SizedRun, Sizing
from lightning_grpo.reporting.results import Results
from lightning_grpo.update.updater import Updater

TERMINATED = 128 + signal.SIGTERM  # the exit code
NOT_STARTED = "The run has not started. A subclass that overrides a hook must call super()'s too."


class Signals:
    """Acts on SIGTERM, Ctrl-C and SLURM's signal as soon as it can, but never in the middle of an update.

    It stands in front of Lightning's handlers, and calls them later. Lightning puts the first ones back at the end.
    """

    def __init__(self, trainer: L.Trainer) -> None:
        self.trainer = trainer
        self.ranks = loops.ranks_of(trainer)
        self.is_updating = False  # then Ctrl-C waits too
        self.is_acting = False
        self.is_listening = False  # from when the run's state is whole
        self._handlers: dict[int, Any] = {}
        self._waiting: set[int] = set()
        self._acts_at_once = False

    def listen(self) -> None:
        self.is_listening = True
        if self.trainer.received_sigterm:
            self._waiting.add(signal.SIGTERM)
        cluster = self.trainer._accelerator_connector.cluster_environment
        requeue = [cluster.requeue_signal] if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else []
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, *requeue)):
                if number not in self._handlers and callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (not self.is_updating or number in self._waiting):
            self._handlers[number](number, frame)
            return
        self._waiting.add(number)
        if self._acts_at_once and not self.is_acting:
            self.act()
        elif number == signal.SIGINT:
            log.warning("The run stops when this update is whole. To give it up, press Ctrl-C again.")

    def act(self) -> None:
        """Acts on the signals that any rank has had. All ranks must call it."""
        numbers = set().union(*self.ranks.gather(set(self._waiting)))
        self._waiting -= numbers
        with shadow(self, is_acting=True):
            for number in sorted(numbers & self._handlers.keys()):
                self._handlers[number](number, None)
        if signal.SIGTERM in numbers:
            raise SIGTERMException(TERMINATED)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Around long work that changes or swaps no weight. Several ranks must agree, so they act at its ends."""
        with shadow(self, _acts_at_once=self.ranks.size == 1):
            self.act()
            yield
        self.act()


def exception_savers(trainer: L.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in loops.checkpointers(trainer) if callback.save_on_exception]


class TrainerCall(L.Callback):
    """The module makes one in `setup`. It is the first callback, since the others may fail or save in a hook.

    It remembers where the last whole step ended, and puts that place in any checkpoint from inside the next one.
    Until the optimizer steps, the weights are still those of that place.
    """

    def __init__(self, trainer: L.Trainer, results: Results) -> None:
        self.trainer = trainer
        self.results = results
        self.signals = Signals(trainer)
        self.is_moving_weights = False
        self._data = loops.data_module(trainer)
        self._is_inside_step = False
        self._has_stepped = False
        self._muted: list[ModelCheckpoint] = []
        self._locks = Locks()
        self._sized: SizedRun | None = None
        self._mark(trainer.current_epoch, trainer.fit_loop.state_dict())

    def attach(self, optimization: Optimization) -> None:
        self._optimization = optimization
        callbacks = loops.all_callbacks(self.trainer)
        for earlier in loops.callbacks_of(self.trainer, TrainerCall):
            for callback in earlier._muted:
                callback.save_on_exception = True
            callbacks.remove(earlier)
        callbacks.insert(0, self)
        for name in sorted({str(callback.dirpath) for callback in loops.checkpointers(self.trainer)}):
            if loops.is_fitting(self.trainer) and "://" not in name:
                self._locks.take(self.signals.ranks, Path(name), "checkpoints", "default_root_dir or dirpath")

    @property
    def has_started(self) -> bool:
        return self._sized is not None

    @property
    def updater(self) -> Updater:
        assert self._sized is not None, NOT_STARTED
        return self._sized.updater

    @property
    def sizing(self) -> Sizing:
        return loops.callbacks_of(self.trainer, Sizing)[0]

    def tune(self, sized: SizedRun) -> None:
        self._sized = sized
        self.sizing.tune(sized)

    def close(self) -> None:
        """Frees what the run holds outside the model."""
        self._locks.release()

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint:
            self._mark(checkpoint["epoch"], copy.deepcopy(checkpoint["loops"]["fit_loop"]))

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """By now any checkpoint is loaded. Under FSDP2 that happens only after the start-up checks."""
        if self._sized is None:
            raise RuntimeError(NOT_STARTED)
        self.signals.listen()
        self._optimization.resume(trainer.global_step)
        if self.sizing.saved:
            self.sizing.tune(self._sized)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._is_inside_step = True
        loops.count_epoch_as_begun(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.is_moving_weights:
            self._mark(trainer.current_epoch, trainer.fit_loop.state_dict())
            self._has_stepped = True
            self._is_inside_step = self.is_moving_weights = self.signals.is_updating = False

    def _mark(self, epoch: int, fit_loop: dict[str, Any]) -> None:
        self._epoch = epoch
        self._fit_loop = fit_loop
        self._data_position = None if self._data is None else copy.deepcopy(self._data.state_dict())

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        """Makes a checkpoint that is being written point to the end of the last whole step."""
        if self.is_moving_weights:
            raise RuntimeError(f"No checkpoint can be saved while a step moves the weights. {self._earlier()}")
        keeper = keeper_of_last(self.trainer)
        # After a stop in mid-epoch, Lightning's own place counts that epoch as done.
        is_out_of_turn = self.signals.is_acting or (keeper is not None and keeper.is_saving)
        if (self._is_inside_step or is_out_of_turn) and loops.is_fitting(self.trainer):
            checkpoint["epoch"] = self._epoch
            checkpoint["loops"]["fit_loop"] = self._fit_loop
            if self._data_position:
                checkpoint[type(self._data).__qualname__] = self._data_position

    def _earlier(self) -> str:
        paths = [one.last_model_path or one.best_model_path for one in loops.checkpointers(self.trainer)]
        path = next(filter(None, [*paths, self.trainer.ckpt_path]), None)
        return f"Resume from {path}." if path else "There is no earlier checkpoint."

    def _save_last(self, why: str) -> None:
        try:
            path = save_last(self.trainer)
        except OSError as error:  # which must not hide the first one
            log.error("%s No checkpoint could be written: %s. %s", why, error, self._earlier())
            return
        if path and self.trainer.is_global_zero:
            log.warning("%s Step %d is in %s.", why, self.trainer.global_step, path)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Lightning calls no `teardown` after one. Its own savers come after this."""
        if isinstance(exception, SIGTERMException):
            exception.code = TERMINATED  # Lightning's own has none, which a scheduler reads as success
        try:
            self._save_what_is_whole(exception)
        finally:
            self.close()

    def _save_what_is_whole(self, exception: BaseException) -> None:
        self._is_inside_step = True
        if self.is_moving_weights:
            self._muted = exception_savers(self.trainer)
            for callback in self._muted:
                callback.save_on_exception = False
            note = f"A step had begun to move the weights, so none are saved. {self._earlier()}"
            log.error(note)
            exception.add_note(note)
        elif loops.is_fitting(self.trainer):
            if (data := loops.prompt_data(self.trainer)) is not None and self._data_position:
                data.load_state_dict(self._data_position)  # for a later fit in this process
            # Saving is a collective, so a rank that fails alone cannot.
            all_ranks_fail = self.trainer.world_size == 1 or vars(exception).get("on_all_ranks", False)
            if isinstance(exception, SIGTERMException) and self.signals.is_listening:
                self._save_last("Stopped by SIGTERM.")
            elif keeper_of_last(self.trainer) is not None and self._has_stepped and all_ranks_fail:
                self._save_last("The run stops early.")
