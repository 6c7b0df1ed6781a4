"""The module's defaults that depend on other settings. A run resolves each once, and a resume reads it back."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from peft import PeftConfig, PeftModel

from lightning_grpo.checkpoint.format import header

FULL_RATE = 1e-6
RATE_TIMES_ALPHA = 1e-3  # a LoRA's early updates scale with this product
OTHER_ADAPTERS_RATE = 1e-4
_TARGETS = ("target_modules", "target_parameters")


def learning_rate(model: Any) -> float:
    if not isinstance(model, PeftModel):
        return FULL_RATE
    config = model.active_peft_config
    if not getattr(config, "lora_alpha", None):
        return OTHER_ADAPTERS_RATE
    # Rank-stabilised LoRA divides alpha by the root of the rank, not by the rank.
    alpha = config.lora_alpha * (math.sqrt(config.r) if getattr(config, "use_rslora", False) else 1)
    return RATE_TIMES_ALPHA / alpha


def _saved_learning_rate(checkpoint: Mapping[str, Any]) -> float | None:
    """The rate before any schedule. None for a checkpoint that holds only weights."""
    if "lr_schedulers" not in checkpoint:
        return None
    if schedule := header(checkpoint)["schedule"]:
        group = schedule["groups"][0]
    elif states := checkpoint.get("optimizer_states"):
        group = states[0]["param_groups"][0]
    else:
        return FULL_RATE
    return float(group.get("initial_lr", group["lr"]))


def names_no_targets(lora: Any) -> bool:
    return isinstance(lora, dict) and "class_path" not in lora and not any(lora.get(name) for name in _TARGETS)


@dataclass(frozen=True)
class Resumed:
    """What a resumed run began with. None in a new run."""

    header: dict[str, Any] | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)  # their states
    learning_rate: float | None = None
    lora: PeftConfig | None = None

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any], lora: PeftConfig | None) -> Self:
        """`lora` is the user's, if it leaves the targets to us."""
        saved: dict[str, Any] = header(checkpoint) | {"in_flight": {}}
        adapter = saved["identity"]["adapter"]
        kept = None if lora is None or adapter is None else copy.deepcopy(lora)
        for name in (*_TARGETS, "exclude_modules"):
            if kept is not None and name in adapter:
                setattr(kept, name, adapter[name])
        return cls(saved, checkpoint.get("callbacks", {}), _saved_learning_rate(checkpoint), kept)
