"""Which checkpoint a call of the Trainer loads, and writing one so that an interruption leaves the last good one.

Lightning has no hook for these. Left alone, it builds the model first, and under SLURM it loads any job's checkpoint.
"""

import io
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lightning_grpo import files
from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.checkpoint.storage import METADATA, existing, read_checkpoint, reading
from lightning_grpo.distributed import shaped_like
from lightning_grpo.errors import require

Begin = Callable[[Any, bool | None], Any]  # takes a checkpoint's path and `weights_only`, and returns the path to load


class _DirectIO(TorchCheckpointIO):
    """Lightning's own writes through the system's temporary folder, which may be too small."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        torch.save(checkpoint, content := io.BytesIO())  # written by torch, a full disk would not be an OSError
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content.getbuffer())


def _save(strategy: Strategy, checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
    def save(path: Any) -> None:
        type(strategy).save_checkpoint(strategy, checkpoint, path, **options)

    if "://" in str(filepath):  # an object store replaces whole objects by itself
        return save(filepath)
    path = Path(strategy.broadcast(str(filepath)))
    replaceable = not path.is_dir() or (path / METADATA).is_file() or not any(path.iterdir())
    require(replaceable, f"{path} is a folder with other files in it. Save the checkpoint under a name of its own.")
    with files.replacing(path) if strategy.is_global_zero else nullcontext(files.aside(path, "partial")) as draft:
        strategy.barrier()
        save(draft)
        strategy.barrier()


def _load_into_shards(strategy: Strategy, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning's own way numbers the optimizer's weights among the frozen ones, and so mixes up their state."""
    assert strategy.lightning_module is not None
    own = strategy.lightning_module.state_dict()
    for name, value in checkpoint.pop("state_dict").items():
        if name in own:
            own[name].copy_(shaped_like(value, own[name]))
    for optimizer, saved in zip(strategy.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        for number, weight in zip(numbers, weights, strict=True):
            state = saved["state"].get(number, {})
            state.update({k: shaped_like(v, weight) for k, v in state.items() if isinstance(v, torch.Tensor)})
        optimizer.load_state_dict(saved)
    return checkpoint


def _load(
    strategy: Strategy, check: Callable[[Any], None], path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    sharded = isinstance(strategy, ModelParallelStrategy)
    if "://" in str(path):
        return type(strategy).load_checkpoint(strategy, path, weights_only)
    path = existing(path)
    if sharded:  # this strategy loads the weights before any hook can refuse them
        check(checkpoint := read_checkpoint(path, False, weights_only))
        if path.is_file():
            return _load_into_shards(strategy, checkpoint)
    elif path.is_dir():
        return read_checkpoint(path, True, weights_only)
    with reading(path):
        return type(strategy).load_checkpoint(strategy, path, weights_only)


def is_ours_to_read(strategy: Strategy, path: Any) -> bool:
    """Whether the checkpoint is a local one, in torch's own form."""
    return type(strategy.checkpoint_io) in (TorchCheckpointIO, _DirectIO) and "://" not in str(path)


def guard_checkpoints(strategy: Strategy, check: Callable[[Any], None]) -> None:
    """Changes this one strategy object, since `ModelParallelStrategy` bypasses the CheckpointIO plugin."""
    if type(strategy.checkpoint_io) in (TorchCheckpointIO, _DirectIO):
        strategy.checkpoint_io = _DirectIO()
        vars(strategy).update(save_checkpoint=partial(_save, strategy), load_checkpoint=partial(_load, strategy, check))


def intercept(trainer: L.Trainer, begin: Begin) -> None:
    """Sends the Trainer's next call through `begin`."""
    connector = trainer._checkpoint_connector
    vars(connector)["_parse_ckpt_path"] = partial(_parse_path, connector)
    vars(trainer)["_run"] = partial(_run, trainer, begin)


def _parse_path(connector: Any, stage: str, wanted: Any, **options: Any) -> Any:
    del connector._parse_ckpt_path
    path = connector._parse_ckpt_path(stage, wanted, **options)
    is_slurms = wanted is None and SLURMEnvironment.detect() and path == connector._hpc_resume_path
    return None if is_slurms else path


def _run(trainer: L.Trainer, begin: Begin, module: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
    del trainer._run
    return trainer._run(module, begin(ckpt_path, weights_only), weights_only)


def read_ahead(trainer: L.Trainer, path: Any, weights_only: bool | None) -> Mapping[str, Any] | None:
    """The checkpoint, with its weights left on the disk where that is possible."""
    if path is None:
        return None
    if is_ours_to_read(trainer.strategy, path):
        return read_checkpoint(path, False, weights_only)
    return trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)


def slurm_checkpoints(trainer: L.Trainer) -> list[Path]:
    """Those that Lightning wrote on SLURM's signal, for any job."""
    return list(Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt"))


def after_requeue(trainer: L.Trainer, path: Any, weights_only: bool | None, is_own: Callable[[Any], bool]) -> Any:
    """SLURM's checkpoint, if it is this run's and newer than the one at `path`. Otherwise `path`."""
    if not SLURMEnvironment.detect():
        return path
    oldest = os.path.getmtime(path) if path is not None and os.path.exists(path) else 0
    newer = [saved for saved in slurm_checkpoints(trainer) if os.path.getmtime(saved) > oldest]
    for saved in sorted(newer, key=os.path.getmtime, reverse=True):
        checkpoint = read_ahead(trainer, saved, weights_only)
        if checkpoint is not None and checkpoints.KEY in checkpoint and is_own(checkpoint):
            return str(saved)
    return path
