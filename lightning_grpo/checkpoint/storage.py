"""Checkpoint files: written so that an interruption leaves the last good one, and read whether sharded or not."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_grpo import files
from lightning_grpo.distributed.sharding import shaped_like
from lightning_grpo.errors import require

_METADATA = "meta.pt"  # what Lightning writes beside the shards


def _existing(path: Any) -> Path:
    files.recover(path := Path(path))
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    return path


def read_checkpoint(path: Any, weights: bool = True) -> dict[str, Any]:
    """A checkpoint as one process writes it. Shards are joined in host memory, unless `weights` is off."""
    path = _existing(path)
    if path.is_file():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    require((path / _METADATA).is_file(), f"{path} is a folder but no sharded checkpoint. An export goes in as model=.")
    checkpoint = torch.load(path / _METADATA, map_location="cpu", weights_only=True)
    if weights:
        with tempfile.TemporaryFile() as file:
            dcp_to_torch_save(path, file)  # type: ignore[arg-type]
            file.seek(0)
            joined = torch.load(file, weights_only=True)
        checkpoint["state_dict"] = joined["state_dict"]
        if "optimizer_0" in joined:
            checkpoint["optimizer_states"] = [_by_index(joined["optimizer_0"])]
    return checkpoint


def _by_index(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Shards name the weights; a plain optimizer numbers them."""
    groups = optimizer["param_groups"]
    number = {name: i for i, name in enumerate(name for group in groups for name in group["params"])}
    return {
        "state": {number[name]: state for name, state in optimizer.get("state", {}).items()},
        "param_groups": [group | {"params": [number[name] for name in group["params"]]} for group in groups],
    }


def _save(strategy: Strategy, checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
    def save(path: Any) -> None:
        type(strategy).save_checkpoint(strategy, checkpoint, path, **options)

    if "://" in str(filepath):  # an object store replaces whole objects by itself
        return save(filepath)
    path = Path(strategy.broadcast(str(filepath)))
    replaceable = not path.is_dir() or (path / _METADATA).is_file() or not any(path.iterdir())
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
    if "://" not in str(path):
        if sharded:  # this strategy loads the weights before any hook can refuse them
            check(checkpoint := read_checkpoint(path, weights=False))
            if Path(path).is_file():
                return _load_into_shards(strategy, checkpoint)
        elif _existing(path).is_dir():
            return read_checkpoint(path)
    return type(strategy).load_checkpoint(strategy, path, weights_only)


def guard_checkpoints(strategy: Strategy, check: Callable[[Any], None]) -> None:
    """Changes this one strategy object, since `ModelParallelStrategy` bypasses the CheckpointIO plugin."""
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        vars(strategy).update(save_checkpoint=partial(_save, strategy), load_checkpoint=partial(_load, strategy, check))
