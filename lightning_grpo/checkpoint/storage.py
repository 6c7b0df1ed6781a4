"""Reads a checkpoint's files, sharded or not, and names the cause where they are damaged."""

import os
import pickle
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_grpo import files
from lightning_grpo.errors import SettingError, is_out_of_memory, require

METADATA = "meta.pt"  # what Lightning writes beside the shards


class DamagedCheckpointError(SettingError):
    """A checkpoint's file cannot be read."""


class MissingCheckpointError(FileNotFoundError):
    """A path leads to no checkpoint."""


def _looks_whole(path: Path) -> bool:
    """A zip file's index is at its end, and the shards' metadata is written last."""
    return zipfile.is_zipfile(path / METADATA if path.is_dir() else path)


def _damaged(path: Path, cause: str) -> DamagedCheckpointError:
    others = [other for other in path.parent.glob("*.ckpt") if other != path and _looks_whole(other)]
    if others:
        newest = max(others, key=lambda other: other.stat().st_mtime)
        way_out = f"The newest whole one beside it is {newest}: pass that as ckpt_path."
    else:
        way_out = "There is no other beside it. Restore it from a copy, or remove it to start afresh."
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {cause}. {way_out}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    if not _looks_whole(path):
        raise _damaged(path, "it is cut short, or no checkpoint at all")
    try:
        yield
    except (RuntimeError, EOFError, pickle.UnpicklingError, UnicodeDecodeError, CheckpointException) as error:
        if is_out_of_memory(error) or "Unsupported global" in str(error):  # torch says how to allow that object
            raise
        raise _damaged(path, str(error).splitlines()[0][:200]) from error


def existing(path: Any) -> Path:
    files.recover(path := Path(path))
    if not path.exists():
        raise MissingCheckpointError(f"There is no checkpoint at {path}.")
    is_checkpoint = path.is_file() or (path / METADATA).is_file()
    require(is_checkpoint, f"{path} is a folder but no sharded checkpoint. An export goes in as model=.")
    return path


def read_checkpoint(path: Any, weights: bool = True, weights_only: bool | None = None) -> dict[str, Any]:
    """A checkpoint as one process writes it. Shards are joined in host memory, unless `weights` is off."""
    path = existing(path)
    with reading(path):
        if path.is_file():
            return torch.load(path, map_location="cpu", weights_only=weights_only is not False, mmap=True)
        checkpoint = torch.load(path / METADATA, map_location="cpu", weights_only=weights_only is not False)
    if weights:
        beside = path.parent if os.access(path.parent, os.W_OK) else None
        with reading(path), tempfile.TemporaryFile(dir=beside) as file:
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
