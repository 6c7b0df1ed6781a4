"""Checkpoint files: written so that an interruption leaves the last good one, and read whether sharded or not."""

import io
import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_grpo import files
from lightning_grpo.distributed.sharding import shaped_like
from lightning_grpo.errors import SettingError, is_out_of_memory, require

_METADATA = "meta.pt"  # what Lightning writes beside the shards


class DamagedCheckpointError(SettingError):
    """A checkpoint's file cannot be read."""


class MissingCheckpointError(FileNotFoundError):
    """A path leads to no checkpoint."""


class _DirectIO(TorchCheckpointIO):
    """Lightning's own writes through the system's temporary folder, which may be too small."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        torch.save(checkpoint, content := io.BytesIO())  # written by torch, a full disk would not be an OSError
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content.getbuffer())


def _looks_whole(path: Path) -> bool:
    """A zip file's index is at its end, and the shards' metadata is written last."""
    return zipfile.is_zipfile(path / _METADATA if path.is_dir() else path)


def _damaged(path: Path, cause: str) -> DamagedCheckpointError:
    others = [other for other in path.parent.glob("*.ckpt") if other != path and _looks_whole(other)]
    if others:
        newest = max(others, key=lambda other: other.stat().st_mtime)
        way_out = f"The newest whole one beside it is {newest}: pass that as ckpt_path."
    else:
        way_out = "There is no other beside it. Restore it from a copy, or remove it to start afresh."
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {cause}. {way_out}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not _looks_whole(path):
        raise _damaged(path, "it is cut short, or no checkpoint at all")
    try:
        yield
    except (RuntimeError, EOFError, pickle.UnpicklingError, UnicodeDecodeError, CheckpointException) as error:
        if is_out_of_memory(error) or "Unsupported global" in str(error):  # torch says how to allow that object
            raise
        raise _damaged(path, str(error).splitlines()[0][:200]) from error


def _existing(path: Any) -> Path:
    files.recover(path := Path(path))
    if not path.exists():
        raise MissingCheckpointError(f"There is no checkpoint at {path}.")
    is_checkpoint = path.is_file() or (path / _METADATA).is_file()
    require(is_checkpoint, f"{path} is a folder but no sharded checkpoint. An export goes in as model=.")
    return path


def read_checkpoint(path: Any, weights: bool = True, weights_only: bool | None = None) -> dict[str, Any]:
    """A checkpoint as one process writes it. Shards are joined in host memory, unless `weights` is off."""
    path = _existing(path)
    with _reading(path):
        if path.is_file():
            return torch.load(path, map_location="cpu", weights_only=weights_only is not False, mmap=True)
        checkpoint = torch.load(path / _METADATA, map_location="cpu", weights_only=weights_only is not False)
    if weights:
        beside = path.parent if os.access(path.parent, os.W_OK) else None
        with _reading(path), tempfile.TemporaryFile(dir=beside) as file:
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
    if "://" in str(path):
        return type(strategy).load_checkpoint(strategy, path, weights_only)
    path = _existing(path)
    if sharded:  # this strategy loads the weights before any hook can refuse them
        check(checkpoint := read_checkpoint(path, False, weights_only))
        if path.is_file():
            return _load_into_shards(strategy, checkpoint)
    elif path.is_dir():
        return read_checkpoint(path, True, weights_only)
    with _reading(path):
        return type(strategy).load_checkpoint(strategy, path, weights_only)


def guard_checkpoints(strategy: Strategy, check: Callable[[Any], None]) -> None:
    """Changes this one strategy object, since `ModelParallelStrategy` bypasses the CheckpointIO plugin."""
    if type(strategy.checkpoint_io) in (TorchCheckpointIO, _DirectIO):
        strategy.checkpoint_io = _DirectIO()
        vars(strategy).update(save_checkpoint=partial(_save, strategy), load_checkpoint=partial(_load, strategy, check))
