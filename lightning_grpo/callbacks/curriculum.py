"""Spends generation on the prompts that teach."""

import lightning as L

from lightning_grpo.errors import SettingError, require, warn
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.loops import prompt_data, total_steps


class Curriculum(L.Callback):
    """Passes over prompts whose groups keep giving no signal, and comes back to each now and then.

    What it remembers is part of the position in the data, so `PromptDataModule` keeps it, and a checkpoint holds it.
    """

    def setup(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:
        if stage != "fit":
            return
        data = prompt_data(trainer)
        if data is None:
            raise SettingError("Curriculum needs a PromptDataModule. Pass one to fit.")
        require(isinstance(pl_module, GRPOModule), "Curriculum needs the rewards of a GRPOModule. Remove it.")
        compares = pl_module.step_settings.compares_rewards
        require(compares, "Curriculum compares a group's rewards. Give a reward, and num_generations of at least 2.")
        for name in data.start_curriculum():
            warn(f"Curriculum cannot help with {name}: it is a stream, whose rows it cannot recognise.")

    def on_train_start(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:
        data = prompt_data(trainer)
        assert data is not None
        steps = total_steps(trainer)
        feed = data.feeds["train"]
        batches = steps * trainer.accumulate_grad_batches
        before_the_last = (batches - 1) * data.batch_size * trainer.world_size * (1 + pl_module.dynamic_sampling_rounds)
        if steps > 0 and feed.tables and before_the_last < feed.first_repeat:
            warn(
                f"Curriculum cannot help in this run: its {steps} steps end within one pass over the data, and a "
                "prompt must be seen before it can be skipped. Use dynamic_sampling_rounds instead."
            )
