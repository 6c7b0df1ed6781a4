"""Writes the trained model for plain transformers or peft."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch

from lightning_grpo import files
from lightning_grpo.data import PromptDataModule
from lightning_grpo.errors import require, require_choice, require_counts
from lightning_grpo.log import log

_RECORD = "best.json"


class ExportModel(L.Callback):
    """Calls `save_pretrained` when training ends, or whenever a held-out value is at its best.

    Args:
        dirpath: The folder; by default `export` in the Trainer's log folder.
        merge: Fold the adapter into a copy of the base model.
        dtype: Of the weights written. In half precision a small update may round away.
        every_n_steps: Also export this often, into a `step-N` folder inside.
        monitor: A held-out value, such as "val/reward". The folder then holds the step at which that was best.
        mode: Whether the best is its "max" or its "min".
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        merge: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        every_n_steps: int | None = None,
        monitor: str | None = None,
        mode: Literal["max", "min"] = "max",
    ) -> None:
        require_counts(every_n_steps=every_n_steps)
        require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
        require_choice("mode", mode, ("max", "min"))
        require(monitor is None or monitor.startswith("val/"), f"monitor={monitor!r} must begin with val/.")
        self.monitor, self.mode = monitor, mode
        self.best: dict[str, Any] | None = None  # the monitored name, its value and the step
        self.dirpath, self.merge, self.dtype, self.every_n_steps = dirpath, merge, dtype, every_n_steps

    @property
    def state_key(self) -> str:
        return f"ExportModel({self.dirpath})"

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        self.folder = Path(self.dirpath or Path(trainer.log_dir or "", "export"))
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        writable = nearest.is_dir() and os.access(nearest, os.W_OK)
        require(writable, f"ExportModel cannot write {self.folder}: {nearest} is no writable folder. Change dirpath.")
        if self.monitor is not None and stage == "fit":
            data = trainer.datamodule  # type: ignore[attr-defined]
            validates = trainer.limit_val_batches != 0 and (
                not isinstance(data, PromptDataModule) or "val" in data.feeds
            )
            require(validates, f"ExportModel watches {self.monitor}, but nothing is validated. Set val or val_size.")

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._last_step = trainer.global_step
        if self.monitor is not None:
            # The folder has the last word: a killed run may have exported after its last checkpoint.
            record = self.folder / _RECORD
            if trainer.global_step == 0 and trainer.is_global_zero:  # it is another run's
                files.remove(record)
            best = json.loads(record.read_text()) if trainer.is_global_zero and record.exists() else None
            self.best = pl_module.ranks.gather(best if best and best["monitor"] == self.monitor else None)[0]

    def _export(self, module: Any, folder: Path) -> None:
        module.save_pretrained(folder, self.merge, getattr(torch, self.dtype))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        if self.every_n_steps and step != self._last_step and step % self.every_n_steps == 0:
            self._export(pl_module, self.folder / f"step-{step}")
        self._last_step = step

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if self.monitor is None or trainer.state.fn != "fit" or not pl_module.validated_all:
            return
        figures = {f"val/{name}": value for name, value in pl_module.logged.items()}
        require_choice("ExportModel's monitor", self.monitor, figures)
        value, sign = figures[self.monitor], 1 if self.mode == "max" else -1
        if not trainer.sanity_checking and (self.best is None or sign * value > sign * self.best["value"]):
            self._export(pl_module, self.folder)
            self.best = {"monitor": self.monitor, "value": value, "step": trainer.global_step}
            if trainer.is_global_zero:
                with files.replacing(self.folder / _RECORD) as draft:
                    draft.write_text(json.dumps(self.best))

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        what = f"The model of step {trainer.global_step}"
        if self.best is None:
            self._export(pl_module, self.folder)
            what += ", which no validation came before," if self.monitor else ""
        else:
            what = "The best model, of step {step} with {monitor} {value:.4g},".format(**self.best)
        if trainer.is_global_zero:
            if self.best is None:
                files.remove(self.folder / _RECORD)
            log.info("%s is in %s.", what, self.folder)

    def state_dict(self) -> dict[str, Any]:
        """A resumed run logs into a new folder, and must still compare with the best so far."""
        return {"folder": str(self.folder)} if self.monitor and self.dirpath is None else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = Path(state_dict["folder"])
        if self.monitor is not None and saved.absolute().parent.parent == self.folder.absolute().parent.parent:
            self.folder = saved  # under another root, this run is a branch, and leaves the first one's model alone
