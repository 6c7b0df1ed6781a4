"""Sizes that suit the device and what is free on it. `MemoryAutotune` builds on this."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch

from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.distributed.sharding import local
from lightning_grpo.errors import visible
from lightning_grpo.log import log
from lightning_grpo.memory import plan, tuning
from lightning_grpo.memory.free import free_bytes
from lightning_grpo.memory.tuning import TunedUpdate
from lightning_grpo.model.anatomy import expert_parameters
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.policy.policy import Policy
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.settings import Sizes

GIB = 2**30
UNKNOWN_PROMPT = 512  # tokens, for a user's own DataLoader


def in_words(count: float) -> str:
    unit, name = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{count / unit:.1f} {name}"


def describe_model(policy: Policy, trainer: L.Trainer) -> str:
    """For the start-up line. The memory is this rank's."""
    base = policy.network.base
    device = policy.network.device
    weights = list(policy.model.parameters())
    count = sum(weight.numel() * (2 * weight.element_size() if is_quantised(weight) else 1) for weight in weights)
    trained = sum(w.numel() for w in weights if w.requires_grad)
    size = sum(local(w).nbytes for w in weights)
    where = f"{trainer.world_size} × {device.type}" if trainer.world_size > 1 else device.type
    trainable = f" of which {trained / 1e6:,.1f}M are trainable" if trained else ""
    if trained and (experts := expert_parameters(base)):
        trainable += " (the experts train)" if any(w.requires_grad for w in experts) else " (the experts are frozen)"
    return (
        f"{visible(str(base.name_or_path or type(base).__name__))}, {count / 1e6:,.1f}M weights{trainable}, "
        f"in {trainer.precision} on {where}. They take {in_words(size)}, and "
        f"{in_words(free_bytes(device, trainer.num_devices))} are free"
    )


def workload(trainer: L.Trainer, module: Any, training: bool) -> plan.Workload:
    data = trainer.datamodule
    sampling = module.sampling if training else module.val_sampling  # type: ignore[attr-defined]
    prompts = 64
    if isinstance(data, PromptDataModule):
        prompts = data.batch_size if training else data.val_batch_size or data.batch_size
    longest = max((len(prompt.ids) for prompt in module.prepare().known_prompts), default=UNKNOWN_PROMPT)
    window = trainer.accumulate_grad_batches if training else 1
    return plan.Workload(longest, sampling.max_new_tokens, sampling.num_generations, prompts * window)


