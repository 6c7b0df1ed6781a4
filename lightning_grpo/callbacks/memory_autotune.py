"""Fits the batch and chunk sizes to the memory that is free."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning as L
import torch

from lightning_grpo.data import PromptDataModule
from lightning_grpo.errors import require
from lightning_grpo.memory import plan, tuning
from lightning_grpo.memory.free import free_bytes
from lightning_grpo.messages import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.policy.settings import Sizes
from lightning_grpo.policy.shadow import shadow
from lightning_grpo.policy.sharding import local
from lightning_grpo.rollout import TransformersRollout

GIB = 2**30
UNKNOWN_PROMPT = 512  # tokens, for a user's own DataLoader


def _size(count: float) -> str:
    unit, name = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{count / unit:.1f} {name}"


@dataclass(frozen=True)
class _Forecast:
    """Bytes on top of the loaded model."""

    work: plan.Workload
    free: int
    kept: int  # for gradients and optimizer state
    needed: float  # at the peak, `kept` included
    per_token: float | None  # in the update

    @property
    def in_words(self) -> tuple[str, str]:
        return _size(self.needed), _size(self.free)


class MemoryAutotune(L.Callback):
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
        self.predicted_bytes: dict[str, float] = {}  # the peak of each phase, on top of the loaded model
        self._sizes: Sizes | None = None
        self._saved: dict[str, Any] = {}
        self._undo = ExitStack()

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        remedy = partial(self._shrink, pl_module)
        pl_module.recovery.for_memory.append(remedy)
        self._undo.callback(pl_module.recovery.for_memory.remove, remedy)
        self._sizes, self._saved = pl_module.sizes, {}

    def on_fit_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        pl_module.prepare()
        if not (self._saved and self._keep_saved(trainer, pl_module)):
            self._report(trainer, pl_module, self._tune(trainer, pl_module, training=True))

    def on_validation_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            pl_module.prepare()
            self._report(trainer, pl_module, self._tune(trainer, pl_module, training=False))

    def _keep_saved(self, trainer: L.Trainer, module: GRPOModule) -> bool:
        """Takes a checkpoint's sizes if they still fit: others would round differently from the run that is resumed."""
        module.sizes.suggest(**self._saved)
        with shadow(module.sizes, chosen_by_user=set(module.sizes.values())):
            forecast = self._tune(trainer, module, training=True)
        # Half of the headroom may go, since what is free is never quite the same twice.
        fits = forecast.needed <= forecast.free * (1 - self.headroom / 2)
        if not fits and trainer.is_global_zero:
            log.warning("The checkpoint's sizes need %s, and %s is free. They are tuned again.", *forecast.in_words)
        return fits

    def _tune(self, trainer: L.Trainer, module: GRPOModule, training: bool) -> _Forecast:
        policy, rollout, attempt = module.loaded_policy(), module.rollout, partial(module.recovery.attempt, "start-up")
        free = free_bytes(module.device, trainer.num_devices) - rollout.reserved_bytes("update")
        free = min(module.ranks.gather(min(free, int((self.budget_gib or float(free)) * GIB))))
        kept = max(module.ranks.gather(sum(self._standing_bytes(trainer, module, training))))
        room, work = free * (1 - self.headroom) - kept, self._workload(trainer, module, training)
        if shown := next((prompt for prompt in module.known_prompts if prompt.pictures is not None), None):
            attempt(partial(tuning.tune_tower, policy, shown, room))
        if isinstance(rollout, TransformersRollout):
            peaks = {"generation": attempt(partial(tuning.tune_generation, policy, rollout.decoder, work, room))}
        else:  # an engine that sleeps must find room beside the optimizer's state when it wakes
            peaks = {"generation": rollout.reserved_bytes("generation") - rollout.reserved_bytes("update")}
        per_token = None
        if training:
            peaks["update"], per_token = attempt(partial(tuning.tune_update, policy, module.ranks, work, room))
        self.predicted_bytes = {phase: kept + peak for phase, peak in peaks.items()}
        return _Forecast(work, free, kept, max(module.ranks.gather(kept + max(peaks.values()))), per_token)

    @staticmethod
    def _report(trainer: L.Trainer, module: GRPOModule, forecast: _Forecast) -> None:
        work, (needed, free) = forecast.work, forecast.in_words
        kept = f"{_size(forecast.kept)} of it for gradients and optimizer state"
        if forecast.needed > forecast.free:
            pinned = "".join(f"unset {name}; " for name in sorted(module.sizes.chosen_by_user))
            pinned += "" if isinstance(module.rollout, TransformersRollout) else "give the engine less memory; "
            raise torch.OutOfMemoryError(
                f"A prompt of {work.prompt} tokens with {work.completion} new ones needs {needed} ({kept}), and {free} "
                f"is free. What would help: {pinned}lower max_new_tokens or max_prompt_length; use lora, 4-bit weights "
                "or bf16; shard with FSDP2."
            )
        if trainer.is_global_zero:
            token = "" if forecast.per_token is None else f"a token costs {_size(forecast.per_token)} in the update; "
            log.info(
                "MemoryAutotune: %s free, %s; %spredicted peak %s.\n%s", free, kept, token, needed, as_yaml(module)
            )

    @staticmethod
    def _workload(trainer: L.Trainer, module: GRPOModule, training: bool) -> plan.Workload:
        data, sampling = trainer.datamodule, module.sampling if training else module.val_sampling  # type: ignore[attr-defined]
        prompts = 64
        if isinstance(data, PromptDataModule):
            prompts = data.batch_size if training else data.val_batch_size or data.batch_size
        longest = max((len(prompt.ids) for prompt in module.known_prompts), default=UNKNOWN_PROMPT)
        window = trainer.accumulate_grad_batches if training else 1
        return plan.Workload(longest, sampling.max_new_tokens, sampling.num_generations, prompts * window)

    @staticmethod
    def _standing_bytes(trainer: L.Trainer, module: GRPOModule, training: bool) -> Iterator[int]:
        """What does not exist yet, and will not depend on any size."""
        policy = module.loaded_policy()
        for optimizer in trainer.optimizers if training else ():
            moments = bool(optimizer.defaults["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 2
            yield (1 + moments) * sum(local(weight).nbytes for weight in policy.trainable().values())
        if policy.sharded:  # the root and two layers are gathered at a time, with their gradients
            units = [
                [p.nbytes * (1 + p.requires_grad) for p in unit.parameters()]
                for unit in (policy, *policy.network.layers)
            ]
            everything, *layers = map(sum, units)
            yield everything - sum(layers) + 2 * max(layers, default=0)

    def _shrink(self, module: GRPOModule, phase: str) -> bool:
        if phase == "start-up":
            return False
        work = self._workload(module.trainer, module, module.trainer.training)
        if phase != "generation" and module.groups:  # the lengths are known by now
            prompt = max(len(group.prompt.ids) for group in module.groups)
            longest = max(len(group.prompt.ids) + len(c.ids) for group in module.groups for c in group.completions)
            work = plan.Workload(prompt, longest - prompt, work.generations, work.prompts)
        if changes := plan.shrunk(module.loaded_policy().network, phase, work):
            vars(module.sizes).update(changes)
            module.loaded_policy().check_for(0)
            listed = ", ".join(f"{name}={value}" for name, value in changes.items())
            log.warning("Out of memory in %s. Trying again with %s.", phase, listed)
        return bool(changes)

    def teardown(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: L.Trainer, pl_module: Any, exception: BaseException) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._sizes is None else {"sizes": self._sizes.values()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["sizes"]


def as_yaml(module: GRPOModule) -> str:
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
