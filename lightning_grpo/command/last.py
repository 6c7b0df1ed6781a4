"""A run's newest checkpoint: where it is, whether the run is finished, and its weights as the start of another."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning as L
from filelock import FileLock
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_grpo import files
from lightning_grpo.checkpoint import folders, old_formats, storage
from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.checkpoint.format import ADAPTER_FIELDS, plain
from lightning_grpo.checkpoint.job import Job
from lightning_grpo.checkpoint.values import digest
from lightning_grpo.errors import require
from lightning_grpo.model.loading import ModelSource, elsewhere
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.checkpoint_io import slurm_checkpoints
from lightning_grpo.plugin.last_checkpoint import stopped_early
from lightning_grpo.plugin.loops import checkpointers


def _folders(trainer: L.Trainer, callback: ModelCheckpoint) -> list[Path]:
    """The folders in which this callback may have saved in an earlier run."""
    logger = trainer.loggers[0] if trainer.loggers else None
    root = Path(trainer.default_root_dir)
    if callback.dirpath is None and (logger is None or logger.version is None):  # W&B would make up a new name
        callback.dirpath = os.path.realpath(root / "checkpoints") if "://" not in trainer.default_root_dir else None
    if callback.dirpath is not None or logger is None:
        return [Path(callback.dirpath or "")]
    runs = Path(logger.save_dir or root, str(logger.name))
    if isinstance(logger.version, int):  # Lightning would look only in the next number's folder
        return list(runs.glob("version_*/checkpoints"))
    return [runs / str(logger.version) / "checkpoints"]


def last_checkpoints(
    trainer: L.Trainer, job: Job, weights_only: bool | None
) -> Iterator[tuple[Path, dict[str, Any], list[str]]]:
    """Those that this Trainer may have written, the newest first: each with its header, and how its job differs."""
    searched = [folder for callback in checkpointers(trainer) for folder in _folders(trainer, callback)]
    for folder in searched:
        for interrupted in folder.glob(".last*.ckpt.old"):
            if trainer.is_global_zero:
                files.recover(folder / interrupted.stem[1:])
    found = {path for folder in searched for path in folder.glob("last*.ckpt") if path.exists()}
    for path in sorted(found.union(slurm_checkpoints(trainer)), key=os.path.getmtime, reverse=True):
        try:
            checkpoint = storage.read_checkpoint(path, False, weights_only)
        except storage.DamagedCheckpointError:
            if folders.job_of_results(path.parent.parent) in (None, job.digest):
                raise
            continue
        if checkpoints.KEY in checkpoint:
            saved = checkpoints.header(checkpoint)
            yield path, saved, job.differences(saved["job"] or old_formats.job_beside(path, saved))


def is_checkpoint(path: str | Path) -> bool:
    return os.path.isfile(path) or os.path.isfile(os.path.join(path, storage.METADATA))


def model_in(name: str) -> str:
    """For a run's folder, or the root above one, its newest checkpoint or else its export. Any other name stays."""
    folder = Path(name)
    if not folder.is_dir() or is_checkpoint(folder) or folders.model_files(folder):
        return name
    for pattern in ("last*.ckpt", "checkpoints/last*.ckpt", "export", "lightning_logs/*/checkpoints/last*.ckpt"):
        if found := list(folder.glob(pattern)):
            return str(max(found, key=os.path.getmtime))
    return name


def save_beside(trainer: L.Trainer, last: Path) -> None:
    """The checkpoint callbacks go on where they were, and so remember their best."""
    if last in slurm_checkpoints(trainer):
        return
    folder = os.path.realpath(last.parent)
    callbacks = checkpointers(trainer)
    for callback in callbacks:
        callback.dirpath = callback.dirpath or folder
    if callbacks[0].dirpath == folder:
        callbacks[0].last_model_path = os.path.join(folder, last.name)


def record_finish(trainer: L.Trainer, last: Path) -> None:
    """Once the last validation, the report and the export are all done."""
    ran_out_of_epochs = trainer.global_step != trainer.max_steps and not trainer.should_stop
    record = {"step": trainer.global_step, "epochs": trainer.max_epochs if ran_out_of_epochs else None}
    files.write_text(files.aside(last, "finished"), json.dumps(record))


def why_finished(trainer: L.Trainer, last: Path, checkpoint: Mapping[str, Any]) -> str | None:
    """None while the run has steps left, or something that was to follow them."""
    step = checkpoint["global_step"]
    record = files.read_json(files.aside(last, "finished"))
    if record.get("step") != step:
        return None
    if stopped_early(trainer, checkpoint):
        return f"EarlyStopping ended it at step {step}. To train on, take that callback out"
    if 0 <= trainer.max_steps <= step:
        return f"it has taken its {step} steps. To train on, raise max_steps"
    if record["epochs"] is not None and trainer.max_epochs is not None and 0 <= trainer.max_epochs <= record["epochs"]:
        return f"it has made its passes over the data, in {step} steps. To train on, raise max_epochs"
    return None


def _trains_on(trained: GRPOModule, source: ModelSource) -> bool:
    """Whether the trained adapter is the one that the new run asks for."""
    theirs = trained.model.peft_config.get("default") if hasattr(trained.model, "peft_config") else None
    if theirs is None or source.lora is None:
        return False
    names = [*ADAPTER_FIELDS, "modules_to_save"]
    if source.lora.target_modules != "all-linear":
        names.append("target_modules")
    return all(plain(getattr(theirs, name, None)) == plain(getattr(source.lora, name, None)) for name in names)


def starting_model(start_from: str | Path, source: ModelSource, shared: Path) -> Path:
    """A copy in the folder `shared`, since the first run may go on. An adapter of another shape is merged."""
    path = Path(model_in(str(start_from)))
    has_model = is_checkpoint(path) or bool(folders.model_files(path))
    require(has_model, f"start_from={start_from} is no run's folder, checkpoint or export. Correct the path.")
    times = [os.path.getmtime(file) for file in (path, *sorted(path.glob("*")))]
    folder = shared.resolve() / f"from-{digest([str(path.resolve()), times, plain(source.lora)])[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # all ranks come here, and all runs of a sweep
        if folders.exported_step(folder) is None:
            options = {"model_kwargs": source.options} if source.options else {}
            if is_checkpoint(path):
                trained = GRPOModule.load_from_checkpoint(path, **options)
            else:
                trained = GRPOModule(path, model_kwargs=elsewhere(source.options))
            trained.run_id = folder.name
            trained.save_pretrained(folder, merge=not _trains_on(trained, source))
    return folder
