"""A job's module, data and Trainer for `check` and `compare`, built so that they write nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import lightning as L
from jsonargparse import Namespace
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import LightningArgumentParser

from lightning_grpo import files
from lightning_grpo.command.defaults import add_callbacks
from lightning_grpo.command.mistakes import brief_refusals
from lightning_grpo.command.warm_start import WarmStart
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.callback import GRPOCallback

_TAKE_PART_IN_A_STEP = (GRPOCallback, GradientAccumulationScheduler)  # any other callback may write or upload
_WRITES_NOTHING = {
    "logger": False,
    "profiler": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "fast_dev_run": False,
}


def _existing_folder(path: str | None) -> str:
    """The folder, or the nearest one above it that exists. Temporary files may go there."""
    folder = Path() if path is None or "://" in str(path) else Path(path)
    return str(files.nearest_existing(folder))


@dataclass(frozen=True)
class BuiltJob:
    module: GRPOModule
    data: PromptDataModule
    trainer: L.Trainer
    warm_start: WarmStart | None


@dataclass(frozen=True)
class JobSettings:
    parser: LightningArgumentParser
    settings: Namespace  # as parsed, with no class built yet

    def build(self, changes: Mapping[str, object]) -> BuiltJob:
        """New objects on each call. `changes` replace settings, by names such as "trainer.devices"."""
        settings = self.settings.clone()
        given = settings["trainer.callbacks"] or []
        callbacks = given if isinstance(given, list) else [given]
        kept = [one for one in callbacks if issubclass(resolve_name(one["class_path"]), _TAKE_PART_IN_A_STEP)]
        settings["trainer.callbacks"] = kept
        settings["trainer.default_root_dir"] = _existing_folder(settings["trainer.default_root_dir"])
        for name, value in _WRITES_NOTHING.items():
            settings[f"trainer.{name}"] = value
        for name, change in changes.items():
            settings[name] = change
        with brief_refusals():
            built = self.parser.instantiate(settings)
        trainer = L.Trainer(**built["trainer"])
        add_callbacks(trainer, autotune=settings["autotune"] is not False, report=False, export=False)
        return BuiltJob(built["model"], built["data"], trainer, built["warm_start"])
