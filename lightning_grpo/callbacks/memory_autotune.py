"""Fits the batch and chunk sizes to the memory that is free."""

import json
from dataclasses import replace
from typing import Any

import lightning as L
import torch

from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.memory import plan, tuning
from lightning_grpo.memory.free import free_bytes
from lightning_grpo.module import GRPOModule
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.settings import Sizes
from lightning_grpo.training.sizing import Sizing, in_words, workload


class MemoryAutotune(Sizing):
    """Measures what a token costs on this model, and sets every size that the user has not.

    When a phase runs out of memory all the same, it shrinks the sizes, the user's too, and the work is repeated.

    Args:
        budget_gib: What a step may take on each device, on top of the loaded model. By default all that is free.
        headroom: The share of that to leave for the allocator's waste and for kernels' scratch space.
    """

    def __init__(self, budget_gib: float | None = None, headroom: float = 0.2) -> None:
        require(budget_gib is None or budget_gib > 0, f"budget_gib={budget_gib} must be above 0.")
        require(0 <= headroom < 1, f"headroom={headroom} must be at least 0 and below 1.")
        self.budget_gib, self.headroom = budget_gib, headroom
        super().__init__()

    def room(self, free: float, kept: float, headroom: float) -> float:
        return free * (1 - headroom) - kept

    def tune_tower(self, module: GRPOModule, sizes: Sizes, room: float) -> Sizes:
        shown = next((prompt for prompt in module.prepare().known_prompts if prompt.images is not None), None)
        return sizes if shown is None else tuning.tune_tower(module.loaded_policy(), sizes, shown, room)

    def tune_update(self, module: GRPOModule, sizes: Sizes, work: plan.Workload, room: float) -> tuning.TunedUpdate:
        host_room = min(module.ranks.gather(free_bytes(torch.device("cpu"), module.trainer.num_devices)))
        return tuning.tune_update(module.loaded_policy(), sizes, work, room, host_room * (1 - self.headroom))

    def adopt(self, trainer: L.Trainer, module: GRPOModule, forecast: plan.Forecast) -> None:
        super().adopt(trainer, module, forecast)
        work, needed, free = forecast.work, in_words(forecast.needed), in_words(forecast.free)
        kept = f"{in_words(forecast.kept)} of it for gradients and optimizer state"
        if forecast.needed > forecast.free:
            pinned = "".join(f"unset {name}; " for name in sorted(module.sizes.chosen_by_user))
            pinned += "" if isinstance(module.rollout, TransformersRollout) else "give the engine less memory; "
            raise torch.OutOfMemoryError(
                f"A prompt of {work.prompt} tokens with {work.completion} new ones needs {needed} ({kept}), and {free} "
                f"is free. What would help: {pinned}lower max_new_tokens or max_prompt_length; use lora, 4-bit weights "
                "or bf16; shard with FSDP2."
            )
        if trainer.is_global_zero:
            token = f"a token costs {in_words(forecast.per_token)} in the update; " if forecast.per_token else ""
            log.info("MemoryAutotune: %s free, %s; %spredicted peak %s.\n%s", free, kept, token, needed, _yaml(module))

    def on_out_of_memory(self, phase: str) -> bool:
        if phase == "start-up":
            return False
        module, policy = self._module, self._module.loaded_policy()
        work = workload(module.trainer, module, module.trainer.training)
        if phase != "generation" and module.groups:  # the lengths are known by now
            prompt = max(len(group.prompt.ids) for group in module.groups)
            longest = max(len(group.prompt.ids) + len(c.ids) for group in module.groups for c in group.completions)
            work = plan.Workload(prompt, longest - prompt, work.generations, work.prompts)
        host_room = free_bytes(torch.device("cpu"), module.trainer.num_devices)
        if changes := plan.shrunk(policy.network, phase, work, host_room):
            policy.network.resize(replace(module.sizes, **changes))
            policy.check_slices(module.sizes)
            listed = ", ".join(f"{name}={value}" for name, value in changes.items())
            log.warning("Out of memory in %s. Trying again with %s.", phase, listed)
        return bool(changes)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["sizes"]


def _yaml(module: GRPOModule) -> str:
    """The sizes in force, as settings for a config file."""
    values, pinned = module.sizes.values(), module.sizes.chosen_by_user

    def line(indent: int, key: str, name: str = "") -> str:
        setting = f"{' ' * indent}{key}: {json.dumps(values[name or key])}"
        return f"{setting:<40}# {'yours' if (name or key) in pinned else 'tuned'}"

    memory = ("gradient_checkpointing", "mlp_slice_tokens", "offload_activations", "head_tile", "prefill_tokens")
    lines = ["model:", line(2, "micro_batch_tokens"), "  memory:", *(line(4, name) for name in memory)]
    if isinstance(module.rollout, TransformersRollout):
        lines += ["  rollout:", "    class_path: lightning_grpo.rollout.TransformersRollout", "    init_args:"]
        lines.append(line(6, "max_batch_size", "generation_batch"))
    if values["vision_pixels"] is not None:
        lines += ["trainer:", "  callbacks:", "    - class_path: lightning_grpo.callbacks.VisionChunking"]
        lines += ["      init_args:", line(8, "max_pixels", "vision_pixels")]
    return "\n".join(lines)
