"""What a command must share with a checkpoint to go on with its run."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lightning_grpo.checkpoint.format import ADAPTER_FIELDS, plain
from lightning_grpo.checkpoint.values import job_digest
from lightning_grpo.model.anatomy import transformer_of
from lightning_grpo.model.loading import ModelSource


@dataclass(frozen=True)
class Job:
    """Other settings, and the contents of the files, may change within a job."""

    model: str
    adapter: dict[str, Any] | None
    rewards: list[str]
    data: list[str]

    @classmethod
    def of(cls, source: ModelSource, rewards: Iterable[str], data: Iterable[str]) -> Self:
        name = source.name or str(transformer_of(source.model).name_or_path)
        config = source.lora or getattr(source.model, "active_peft_config", None)
        settings = (*ADAPTER_FIELDS, "target_modules", "target_parameters", "modules_to_save")
        adapter = config and plain({setting: getattr(config, setting, None) for setting in settings})
        return cls(os.path.realpath(name) if os.path.isdir(name) else name, adapter, sorted(rewards), sorted(data))

    @property
    def digest(self) -> str:
        return job_digest(asdict(self))

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """What differs, among the parts of a job that a checkpoint records."""
        return [name for name, value in asdict(self).items() if value != saved.get(name, value)]
