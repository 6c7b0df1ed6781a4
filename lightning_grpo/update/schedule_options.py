"""Checks of `lr_scheduler_kwargs`. Transformers takes any value, and gives a NaN or a negative rate much later."""

from collections.abc import Mapping
from typing import Any

from lightning_grpo.errors import require, require_number

_SHARES = ("min_lr_rate", "min_lr_ratio", "warmup_lr_rate")
_POSITIVE = ("num_cycles", "power", "timescale", "factor")
_LOWEST_RATES = ("min_lr", "lr_end")
_NOT_NEGATIVE = (*_LOWEST_RATES, "num_decay_steps", "num_stable_steps", "patience", "cooldown", "threshold", "eps")
_OPTIONAL = ("min_lr", "min_lr_rate", "warmup_lr_rate", "timescale", "num_stable_steps")


def _each(value: Any) -> list[Any]:
    """A plateau's `min_lr` may have one entry for each group of weights."""
    return list(value) if isinstance(value, list | tuple) else [value]


def check_options(options: Mapping[str, Any], learning_rate: float) -> None:
    require(isinstance(options, Mapping), f"lr_scheduler_kwargs={options!r} must map names to values.")
    for key, given in options.items():
        name = f"lr_scheduler_kwargs.{key}"
        if given is None and key in _OPTIONAL:
            continue
        for value in _each(given):
            if key in _SHARES:
                require_number(name, value, at_least=0, at_most=1)
            elif key in _POSITIVE:
                require_number(name, value, above=0)
            elif key in _NOT_NEGATIVE:
                require_number(name, value, at_least=0)
            if key in _LOWEST_RATES:
                require(value <= learning_rate, f"{name}={value} is above the learning rate, {learning_rate:g}.")
