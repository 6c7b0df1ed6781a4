"""`last.ckpt`: keeping it recent, writing it when a run fails, and finding it again."""

import time
from itertools import count
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lightning_grpo import files
from lightning_grpo.log import log

WORK_FOR_A_SAVE = 50  # times as long as the last one took, so that saving costs 2% of a run
LONGEST_GAP = 1800.0  # seconds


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


def find_last(trainer: L.Trainer) -> Path | None:
    """Each run logs into a new folder, and Lightning would look only there. This looks into those beside it too."""
    folders, logger = [], trainer.loggers[0] if trainer.loggers else None
    for callback in checkpointers(trainer):
        if callback.dirpath is not None:
            folders.append(Path(callback.dirpath))
        elif logger is None:
            folders.append(Path(trainer.default_root_dir, "checkpoints"))
        else:
            folders += Path(logger.save_dir or trainer.default_root_dir, str(logger.name)).glob("*/checkpoints")
    for folder in folders if trainer.is_global_zero else ():
        files.recover(folder / "last.ckpt")
    found = [path for folder in folders for path in folder.glob("last*.ckpt") if path.exists()]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


class RecentCheckpoint(Checkpoint):
    """The command adds it. `StepBoundary` sees it, and then also saves when the run fails."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.saved_step, self._seen, self._due = trainer.global_step, trainer.global_step, 0.0
        self._is_needed = not any(one.save_last and one.monitor is None for one in checkpointers(trainer))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        stepped, self._seen = trainer.global_step > self._seen, trainer.global_step
        # A run resumed from its last step ends at once, so that is saved only after its validation and its export.
        if stepped and trainer.global_step != trainer.max_steps and not trainer.is_last_batch:
            self._save_if_due(trainer, pl_module)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.global_step != trainer.max_steps and trainer.current_epoch + 1 != trainer.max_epochs:
            self._save_if_due(trainer, pl_module)

    def _save_if_due(self, trainer: L.Trainer, module: Any) -> None:
        if module.ranks.most(time.monotonic() >= self._due):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._save(trainer)
        for callback in checkpointers(trainer)[:1] if trainer.is_global_zero and self._is_needed else ():
            log.info("The last checkpoint is %s.", callback.last_model_path)

    def _save(self, trainer: L.Trainer) -> None:
        if self._is_needed and trainer.global_step != self.saved_step:
            start = time.monotonic()
            save_last(trainer)
            took, self.saved_step = time.monotonic() - start, trainer.global_step
            self._due = start + took + min(WORK_FOR_A_SAVE * took, LONGEST_GAP)


def keeps_recent(trainer: Any) -> bool:
    return any(isinstance(callback, RecentCheckpoint) for callback in trainer.callbacks) and bool(
        checkpointers(trainer)
    )
