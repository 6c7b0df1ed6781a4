"""Spends generation on the prompts that teach."""

import warnings
from typing import Any

import lightning as L

from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.errors import require
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.plugin.progress import total_steps


class Curriculum(L.Callback):
    """Passes over prompts whose groups keep giving no signal, and comes back to each now and then.

    What it remembers is part of the position in the data, so `PromptDataModule` keeps it, and a checkpoint holds it.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        require(
            isinstance(trainer.datamodule, PromptDataModule), "Curriculum needs a PromptDataModule. Pass one to fit."
        )
        compares = Arguments.of(pl_module).compares_rewards
        require(compares, "Curriculum compares a group's rewards. Give a reward, and num_generations of at least 2.")
        for name in trainer.datamodule.start_curriculum():
            warnings.warn(
                f"Curriculum cannot help with {name}: it is a stream, whose rows it cannot recognise.", stacklevel=1
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        data = trainer.datamodule
        steps = total_steps(trainer)
        feed = data.feeds["train"]
        batches = steps * trainer.accumulate_grad_batches
        before_the_last = (batches - 1) * data.batch_size * trainer.world_size * (1 + pl_module.dynamic_sampling_rounds)
        if steps > 0 and feed.tables and before_the_last < feed.first_repeat:
            warnings.warn(
                f"Curriculum cannot help in this run: its {steps} steps end within one pass over the data, and a "
                "prompt must be seen before it can be skipped. Use dynamic_sampling_rounds instead.",
                stacklevel=1,
            )
