"""`last.ckpt`: keeping it recent, and writing it when a run fails or ends."""

import time
from collections.abc import Mapping
from itertools import count
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_grpo.log import log
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.plugin import loops
from lightning_grpo.plugin.loops import checkpointers

WORK_FOR_A_SAVE = 50  # times as long as the last one took, so that saving costs 2% of a run
LONGEST_GAP = 1800.0  # seconds


def save_last(trainer: L.Trainer) -> str | None:
    """Writes `last.ckpt` into the first `ModelCheckpoint`'s folder. Another run's file there is left alone."""
    for callback in checkpointers(trainer)[:1]:
        names = (callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, n or None) for n in count())
        unused = (name for name in names if not callback.file_exists(name, trainer))
        callback.last_model_path = callback.last_model_path or next(unused)
        trainer.save_checkpoint(callback.last_model_path, weights_only=False)
        return callback.last_model_path
    return None


def stopped_early(trainer: L.Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Whether one of this run's `EarlyStopping` callbacks had ended the checkpoint's."""
    states = checkpoint.get("callbacks", {})
    return any(states.get(one.state_key, {}).get("stopping_reason") for one in trainer.early_stopping_callbacks)


class RecentCheckpoint(L.Callback):
    """`make_trainer` puts it before the user's callbacks. `TrainerCall` then also saves when the run fails.

    It validates the last step. A resume finishes what its step left undone: the validation, and the export.
    Each checkpoint holds `record`. With `resumes_last`, a run that had stopped early takes no further step.
    """

    def __init__(self, record: dict[str, Any], resumes_last: bool) -> None:
        self.record = {"validation_due": False} | record
        self.resumes_last = resumes_last
        self.is_saving = False
        self._had_stopped = False
        self._users_limits: tuple[int, int | None] | None = None  # while Lightning sees wider ones

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._had_stopped = self.resumes_last and stopped_early(trainer, checkpoint)
        steps, epochs = self._users_limits = trainer.max_steps, trainer.max_epochs
        # At its limit, Lightning would call no hook of training.
        if 0 <= steps <= checkpoint["global_step"]:
            steps = checkpoint["global_step"] + 1
        if epochs is not None and 0 <= epochs <= checkpoint["epoch"] + 1:
            epochs = checkpoint["epoch"] + 2
        loops.set_limits(trainer, steps, epochs)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._users_limits is not None:
            loops.set_limits(trainer, *self._users_limits)
        trainer.should_stop |= self._had_stopped
        self._saved_step = trainer.global_step
        self._next_save_time = 0.0
        self._is_needed = not any(map(_saves_last_periodically, checkpointers(trainer)))

    def catch_up(self, trainer: L.Trainer) -> None:
        """Runs a validation that the checkpoint's step left undone, once every callback knows that training starts."""
        if self.record["validation_due"]:
            self._validate(trainer)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """Saves the last step if it is time to. By now that step has been validated, too."""
        if self._is_needed and trainer.global_step != self._saved_step:
            is_time = loops.ranks_of(trainer).most(time.monotonic() >= self._next_save_time)
            if is_time:
                self._save(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.record["validation_due"] = loops.is_validation_due(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.record["validation_due"] = False

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        latest = pl_module.latest_results.validation
        if trainer.enable_validation and (latest is None or latest.step != trainer.global_step):
            self._validate(trainer)
        if trainer.global_step != self._saved_step:
            path = self._save(trainer)
            if path and trainer.is_global_zero:
                log.info("The last checkpoint is %s.", path)

    def _validate(self, trainer: L.Trainer) -> None:
        loops.validate_now(trainer)
        self.record["validation_due"] = False
        self._saved_step = -1

    def _save(self, trainer: L.Trainer) -> str | None:
        start = time.monotonic()
        with shadow(self, is_saving=True):
            path = save_last(trainer)
        took = time.monotonic() - start
        self._saved_step = trainer.global_step
        self._next_save_time = start + took + min(WORK_FOR_A_SAVE * took, LONGEST_GAP)
        return path


def _saves_last_periodically(callback: ModelCheckpoint) -> bool:
    is_periodic = callback._every_n_train_steps or callback._train_time_interval
    return bool(callback.save_last and callback.monitor is None and is_periodic)


def keeper_of_last(trainer: L.Trainer) -> RecentCheckpoint | None:
    """The Trainer's `RecentCheckpoint`. None if it has none, or if checkpoints are off."""
    found = loops.callbacks_of(trainer, RecentCheckpoint)
    return found[0] if found and checkpointers(trainer) else None
