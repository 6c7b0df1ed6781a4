"""The optimizer and its scheduler. A resume restores their state, and takes their settings from the new run."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import SchedulerType, get_scheduler

from lightning_grpo.errors import SettingError, require, require_choice, require_number
from lightning_grpo.log import log

_SHARES = ("min_lr_rate", "min_lr_ratio", "warmup_lr_rate")
_POSITIVE = ("num_cycles", "power", "timescale", "factor")
_LOWEST_RATES = ("min_lr", "lr_end")
_NOT_NEGATIVE = (*_LOWEST_RATES, "num_decay_steps", "num_stable_steps", "patience", "cooldown", "threshold", "eps")
_OPTIONAL = ("min_lr", "min_lr_rate", "warmup_lr_rate", "timescale", "num_stable_steps")
_PLATEAU = "reduce_lr_on_plateau"
_NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")  # the last three follow the device


def check_options(options: Mapping[str, Any], learning_rate: float) -> None:
    """Transformers takes any value, and gives a NaN or a negative rate much later."""
    require(isinstance(options, Mapping), f"lr_scheduler_kwargs={options!r} must map names to values.")
    for key, given in options.items():
        name = f"lr_scheduler_kwargs.{key}"
        if given is None and key in _OPTIONAL:
            continue
        for value in given if isinstance(given, list | tuple) else [given]:  # a `min_lr` for each group of weights
            if key in _SHARES:
                require_number(name, value, at_least=0, at_most=1)
            elif key in _POSITIVE:
                require_number(name, value, above=0)
            elif key in _NOT_NEGATIVE:
                require_number(name, value, at_least=0)
            if key in _LOWEST_RATES:
                require(value <= learning_rate, f"{name}={value} is above the learning rate, {learning_rate:g}.")


def adamw(weights: list[Tensor], lr: float, weight_decay: float = 0.0) -> Optimizer:
    """The fused kernel needs no temporary of the weights' size."""
    fused = all(weight.is_cuda for weight in weights) or None
    return torch.optim.AdamW(weights, lr, weight_decay=weight_decay, fused=fused)


@dataclass(frozen=True)
class NamedSchedule:
    """One of transformers' schedules. `GRPOModule` documents the fields."""

    kind: str
    warmup: float
    options: dict[str, Any]

    def __post_init__(self) -> None:
        require_choice("lr_scheduler_type", self.kind, [kind.value for kind in SchedulerType if kind != "greedy"])
        require_number("warmup_steps", self.warmup, at_least=0)
        usable = 0 <= self.warmup < 1 or (self.warmup >= 1 and float(self.warmup).is_integer())
        require(usable, f"warmup_steps={self.warmup} must be a number of steps, or a share of the run below 1.")
        require(not (self.warmup and self.kind == _PLATEAU), f"{_PLATEAU} has no warm-up. Drop warmup_steps.")
        require(not (self.options and self.kind.startswith("constant")), f"{self.kind} takes no lr_scheduler_kwargs.")
        try:
            self.make(torch.optim.SGD([torch.zeros(())], lr=1.0), lambda: 10**9)
        except (TypeError, ValueError, AssertionError) as error:
            raise SettingError(f"The schedule {self.kind} refuses its lr_scheduler_kwargs: {error}") from error

    @property
    def needs_length(self) -> bool:
        return 0 < self.warmup < 1 or not self.kind.startswith(("constant", "inverse_sqrt", _PLATEAU))

    def make(self, optimizer: Optimizer, length: Callable[[], int]) -> LRScheduler:
        check_options(self.options, max(float(group["lr"]) for group in optimizer.param_groups))
        steps = length() if self.needs_length else 0
        warmup = math.ceil(self.warmup * steps) if self.warmup < 1 else int(self.warmup)
        kind = "constant_with_warmup" if self.kind == "constant" else self.kind  # which would ignore the warm-up
        options = ({"mode": "max"} if kind == _PLATEAU else {}) | self.options  # it watches the reward
        return get_scheduler(kind, optimizer, warmup, steps, options)


def _groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: copy.deepcopy(value) for key, value in group.items() if key not in _NO_SETTINGS} for group in groups]


def _numbers(value: Any) -> Any:
    """Leaves out functions and other objects, which differ from one process to the next."""
    if isinstance(value, dict):
        return {str(key): _numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    return value if type(value) in (bool, int, float, str) else None


class Schedule:
    def __init__(self, optimizer: Optimizer, make_scheduler: Callable[[Optimizer], LRScheduler] | None) -> None:
        # A fused optimizer offers to unscale the gradients in its own step. They are vetted and clipped before that.
        vars(optimizer)["_step_supports_amp_scaling"] = False
        self.optimizer = optimizer
        self.scheduler = make_scheduler(optimizer) if make_scheduler else None
        self._first_groups = _groups(optimizer.param_groups)
        self.settings = {  # a checkpoint keeps them, to show a later change
            "optimizer": type(optimizer).__name__,
            "groups": _numbers(self._first_groups),
            "scheduler": self.scheduler and [type(self.scheduler).__name__, _numbers(self.scheduler.state_dict())],
        }

    def check_fits(self, settings: dict[str, Any] | None) -> None:
        saved = (settings or self.settings)["optimizer"]
        now = self.settings["optimizer"]
        way_out = f"Resume with {saved}, or take the weights alone with GRPOModule.load_from_checkpoint."
        require(saved == now, f"The checkpoint has the state of {saved}, and this run's optimizer is {now}. {way_out}")

    def resume(self, settings: dict[str, Any] | None, schedulers: list[dict[str, Any]], steps: int) -> None:
        """Called once Lightning has loaded the optimizer's state, and with it the old settings."""
        loaded = _groups(self.optimizer.param_groups)
        scheduler = self.scheduler
        self._set(self._first_groups)
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(steps):
                    scheduler.step()
        replayed = _groups(self.optimizer.param_groups)
        if isinstance(scheduler, ReduceLROnPlateau):
            changed = settings not in (None, self.settings)
        elif settings is None:  # the first release kept none
            changed = _numbers(replayed) != _numbers(loaded)
        else:  # a function of the step shows a change only in what it gives
            by_function = bool(schedulers) and "lr_lambdas" in schedulers[0]
            rates = [group["lr"] for group in replayed]
            changed = settings != self.settings or (by_function and rates != schedulers[0]["_last_lr"])
        if changed:
            message = "The optimizer's or scheduler's settings changed. The new ones hold: learning rate %g, was %g."
            log.warning(message, replayed[0]["lr"], loaded[0]["lr"])
            return
        self._set(loaded)
        if scheduler is not None and schedulers:
            scheduler.load_state_dict(schedulers[0])

    def _set(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(values)
