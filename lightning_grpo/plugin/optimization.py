"""The optimizer and its scheduler, as Lightning takes them and as a checkpoint brings them back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import lightning as L
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_grpo.errors import require, require_number
from lightning_grpo.plugin.loops import schedule_length
from lightning_grpo.update.schedule import NamedSchedule, Schedule, adamw


@dataclass
class Optimization:
    make_optimizer: Callable[[Iterable[Tensor]], Optimizer] | None  # None for AdamW
    scheduler: Callable[[Optimizer], LRScheduler] | NamedSchedule | None
    weight_decay: float  # of that AdamW
    schedule: Schedule | None = None  # once a fit has begun
    # A checkpoint's settings and its schedulers' states, until Lightning has loaded the optimizer's state.
    saved: tuple[dict[str, Any] | None, list[dict[str, Any]]] | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """From a module's arguments, of which it refuses those that contradict each other."""
        optimizer, rate, decay = given["optimizer"], given["learning_rate"], given["weight_decay"]
        require_number("learning_rate", rate, at_least=0, optional=True)
        require(optimizer is None or rate is None, "Set the learning rate in optimizer, not as learning_rate.")
        require_number("weight_decay", decay, at_least=0)
        require(optimizer is None or not decay, "weight_decay is the default optimizer's. Set it in optimizer.")
        named = given["lr_scheduler_type"], given["warmup_steps"] or 0, given["lr_scheduler_kwargs"] or {}
        if named == ("constant", 0, {}):
            return cls(optimizer, given["scheduler"], decay)
        require(given["scheduler"] is None, "Set either scheduler, or lr_scheduler_type and warmup_steps.")
        return cls(optimizer, NamedSchedule(*named), decay)

    def build(self, trainer: L.Trainer | None, weights: list[Tensor], learning_rate: float) -> OptimizerLRScheduler:
        if self.make_optimizer is None:
            optimizer = adamw(weights, learning_rate, self.weight_decay)
        else:
            optimizer = self.make_optimizer(weights)
        make_scheduler = self.scheduler
        if isinstance(make_scheduler, NamedSchedule):
            make_scheduler = partial(make_scheduler.make, length=partial(schedule_length, trainer))  # type: ignore[arg-type]
        self.schedule = Schedule(optimizer, make_scheduler)
        if self.saved is not None:
            self.schedule.check_fits(self.saved[0])
        if self.schedule.scheduler is None:
            return optimizer
        # Lightning steps a plateau scheduler after the step's checkpoint, which would then lack that step.
        entry = {"scheduler": self.schedule.scheduler, "interval": "step", "reduce_on_plateau": False}
        return {"optimizer": optimizer, "lr_scheduler": entry}  # type: ignore[return-value]

    def resume(self, steps: int) -> None:
        if self.saved is not None and self.schedule is not None:
            self.schedule.resume(*self.saved, steps)
        self.saved = None
