"""Fits the batch and chunk sizes to the memory that is free."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning as L
import torch

from lightning_grpo.data import PromptDataModule
from lightning_grpo.errors import is_out_of_memory, require
from lightning_grpo.memory import costs, plan
from lightning_grpo.memory.free import free_bytes
from lightning_grpo.messages import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.policy.settings import Sizes
from lightning_grpo.policy.shadow import shadow
from lightning_grpo.policy.sharding import local
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.shared_decoder import SharedDecoder

GIB = 2**30
UNKNOWN_PROMPT = 512  # tokens, for a user's own DataLoader


def _size(count: float) -> str:
    unit, name = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{count / unit:.1f} {name}"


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
        if self._saved:  # other sizes would round differently from the run that is resumed
            pl_module.sizes.suggest(**self._saved)
        else:
            self._tune(trainer, pl_module, training=True)

    def on_validation_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            pl_module.prepare()
            self._tune(trainer, pl_module, training=False)

    def _tune(self, trainer: L.Trainer, module: GRPOModule, training: bool) -> None:
        free = free_bytes(module.device, trainer.num_devices) - module.rollout.reserved_bytes("update")
        free = min(module.ranks.gather(min(free, int((self.budget_gib or float(free)) * GIB))))
        kept = sum(self._standing_bytes(trainer, module, training))
        room, work = free * (1 - self.headroom) - kept, self._workload(trainer, module, training)
        notes = [f"{_size(free)} free, {_size(kept)} of it for gradients and optimizer state"]
        policy, self.predicted_bytes = module.loaded_policy(), {}
        if shown := next((prompt for prompt in module.known_prompts if prompt.pictures is not None), None):
            per_pixel = module.recovery.attempt("start-up", partial(costs.measure_pixel, policy, shown))
            module.sizes.suggest(vision_pixels=max(1, int(room / 2 / per_pixel)))
        if isinstance(module.rollout, TransformersRollout):
            self.predicted_bytes["generation"] = kept + self._tune_generation(module, module.rollout, work, room)
        else:  # an engine that sleeps must find room beside the optimizer's state when it wakes
            reserved = module.rollout.reserved_bytes
            self.predicted_bytes["generation"] = kept + reserved("generation") - reserved("update")
        if training:
            peak, per_token = self._tune_update(module, work, room)
            self.predicted_bytes["update"] = kept + peak
            notes.append(f"a token costs {_size(per_token)} in the update")
        needed = max(self.predicted_bytes.values(), default=0)
        if needed > free:
            pinned = "".join(f"unset {name}; " for name in sorted(module.sizes.chosen_by_user))
            pinned += "" if isinstance(module.rollout, TransformersRollout) else "give the engine less memory; "
            raise torch.OutOfMemoryError(
                f"A prompt of {work.prompt} tokens with {work.completion} new ones needs {_size(needed)} "
                f"({_size(kept)} of it for gradients and optimizer state), and {_size(free)} is free. What would help: "
                f"{pinned}lower max_new_tokens or max_prompt_length; use lora, 4-bit weights or bf16; shard with FSDP2."
            )
        if trainer.is_global_zero:
            log.info("MemoryAutotune: %s; predicted peak %s.\n%s", "; ".join(notes), _size(needed), as_yaml(module))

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

    @staticmethod
    def _tune_generation(module: GRPOModule, rollout: TransformersRollout, work: plan.Workload, room: float) -> float:
        policy, sizes = module.loaded_policy(), module.sizes
        cost = module.recovery.attempt("start-up", partial(costs.measure_generation, policy, rollout.decoder))
        peak = partial(plan.generation_peak, policy.network, work, cost, isinstance(rollout.decoder, SharedDecoder))
        sizes.suggest(prefill_tokens=plan.largest(lambda tokens: tokens * cost.prefill_per_token <= room / 4, 64, 8192))
        rows = work.prompts * work.generations
        sizes.suggest(generation_batch=plan.largest(lambda n: peak(n, sizes.prefill_tokens) <= room, 1, rows))
        return peak(min(rows, sizes.generation_batch), sizes.prefill_tokens)

    @staticmethod
    def _tune_update(module: GRPOModule, work: plan.Workload, room: float) -> tuple[float, float]:
        """Goes down the savings only while a slower one could fit at all, or win by repeating fewer prompts."""
        policy, sizes = module.loaded_policy(), module.sizes
        network, off = policy.network, {name: Sizes().values()[name] for name in plan.SAVINGS[-1][0]}
        sizes.suggest(head_tile=plan.choose_tile(network, room))
        fewest = network.layout.tokens([work.samples()[: work.generations]]) * min(work.prompts, 64)
        found: list[tuple[tuple[bool, float], dict[str, Any], plan.UpdatePlan, float]] = []
        for savings, slowdown in plan.SAVINGS:
            settings = {name: value for name, value in (off | savings).items() if name not in sizes.chosen_by_user}
            offloads = settings.get("offload_activations")
            useless = offloads and (
                module.device.type == "cpu" or not settings.get("gradient_checkpointing", sizes.gradient_checkpointing)
            )
            if useless or any(settings == tried or score <= (False, fewest * slowdown) for score, tried, *_ in found):
                continue
            with shadow(sizes, **settings):
                try:
                    policy.check_for(0)
                    cost = costs.measure_update(policy, module.ranks)
                except (RuntimeError, MemoryError) as error:
                    if policy.sharded or not is_out_of_memory(error) or (savings is plan.SAVINGS[-2][0] and not found):
                        raise
                    continue
                # The probe's slices are tiny. A real one is no larger than the same tokens in a layer that is whole.
                sliced = min(sizes.mlp_slice_tokens or 0, work.sequence)
                wide = max(0.0, found[-1][3] - cost.per_token) * sliced if found else 0.0
                update = plan.plan_update(network, work, cost, room - wide)
            update = plan.UpdatePlan(update.micro_batch_tokens, update.peak + wide, update.tokens_computed)
            score = (True, update.peak) if update.peak > room else (False, update.tokens_computed * slowdown)
            found.append((score, settings, update, cost.per_token))
        _, settings, update, per_token = min(found, key=lambda option: option[0])
        sizes.suggest(**settings, micro_batch_tokens=update.micro_batch_tokens)
        return update.peak, per_token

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
