"""Which strategies and precisions suit this module, and Trainers for work that keeps nothing."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lightning_grpo import files
from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.plugin.loops import callbacks_of
from lightning_grpo.records import Group

_FSDP2 = "ModelParallelStrategy(data_parallel_size=<all devices>, tensor_parallel_size=1)"
_POLL = 0.5  # seconds
_GRACE = 10.0  # for a rank to fail by itself, on its broken connection, before it is ended
_TURNED_OFF = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "fast_dev_run")


def check_strategy(trainer: L.Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy):
        flat = strategy.device_mesh["tensor_parallel"].size() == 1
        require(flat, f"Tensor parallelism is not supported: ranks need prompts of their own. Use {_FSDP2}.")
    elif isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy):
        require(not strategy._ddp_kwargs.get("static_graph"), "static_graph is not supported. Use strategy='ddp'.")
    else:
        single = isinstance(strategy, SingleDeviceStrategy) and strategy.root_device.type != "xla"
        require(single, f"{type(strategy).__name__} is not supported. Use strategy='ddp', or to shard {_FSDP2}.")


class FailureWatch(L.Callback):
    """A rank that fails leaves its cause in the process group's store, and the others end with it.

    Without this, NCCL would leave them waiting in a collective until it times out.
    """

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._over = threading.Event()
        if trainer.world_size > 1:
            self._store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            self._key = trainer.strategy.broadcast(f"lightning_grpo/failure/{time.time_ns()}")
            threading.Thread(target=self._watch, args=(trainer.global_rank,), daemon=True).start()

    def _cause(self) -> str | None:
        try:
            return self._store.get(self._key).decode() if self._store.check([self._key]) else None
        except dist.DistError:
            return "The store's host, rank 0, is gone."

    def _watch(self, rank: int) -> None:
        while not self._over.wait(_POLL):
            if (cause := self._cause()) is not None and not self._over.is_set():
                log.error("Rank %d is stopping. %s", rank, cause)
                if not self._over.wait(_GRACE):
                    os._exit(1)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if "_key" not in vars(self):
            return
        self._over.set()
        if self._cause() is None:
            cause = f"{type(exception).__name__}: {exception}"
            self._store.set(self._key, f"Rank {trainer.global_rank} failed with {cause}")
            time.sleep(3 * _POLL)  # the store may live in this process

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._over.set()


def as_list(given: Any) -> list[Any]:
    """The Trainer takes None, one object or a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list) else [given]


def precision_for(arguments: Mapping[str, Any]) -> str | None:
    """From a Trainer's arguments: half precision on a GPU, unless they choose a precision themselves."""
    on_cuda = arguments.get("accelerator", "auto") in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    has_plugin = any(isinstance(plugin, Precision) for plugin in as_list(arguments.get("plugins")))
    if not on_cuda or arguments.get("precision") is not None or has_plugin:
        return arguments.get("precision")
    # Before Ampere, bf16 is only emulated.
    return "bf16-mixed" if torch.cuda.get_device_capability()[0] >= 8 else "16-mixed"


def quiet_trainer(**arguments: Any) -> L.Trainer:
    """A Trainer that writes and says nothing. Temporary files go to the nearest folder to its root that exists."""
    root = str(arguments.get("default_root_dir") or "")
    folder = files.nearest_existing(Path() if "://" in root else Path(root))
    arguments |= {"default_root_dir": str(folder), "precision": precision_for(arguments), "profiler": None}
    arguments |= dict.fromkeys(_TURNED_OFF, False)
    with shadow(logging.getLogger("lightning.pytorch.utilities.rank_zero"), disabled=True):
        return L.Trainer(**arguments)


def trainer_like(other: L.Trainer | None, callback: L.Callback) -> L.Trainer:
    """A quiet Trainer on another's device, in its precision and with its ways to save memory."""
    if other is None:
        return quiet_trainer(devices=1, callbacks=[callback])
    device = other.strategy.root_device
    return quiet_trainer(
        accelerator=other.accelerator,
        devices=[device.index] if device.type == "cuda" else 1,
        precision=other.precision,
        callbacks=[*callbacks_of(other, GRPOCallback), callback],
    )


def collecting_into(groups: list[Group]) -> L.Callback:
    """A callback that adds each validated group to the list."""
    return LambdaCallback(on_validation_batch_end=lambda _, module, *__: groups.extend(module.groups))
