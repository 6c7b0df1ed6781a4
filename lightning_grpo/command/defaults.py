"""What the command gives a run that Lightning's Trainer does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.plugins import Precision

from lightning_grpo.callbacks import CompletionLogger, DtypeAlignment, ExportModel, MemoryAutotune
from lightning_grpo.checkpoint.format import has_job
from lightning_grpo.plugin.last_checkpoint import COMMAND_DEFAULTS
from lightning_grpo.plugin.loops import all_callbacks
from lightning_grpo.plugin.sizing import Sizing


@dataclass(frozen=True)
class RunDefaults:
    """Those that shape the weights. A checkpoint holds them, and a resumed run keeps them."""

    gradient_clip_val: float | None = 1.0
    max_epochs: int | None = 1  # where nothing else limits the run
    autotune: bool = True

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any] | None) -> Self:
        if checkpoint is None:
            return cls()
        if not has_job(checkpoint):  # the command that wrote it had none of these
            return cls(gradient_clip_val=None, max_epochs=None, autotune=False)
        return cls(**checkpoint.get(COMMAND_DEFAULTS, {}))


def precision_for(trainer: Mapping[str, Any]) -> str | None:
    """From the Trainer's settings: half precision on a GPU, unless they choose a precision themselves."""
    on_cuda = trainer["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    plugins = trainer["plugins"] if isinstance(trainer["plugins"], list) else [trainer["plugins"]]
    has_plugin = any(issubclass(resolve_name(plugin["class_path"]), Precision) for plugin in plugins if plugin)
    if not on_cuda or trainer["precision"] is not None or has_plugin:
        return trainer["precision"]
    # Before Ampere, bf16 is only emulated.
    return "bf16-mixed" if torch.cuda.get_device_capability()[0] >= 8 else "16-mixed"


def add_callbacks(trainer: L.Trainer, autotune: bool, report: bool, export: bool) -> None:
    """Each is left out where the user has given one of its kind."""
    callbacks = all_callbacks(trainer)

    def lacks(kind: type) -> bool:
        return not any(isinstance(callback, kind) for callback in callbacks)

    if trainer.precision == "16-mixed" and lacks(DtypeAlignment):
        callbacks.append(DtypeAlignment())
    if autotune and lacks(Sizing):
        callbacks.append(MemoryAutotune())
    if report and lacks(CompletionLogger):
        callbacks.append(CompletionLogger(terminal=False))
    if export and lacks(ExportModel):
        callbacks.append(ExportModel())


class EarlyDataCheck(L.Callback):
    """Refuses bad rows before the model loads, in a run with no checkpoint to say how its prompts are made."""

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        trainer.datamodule.check(training=True)  # type: ignore[attr-defined]
