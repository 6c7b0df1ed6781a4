"""Writes the trained model for plain transformers or peft."""

import os
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch

from lightning_grpo.errors import require, require_choice, require_counts


class ExportModel(L.Callback):
    """Calls `save_pretrained` when training ends.

    Args:
        dirpath: The folder; by default `export` in the Trainer's log folder.
        merge: Fold the adapter into a copy of the base model.
        dtype: Of the weights written. In half precision a small update may round away.
        every_n_steps: Also export this often, into a `step-N` folder inside.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        merge: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        every_n_steps: int | None = None,
    ) -> None:
        require_counts(every_n_steps=every_n_steps)
        require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
        self.dirpath, self.merge, self.dtype, self.every_n_steps = dirpath, merge, dtype, every_n_steps

    @property
    def state_key(self) -> str:
        return f"ExportModel({self.dirpath})"

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        self.folder = Path(self.dirpath or Path(trainer.log_dir or "", "export"))
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        writable = nearest.is_dir() and os.access(nearest, os.W_OK)
        require(writable, f"ExportModel cannot write {self.folder}: {nearest} is no writable folder. Change dirpath.")

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        if self.every_n_steps and step != self._last_step and step % self.every_n_steps == 0:
            pl_module.save_pretrained(self.folder / f"step-{step}", self.merge, getattr(torch, self.dtype))
        self._last_step = step

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        pl_module.save_pretrained(self.folder, self.merge, getattr(torch, self.dtype))