def _optimizer_copies(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    """How many times the trainable weights' size it will come to take, with their gradients."""
    settings = optimizer.defaults
    moments = bool(settings["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 2
    # Off a CPU, torch by default steps all weights at once, through a temporary of their size.
    foreach = settings.get("foreach")
    foreach = device.type != "cpu" and not settings.get("fused") if foreach is None else foreach
    return 1 + (0 if optimizer.state else moments) + (foreach and moments > 1)


def standing_bytes(trainer: L.Trainer, module: Any, training: bool) -> Iterator[int]:
    """What does not exist yet, and will not depend on any size."""
    policy = module.loaded_policy()
    if training:
        for optimizer in trainer.optimizers:
            trainable = sum(local(weight).nbytes for weight in policy.trainable().values())
            yield _optimizer_copies(optimizer, module.device) * trainable
    yield tuning.gathered_at_once(policy)


class Sizing(GRPOCallback):
    """Widens generation, and on an accelerator the update's passes, to fill half of what is free.

    Sizes move the last bits of a result, so a checkpoint records them, and a resumed run keeps them while they fit.
    """

    headroom = 0.5
    budget_gib: float | None = None

    def __init__(self) -> None:
        self.predicted_bytes: dict[str, float] = {}  # the peak of each phase, on top of the loaded model
        self._module: Any = None
        self._saved: dict[str, Any] = {}

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        self._module = pl_module
        self._saved = {}

    def on_fit_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        pl_module.prepare()
        saved = self._saved
        self._saved = {}
        sizes = pl_module.sizes.suggested(**saved)
        if saved:
            old = self._tune(trainer, pl_module, replace(sizes, chosen_by_user=frozenset(sizes.values())), True)
            # Half of the headroom may go, since what is free is never quite the same twice.
            if old.needed - old.kept <= self.room(old.free, old.kept, self.headroom / 2):
                return pl_module.loaded_policy().network.resize(sizes)
        self.adopt(trainer, pl_module, self._tune(trainer, pl_module, sizes, training=True))
        if saved and pl_module.sizes != sizes and trainer.is_global_zero:
            needed = in_words(old.needed)
            free = in_words(old.free)
            log.warning("The checkpoint's sizes need %s, and %s is free. They are tuned again.", needed, free)

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        if self._saved:  # under FSDP2, Lightning loads the checkpoint only after `on_fit_start`
            self.on_fit_start(trainer, pl_module)

    def on_validation_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            pl_module.prepare()
            self.adopt(trainer, pl_module, self._tune(trainer, pl_module, pl_module.sizes, training=False))

    def room(self, free: float, kept: float, headroom: float) -> float:
        """What a phase may take."""
        return (free - kept) * (1 - headroom)

    def _tune(self, trainer: L.Trainer, module: Any, sizes: Sizes, training: bool) -> plan.Forecast:
        rollout = module.rollout
        ranks = module.ranks
        free = free_bytes(module.device, trainer.num_devices) - rollout.reserved_bytes("update")
        free = min(ranks.gather(min(free, int((self.budget_gib or float(free)) * GIB))))
        kept = ranks.most(sum(standing_bytes(trainer, module, training)))
        room = self.room(free, kept, self.headroom)
        work = workload(trainer, module, training)
        attempt = partial(module.prepare().collector.recovery.attempt, "start-up")
        sizes = attempt(partial(self.tune_tower, module, sizes, room))
        if isinstance(rollout, TransformersRollout):
            validates = "val" in getattr(trainer.datamodule, "feeds", ())  # type: ignore[attr-defined]
            rollouts = [work, *([workload(trainer, module, False)] if validates else [])]
            sizes, peak = attempt(partial(tuning.tune_generation, rollout, sizes, rollouts, room))
        else:  # an engine that sleeps must find room beside the optimizer's state when it wakes
            peak = rollout.reserved_bytes("generation") - rollout.reserved_bytes("update")
        update = attempt(partial(self.tune_update, module, sizes, work, room)) if training else TunedUpdate(sizes)
        self.predicted_bytes = {"generation": kept + peak} | ({"update": kept + update.peak} if training else {})
        if (teacher := module.prepare().updater.teacher) is not None:
            self.predicted_bytes["teacher"] = kept + attempt(
                partial(tuning.tune_teacher, teacher, update.sizes, work, room)
            )
        needed = max(ranks.gather(max(self.predicted_bytes.values())))
        return plan.Forecast(update.sizes, work, free, kept, needed)

    def tune_tower(self, module: Any, sizes: Sizes, room: float) -> Sizes:
        return sizes

    def tune_update(self, module: Any, sizes: Sizes, work: plan.Workload, room: float) -> TunedUpdate:
        on_cpu = module.device.type == "cpu"
        return TunedUpdate(sizes) if on_cpu else tuning.widen_update(module.loaded_policy(), sizes, work, room)

    def adopt(self, trainer: L.Trainer, module: Any, forecast: plan.Forecast) -> None:
        module.loaded_policy().network.resize(forecast.sizes)
        ungathered = module.loaded_policy().sharded and not module.sizes.gather_weights
        if ungathered and isinstance(module.rollout, TransformersRollout) and trainer.is_global_zero:
            log.warning("The whole model does not fit a device, so each token gathers it. A vLLM server is far faster.")

    def state_dict(self) -> dict[str, Any]:
        return {} if self._module is None else {"sizes": self._module.sizes.values()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Without the tuner, the ways to save memory are the user's to set and to unset.
        self._saved = {name: size for name, size in state_dict["sizes"].items() if name in tuning.WIDTHS}
