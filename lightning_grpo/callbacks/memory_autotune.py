"""Fits the batch and chunk sizes to the memory that is free."""

from typing import Any

import lightning as L
import torch
import yaml

from lightning_grpo import files
from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.memory import plan, tuning
from lightning_grpo.memory.meter import free_bytes
from lightning_grpo.plugin.loops import ranks_of
from lightning_grpo.plugin.sizing import SizedRun, Sizing
from lightning_grpo.plugin.start_up import GIB, in_words
from lightning_grpo.plugin.training_module import TrainingModule
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.settings import Sizes


class MemoryAutotune(Sizing):
    """Measures what a token costs on this model, and sets every size that the user has not.

    When a phase runs out of memory all the same, it shrinks the sizes, the user's too, and the work is repeated.

    Args:
        budget_gib: What a step may take on each device, on top of the loaded model. By default all that is free.
            A job whose longest sequence would pass a budget that you set is refused.
        headroom: The share of that to leave for the allocator's waste and for kernels' scratch space.
    """

    tunes_tower = True

    def __init__(self, budget_gib: float | None = None, headroom: float = 0.2) -> None:
        require(budget_gib is None or budget_gib > 0, f"budget_gib={budget_gib} must be above 0.")
        require(0 <= headroom < 1, f"headroom={headroom} must be at least 0 and below 1.")
        self.budget_gib = budget_gib
        self.headroom = headroom
        super().__init__()

    def room(self, free: float, kept: float, headroom: float) -> float:
        return free * (1 - headroom) - kept

    def tune_update(self, run: SizedRun, sizes: Sizes, work: plan.Workload, room: float) -> tuning.TunedUpdate:
        host_room = min(ranks_of(run.trainer).gather(_free_on_host(run)))
        return tuning.tune_update(run.policy, sizes, work, room, host_room * (1 - self.headroom))

    def review(self, run: SizedRun, forecast: plan.Forecast) -> None:
        super().review(run, forecast)
        work = forecast.work
        needed = in_words(forecast.needed)
        free = in_words(forecast.free)
        kept = f"{in_words(forecast.kept)} of it for gradients and optimizer state"
        if forecast.needed > forecast.free:
            pinned = "".join(f"unset {name}; " for name in sorted(forecast.sizes.chosen_by_user))
            pinned += "" if isinstance(run.rollout, TransformersRollout | None) else "give the engine less memory; "
            shortage = (
                f"A prompt of {work.prompt} tokens with {work.completion} new ones needs {needed} ({kept}), and {free} "
                f"is free. What would help: {pinned}lower max_new_tokens or max_prompt_length; use lora, 4-bit weights "
                "or bf16; shard with FSDP2."
            )
            if self.budget_gib is not None and forecast.needed > self.budget_gib * GIB:
                raise torch.OutOfMemoryError(shortage)
            if run.trainer.is_global_zero:  # no completion may ever grow that long
                log.warning("%s The run goes on, with the smallest sizes.", shortage)
        if run.trainer.is_global_zero:
            log.info("MemoryAutotune: %s free, predicted peak %s.", free, needed)

    def on_train_start(self, trainer: L.Trainer, pl_module: TrainingModule) -> None:
        if not (trainer.loggers or trainer.checkpoint_callbacks):  # a run that keeps nothing
            return
        folder = pl_module.results_folder()
        if self._run is not None and trainer.is_global_zero:
            files.write_text(folder / "sizes.yaml", _yaml(self._run))

    def shrink(self, run: SizedRun, phase: str) -> dict[str, Any]:
        work = run.workload(run.trainer.training)
        groups = run.results.groups
        if phase != "generation" and groups:  # the lengths are known by now
            prompt = max(len(group.prompt.ids) for group in groups)
            longest = max(len(group.prompt.ids) + len(one.ids) for group in groups for one in group.completions)
            work = plan.Workload(prompt, longest - prompt, work.generations, work.prompts)
        return plan.shrunk(run.policy.network, phase, work, _free_on_host(run))

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint["callbacks"].get(Sizing().state_key):  # the run began without this callback
            super().load_state_dict(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.saved = state_dict["sizes"]


def _free_on_host(run: SizedRun) -> int:
    return free_bytes(torch.device("cpu"), run.trainer.num_devices)


def _yaml(run: SizedRun) -> str:
    """The sizes in force, as settings for a config file."""
    values = run.policy.network.sizes.values()
    memory = ("gradient_checkpointing", "mlp_slice_tokens", "offload_activations", "head_tile", "prefill_tokens")
    model = {"micro_batch_tokens": values["micro_batch_tokens"], "memory": {name: values[name] for name in memory}}
    settings: dict[str, Any] = {"model": model}
    if isinstance(run.rollout, TransformersRollout):
        widths = {"max_batch_size": values["generation_batch"], "cache_tokens": values["cache_tokens"]}
        model["rollout"] = {"class_path": "TransformersRollout", "init_args": widths}
    if values["vision_pixels"] is not None:
        pixels = {"max_pixels": values["vision_pixels"]}
        chunking = {"class_path": "lightning_grpo.callbacks.VisionChunking", "init_args": pixels}
        settings["trainer"] = {"callbacks": [chunking]}
    return yaml.safe_dump(settings, sort_keys=False)
