"""`last.ckpt`: keeping it recent, writing it when a run fails, and finding it again."""

import os
import time
from itertools import count
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_grpo import files
from lightning_grpo.log import log
from lightning_grpo.ops.shadow import shadow

WORK_FOR_A_SAVE = 50  # times as long as the last one took, so that saving costs 2% of a run
LONGEST_GAP = 1800.0  # seconds
_VALIDATION_DUE = "lightning_grpo_validation_due"


def checkpointers(trainer: L.Trainer) -> list[ModelCheckpoint]:
    """Those that follow the run come before those that keep its best step."""
    found = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return sorted(found, key=lambda callback: callback.monitor is not None)


def save_last(trainer: L.Trainer) -> str | None:
    """Into the first `ModelCheckpoint`'s folder, under its name for that. Another run's file there is left alone."""
    for callback in checkpointers(trainer)[:1]:
        names = (callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, n or None) for n in count())
        callback.last_model_path = callback.last_model_path or next(
            name for name in names if not callback.file_exists(name, trainer)
        )
        trainer.save_checkpoint(callback.last_model_path, weights_only=False)
        return callback.last_model_path
    return None


def _folders(trainer: L.Trainer, callback: ModelCheckpoint) -> list[Path]:
    """Where it may have saved in an earlier run of this job."""
    logger, root = trainer.loggers[0] if trainer.loggers else None, Path(trainer.default_root_dir)
    if callback.dirpath is None and (logger is None or logger.version is None):  # W&B would make up a new name
        callback.dirpath = os.path.realpath(root / "checkpoints") if "://" not in trainer.default_root_dir else None
    if callback.dirpath is not None or logger is None:
        return [Path(callback.dirpath or "")]
    runs = Path(logger.save_dir or root, str(logger.name))
    # A numbered run logs into a new folder each time, and Lightning would look only there.
    return (
        list(runs.glob("version_*/checkpoints"))
        if isinstance(logger.version, int)
        else [runs / str(logger.version) / "checkpoints"]
    )


def find_last(trainer: L.Trainer) -> Path | None:
    folders = [folder for callback in checkpointers(trainer) for folder in _folders(trainer, callback)]
    for folder in folders if trainer.is_global_zero else ():
        files.recover(folder / "last.ckpt")
    found = [path for folder in folders for path in folder.glob("last*.ckpt") if path.exists()]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


class RecentCheckpoint(L.Callback):
    """The command puts it before the user's callbacks. `StepBoundary` sees it, and then also saves when the run fails.

    A resume finishes what its step left undone: the validation, and after the last step the export.
    """

    def __init__(self) -> None:
        self.is_saving = False
        self._validation_due = False
        self._max_steps: int | None = None

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._validation_due:
            checkpoint[_VALIDATION_DUE] = True

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._validation_due = checkpoint.get(_VALIDATION_DUE, False)
        if checkpoint["global_step"] == trainer.max_steps:  # Lightning would call no hook of training at all
            self._max_steps, trainer.fit_loop.epoch_loop.max_steps = trainer.max_steps, trainer.max_steps + 1

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        loop = trainer.fit_loop.epoch_loop
        loop.max_steps = self._max_steps or loop.max_steps
        self._saved_step, self._due = trainer.global_step, 0.0
        periodic = (
            one._every_n_train_steps or one._train_time_interval
            for one in checkpointers(trainer)
            if one.save_last and one.monitor is None
        )
        self._is_needed = not any(periodic)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._validation_due = trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._validation_due = False

    def catch_up(self, trainer: L.Trainer) -> None:
        """Once every callback has heard that training starts."""
        if self._validation_due:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training, self._validation_due, self._saved_step = True, False, -1

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        """By now the last step has been validated, too."""
        if (
            self._is_needed
            and trainer.global_step != self._saved_step
            and pl_module.ranks.most(time.monotonic() >= self._due)
        ):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step != self._saved_step and (path := self._save(trainer)) and trainer.is_global_zero:
            log.info("The last checkpoint is %s.", path)

    def _save(self, trainer: L.Trainer) -> str | None:
        start = time.monotonic()
        with shadow(self, is_saving=True):
            path = save_last(trainer)
        took, self._saved_step = time.monotonic() - start, trainer.global_step
        self._due = start + took + min(WORK_FOR_A_SAVE * took, LONGEST_GAP)
        return path


def recent_of(trainer: Any) -> RecentCheckpoint | None:
    """None also where checkpoints are off."""
    found = (callback for callback in trainer.callbacks if isinstance(callback, RecentCheckpoint))
    return next(found, None) if checkpointers(trainer) else None
