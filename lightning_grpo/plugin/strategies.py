"""Which of Lightning's strategies can run this module, and how a failure on one rank ends the others."""

import os
import threading
import time

import lightning as L
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lightning_grpo.errors import require
from lightning_grpo.log import log

_FSDP2 = "ModelParallelStrategy(data_parallel_size=<all devices>, tensor_parallel_size=1)"
_POLL = 0.5  # seconds
_GRACE = 10.0  # for a rank to fail by itself, on its broken connection, before it is ended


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
