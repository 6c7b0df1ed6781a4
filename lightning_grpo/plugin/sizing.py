"""Sizes that suit the device and what is free on it. `MemoryAutotune` builds on this."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning as L
import torch

from lightning_grpo.distributed import local
from lightning_grpo.log import log
from lightning_grpo.memory import plan, tuning
from lightning_grpo.memory.meter import free_bytes
from lightning_grpo.memory.tuning import TunedUpdate
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.plugin.loops import callbacks_of, is_fitting, prompt_data, ranks_of
from lightning_grpo.plugin.start_up import GIB, in_words
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Prompt
from lightning_grpo.reporting.results import Results
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.rollout.local import graphs
from lightning_grpo.settings import Sizes
from lightning_grpo.update.updater import Updater

BACK_OFF = 4
UNKNOWN_PROMPT = 512  # tokens, for a user's own DataLoader


def _optimizer_copies(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    """How many times the trainable weights' size it will come to take, with their gradients."""
    settings = optimizer.defaults
    moments = bool(settings["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 2
    foreach = settings.get("foreach")
    if foreach is None:  # off a CPU, torch by default steps all weights at once, through a temporary of their size
        foreach = device.type != "cpu" and not settings.get("fused")
    return 1 + (0 if optimizer.state else moments) + (foreach and moments > 1)


@dataclass(frozen=True)
class SizedRun:
    """The run whose sizes are being chosen."""

    trainer: L.Trainer
    updater: Updater
    known_prompts: list[Prompt]  # some of the data, the longest among them
    results: Results
    rollout: Rollout | None  # None in supervised training
    workload: Callable[[bool], plan.Workload]  # of a training step, or else of a validation's

    @property
    def policy(self) -> Policy:
        return self.updater.policy

    def standing_bytes(self, training: bool) -> int:
        """What does not exist yet, and will not depend on any size."""
        standing = tuning.gathered_at_once(self.policy)
        if training:
            trainable = sum(local(weight).nbytes for weight in self.policy.trainable().values())
            for optimizer in self.trainer.optimizers:
                standing += _optimizer_copies(optimizer, self.policy.network.device) * trainable
        return standing


class Sizing(GRPOCallback):
    """Widens generation, and on an accelerator the update's passes, to fill half of what is free.

    It alone changes the policy's sizes. They move the last bits of a result, so a checkpoint records them, and a
    resumed run keeps them while they fit.
    """

    headroom = 0.5
    tunes_tower = False
    budget_gib: float | None = None

    def __init__(self) -> None:
        self.predicted_bytes: dict[str, float] = {}  # the peak of each phase, on top of the loaded model
        self._patience = 1  # the batches for which a shortage keeps the sizes down
        self._batches_left = 0
        self.setup()

    def setup(self, *_: Any, **__: Any) -> None:
        self.saved: dict[str, Any] = {}  # a checkpoint's sizes, until they are taken
        self._policy: Policy | None = None
        self._run: SizedRun | None = None
        self._tuned: Sizes | None = None  # while a shortage keeps the sizes in force below them

    def begin(self, trainer: L.Trainer, policy: Policy, rollout: Rollout | None) -> None:
        """Before the start-up checks: takes the sizes that the user has set on the engine and on callbacks."""
        self._policy = policy
        sizes = policy.network.sizes.pinned(**rollout.pinned_sizes() if rollout else {})
        for callback in callbacks_of(trainer, GRPOCallback):
            sizes = callback.first_sizes(sizes)
        policy.network.sizes = sizes

    def tune(self, run: SizedRun) -> None:
        self._run = run
        network = run.policy.network
        saved = self.saved if is_fitting(run.trainer) else {}
        self.saved = {}
        sizes = network.sizes.suggested(**saved)
        if saved:
            old = self._forecast(run, replace(sizes, chosen_by_user=frozenset(sizes.values())))
            # Half of the headroom may go, since what is free is never quite the same twice.
            if old.needed - old.kept <= self.room(old.free, old.kept, self.headroom / 2):
                self._settle_on(run, sizes)
                return
        forecast = self._forecast(run, sizes)
        self._settle_on(run, forecast.sizes)
        self.review(run, forecast)
        if saved and forecast.sizes != sizes and run.trainer.is_global_zero:
            message = "The checkpoint's sizes need %s, and %s is free. They are tuned again."
            log.warning(message, in_words(old.needed), in_words(old.free))

    @staticmethod
    def _settle_on(run: SizedRun, sizes: Sizes) -> None:
        run.policy.network.sizes = sizes
        if run.policy.plan.fused is not None:  # MLPs in slices take another form of it
            run.updater.recovery.attempt("start-up", partial(run.policy.fuse, ranks_of(run.trainer)))

    def _forecast(self, run: SizedRun, sizes: Sizes) -> plan.Forecast:
        training = is_fitting(run.trainer)
        ranks = ranks_of(run.trainer)
        free = free_bytes(run.policy.network.device, run.trainer.num_devices)
        if run.rollout is not None:
            free -= run.rollout.reserved_bytes("update")
        if self.budget_gib is not None:
            free = min(free, int(self.budget_gib * GIB))
        free = min(ranks.gather(free))
        kept = ranks.most(run.standing_bytes(training))
        room = self.room(free, kept, self.headroom)
        work = run.workload(training)
        attempt = partial(run.updater.recovery.attempt, "start-up")

        shown = next((prompt for prompt in run.known_prompts if prompt.images is not None), None)
        if shown is not None and self.tunes_tower:
            sizes = attempt(partial(tuning.tune_tower, run.policy, sizes, shown, room))
        self.predicted_bytes = {}
        if run.rollout is not None:
            sizes, peak = attempt(partial(self._tune_generation, run, sizes, work, room))
            self.predicted_bytes["generation"] = kept + peak
        if training:
            update = attempt(partial(self.tune_update, run, sizes, work, room))
            sizes = update.sizes
            self.predicted_bytes["update"] = kept + update.peak
        if run.updater.teacher is not None and run.updater.teacher.own_model is not None:
            peak = attempt(partial(tuning.tune_teacher, run.updater.teacher, sizes, work, room))
            self.predicted_bytes["teacher"] = kept + peak
        if training and isinstance(run.rollout, TransformersRollout):
            sizes = self._with_kept_graphs(run, sizes, kept, room)
        needed = max(ranks.gather(max(self.predicted_bytes.values(), default=0)))
        return plan.Forecast(sizes, work, free, kept, needed)

    def _with_kept_graphs(self, run: SizedRun, sizes: Sizes, kept: int, room: float) -> Sizes:
        """Recording graphs anew matters only to a short rollout, whose cache is small."""
        held = self.predicted_bytes["generation"] - kept
        beside = {phase: peak + held for phase, peak in self.predicted_bytes.items() if phase != "generation"}
        can_capture = run.policy.network.device.type in graphs.RECORDERS and not run.policy.sharded
        sizes = sizes.suggested(keep_graphs=can_capture and held <= room / 4 and max(beside.values()) <= kept + room)
        if sizes.keep_graphs:
            self.predicted_bytes |= beside
        return sizes

    @staticmethod
    def _tune_generation(run: SizedRun, sizes: Sizes, work: plan.Workload, room: float) -> tuple[Sizes, float]:
        assert run.rollout is not None
        if not isinstance(run.rollout, TransformersRollout):
            # An engine that sleeps must find room beside the optimizer's state when it wakes.
            return sizes, run.rollout.reserved_bytes("generation") - run.rollout.reserved_bytes("update")
        rollouts = [work]
        data = prompt_data(run.trainer)
        if data is not None and "val" in data.feeds:
            rollouts.append(run.workload(False))
        return tuning.tune_generation(run.rollout, sizes, rollouts, room)

    def on_out_of_memory(self, phase: str) -> bool:
        if phase == "start-up" or self._run is None:
            return False
        network = self._run.policy.network
        rollout = self._run.rollout
        frees_graphs = network.sizes.keep_graphs and phase != "generation"
        changes = {"keep_graphs": False} if frees_graphs else self.shrink(self._run, phase)
        if not changes:
            return False
        if self._tuned is None:
            self._tuned = network.sizes
            self._batches_left = self._patience
            self._patience *= BACK_OFF
        network.sizes = replace(network.sizes, **changes)
        if frees_graphs and rollout is not None:
            rollout.rest()
        listed = ", ".join(f"{name}={value}" for name, value in changes.items())
        log.warning("Out of memory in %s. Trying again with %s.", phase, listed)
        return True

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """A shortage may pass. While it keeps coming back, the tuned sizes are tried ever less often."""
        if self._tuned is None:
            self._patience = max(1, self._patience - 1)
            return
        self._batches_left -= 1
        if self._batches_left <= 0 and self._policy is not None:
            self._policy.network.sizes = self._tuned
            self._tuned = None

    # What `MemoryAutotune` does otherwise

    def room(self, free: float, kept: float, headroom: float) -> float:
        """What a phase may take."""
        return (free - kept) * (1 - headroom)

    def tune_update(self, run: SizedRun, sizes: Sizes, work: plan.Workload, room: float) -> TunedUpdate:
        if run.policy.network.device.type == "cpu":
            return TunedUpdate(sizes)
        return tuning.widen_update(run.policy, sizes, work, room)

    def review(self, run: SizedRun, forecast: plan.Forecast) -> None:
        """Tells the user what they should know of the chosen sizes."""
        gathers_each_token = run.policy.sharded and not forecast.sizes.gather_weights
        if gathers_each_token and isinstance(run.rollout, TransformersRollout) and run.trainer.is_global_zero:
            log.warning("The whole model does not fit a device, so each token gathers it. A vLLM server is far faster.")

    def shrink(self, run: SizedRun, phase: str) -> dict[str, Any]:
        """The sizes to change after this phase has run out of memory."""
        return {}

    # Checkpoints

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles callbacks to spawn ranks, and an earlier run's threads cannot go along."""
        return vars(self) | {"_run": None, "_policy": None}

    def state_dict(self) -> dict[str, Any]:
        return {} if self._policy is None else {"sizes": (self._tuned or self._policy.network.sizes).values()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Without the tuner, the ways to save memory are the user's to set and to unset.
        self.saved = {name: size for name, size in state_dict["sizes"].items() if name in tuning.WIDTHS}
