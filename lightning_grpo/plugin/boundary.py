"""One rule: a checkpoint is always of a whole step, whenever and for whatever reason it is written."""

import copy
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.log import log
from lightning_grpo.plugin.last_checkpoint import checkpointers, recent_of, save_last
from lightning_grpo.plugin.signals import Signals


def exception_savers(trainer: L.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in checkpointers(trainer) if callback.save_on_exception]


class StepBoundary(L.Callback):
    """Remembers where the last whole step ended, and puts that place in any checkpoint from inside the next one.

    Until the optimizer steps, the weights are still those of that place.
    """

    def __init__(self, trainer: Any) -> None:
        """Joins the Trainer as its first callback: the others may fail in a hook, or save from it."""
        self.signals = Signals(trainer)
        self._data = trainer.datamodule
        self._inside = False  # a step has begun
        self.moving = False  # it has begun to move the weights
        self._has_stepped = False
        self._muted: list[ModelCheckpoint] = []
        for earlier in (one for one in trainer.callbacks if isinstance(one, StepBoundary)):
            for callback in earlier._muted:
                callback.save_on_exception = True
        trainer.callbacks = [self, *(one for one in trainer.callbacks if not isinstance(one, StepBoundary))]
        self._mark(trainer)

    def _mark(self, trainer: L.Trainer) -> None:
        self._place = {"epoch": trainer.current_epoch, "fit_loop": trainer.fit_loop.state_dict()}
        self._position = None if self._data is None else copy.deepcopy(self._data.state_dict())

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint:
            self._place = {"epoch": checkpoint["epoch"], "fit_loop": copy.deepcopy(checkpoint["loops"]["fit_loop"])}
            self._position = None if self._data is None else copy.deepcopy(self._data.state_dict())

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self.signals.listen()
        pl_module.resume()

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.signals.listen()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._inside = True
        # Resumed from an epoch's last batch, Lightning does not count the next as begun, and may later repeat it.
        for epochs in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
            epochs.ready = epochs.started = epochs.processed + 1  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.moving:
            self._mark(trainer)
            self._has_stepped = True
            self._inside = self.moving = self.signals.updating = False

    def rewind(self, trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
        if self.moving:
            raise RuntimeError(f"No checkpoint can be saved while a step moves the weights. {self._earlier(trainer)}")
        recent = recent_of(trainer)  # after a stop in mid-epoch, Lightning's own place counts that epoch as done
        if (self._inside or self.signals.acting or (recent and recent.is_saving)) and trainer.state.fn == "fit":
            checkpoint["epoch"] = self._place["epoch"]
            checkpoint["loops"]["fit_loop"] = self._place["fit_loop"]
            if self._position:
                checkpoint[type(self._data).__qualname__] = self._position

    def _earlier(self, trainer: L.Trainer) -> str:
        paths = [callback.last_model_path or callback.best_model_path for callback in checkpointers(trainer)]
        path = next(filter(None, [*paths, trainer.ckpt_path]), None)
        return f"Resume from {path}." if path else "There is no earlier checkpoint."

    def on_exception(self, trainer: L.Trainer, pl_module: Any, exception: BaseException) -> None:
        self._inside = True
        try:
            if self.moving:
                self._muted = exception_savers(trainer)
                for callback in self._muted:
                    callback.save_on_exception = False
                log.error(note := f"A step had begun to move the weights, so none are saved. {self._earlier(trainer)}")
                exception.add_note(note)
            elif trainer.state.fn == "fit":
                if isinstance(self._data, PromptDataModule) and self._position:
                    self._data.load_state_dict(self._position)  # for a later fit in this process
                if isinstance(exception, SIGTERMException):
                    self._save_last(trainer, "Stopped by SIGTERM.")
                elif self._can_save_after(trainer, exception):
                    self._save_last(trainer, "The run stops early.")
                if exception_savers(trainer):
                    pl_module.settle()  # they save after the threads have ended
        finally:
            pl_module.release()

    def _can_save_after(self, trainer: L.Trainer, exception: BaseException) -> bool:
        """Saving is a collective, so a rank that fails alone cannot."""
        together = trainer.world_size == 1 or vars(exception).get("on_all_ranks", False)
        return recent_of(trainer) is not None and self._has_stepped and together

    def _save_last(self, trainer: L.Trainer, why: str) -> None:
        try:
            path = save_last(trainer)
        except OSError as error:  # which must not hide the first one
            log.error("%s No checkpoint could be written: %s. %s", why, error, self._earlier(trainer))
            return
        if path and trainer.is_global_zero:
            log.warning("%s Step %d is in %s.", why, trainer.global_step, path)
