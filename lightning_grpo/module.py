"""The LightningModule: Lightning's hooks, in the order in which they run."""

import math
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import lightning as L
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_grpo.checkpoint import defaults, exports, folders, storage
from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.checkpoint.job import Job
from lightning_grpo.collect.lookahead import NEEDS_DATA_MODULE
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_choice, require_counts
from lightning_grpo.model import changes
from lightning_grpo.model.dtypes import Precision
from lightning_grpo.model.export import export
from lightning_grpo.model.loading import ModelSource, load_processor, lora_config, meta_model
from lightning_grpo.model.origin import has_edited_weights, was_resized
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.plugin import assembly, logged, ownership
from lightning_grpo.plugin.boundary import StepBoundary
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.plugin.last_checkpoint import recent_of
from lightning_grpo.plugin.progress import RolloutProgress, replace_default_bar
from lightning_grpo.plugin.sizing import Sizing
from lightning_grpo.plugin.strategies import FailureWatch, check_strategy
from lightning_grpo.plugin.validation import Validation, count_scored
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.reference import Reference
from lightning_grpo.policy.teacher import Teacher, check_same_ids
from lightning_grpo.records import Group, RowId
from lightning_grpo.reporting.settings import described, log_settings
from lightning_grpo.rewards.calls import Caller
from lightning_grpo.rewards.scorer import Scorer
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.settings import Memory, Paths, Sizes
from lightning_grpo.step import Step
from lightning_grpo.update.schedule import NamedSchedule, Schedule, adamw, run_length

if TYPE_CHECKING:  # jsonargparse runs this block, and so a YAML can name these engines without their package
    from lightning_grpo.rollout import VLLMRollout, VLLMServerRollout  # noqa: F401


def _setting(kind: type, given: Any) -> Any:
    """A settings object, from itself, from a dict of its arguments, or by default."""
    return kind(**(given or {})) if given is None or isinstance(given, dict) else given


class GRPOModule(L.LightningModule):
    """Trains a language or vision-language model with GRPO. One batch is one rollout.

    Args:
        model: A hub name, a folder, or a loaded transformers or peft model, which is trained in place.
        rewards: Functions that score completions, or their import paths.
        reward_weights: One for each reward; by default 1.
        processor: The tokenizer or processor, or its name; by default the model's.
        model_kwargs: For `from_pretrained`.
        lora: A peft config, or the arguments of a LoraConfig, whose targets are by default all linear layers.
            Without it, every weight is trained.
        loss: The objective.
        sampling: How completions are drawn.
        rollout: The engine that draws them.
        optimizer: Takes the weights and returns the optimizer. By default AdamW, without weight decay.
        scheduler: Takes the optimizer and returns a scheduler, which steps once a rollout.
        learning_rate: Of the default optimizer; by default 1e-3 / lora_alpha, or without an adapter 1e-6.
        micro_batch_tokens: Tokens in one forward pass of the update. By default 2048, or what MemoryAutotune finds.
        num_iterations: Passes over each rollout.
        steps_per_generation: Optimizer steps in each pass, each on a mini-batch of the rollout.
        dynamic_sampling_rounds: How often in a step to replace groups with no signal by fresh prompts.
        episodes: Tools, an environment or an agent, for multi-turn rollouts.
        val_sampling: For validation. What a dict or a YAML leaves out comes from `sampling`.
        val_metrics: Functions like rewards, which are only logged, in validation.
        train_vision: Whether to train the vision tower. By default full fine-tuning does, and all-linear LoRA does not.
        memory: Ways to save memory.
        paths: Forces a layout or a head, or compiles.
        reward_concurrency: Async reward calls at once.
        reward_timeout: Seconds for one call of a reward. "auto" is 300 if it is async or in threads, and else no limit.
        seed: Of the sampling; by default torch's, as set by `seed_everything`.
        pass_at_k_reward: The name of the reward that counts for pass@k. By default the first that applies to a row.
        max_staleness: Draw each rollout this many steps ahead, so that rewards and generation overlap with the update.
        lr_scheduler_type: One of transformers' schedules, such as "cosine" or "linear", over the Trainer's steps.
        warmup_steps: Steps, or below 1 a share of the run, in which the learning rate rises from 0.
        lr_scheduler_kwargs: For that schedule, such as min_lr_rate.
        reward_retries: How often a reward's call that raised or timed out is made again, after a growing pause.
        reward_threads: Plain rewards of one completion that run at once.
        reward_calls_per_second: A limit for each of your rewards, or for those that it names, over all ranks.
        reward_on_failure: After the retries, "raise" stops the run on an exception and ranks a time-out last.
            "drop" leaves the completion out of its group.
        teacher: A hub name, a folder or a loaded model with the same token ids, towards which each token is pulled.
        teacher_kwargs: For the teacher's `from_pretrained`.
    """

    def __init__(
        self,
        model: Any,
        *,
        rewards: Sequence[Callable[..., Any]] = (),
        reward_weights: list[float] | None = None,
        processor: Any = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: dict[str, Any] | Any = None,
        loss: GRPOLoss | None = None,
        sampling: Sampling | None = None,
        rollout: "Rollout | None" = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        learning_rate: float | None = None,
        micro_batch_tokens: int | None = None,
        num_iterations: int = 1,
        steps_per_generation: int = 1,
        dynamic_sampling_rounds: int = 0,
        episodes: Episodes | None = None,
        val_sampling: dict[str, Any] | Sampling | None = None,
        val_metrics: Sequence[Callable[..., Any]] = (),
        train_vision: bool | None = None,
        memory: Memory | None = None,
        paths: Paths | None = None,
        reward_concurrency: int = 32,
        reward_timeout: float | Literal["auto"] | None = "auto",
        seed: int | None = None,
        pass_at_k_reward: str | None = None,
        max_staleness: int = 0,
        lr_scheduler_type: str = "constant",
        warmup_steps: float = 0,
        lr_scheduler_kwargs: dict[str, Any] | None = None,
        reward_retries: int = 0,
        reward_threads: int = 1,
        reward_calls_per_second: float | dict[str, float] | None = None,
        reward_on_failure: Literal["raise", "drop"] = "raise",
        teacher: Any = None,
        teacher_kwargs: dict[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        require_counts(micro_batch_tokens=micro_batch_tokens, num_iterations=num_iterations)
        require_counts(steps_per_generation=steps_per_generation)
        require_counts(0, dynamic_sampling_rounds=dynamic_sampling_rounds, max_staleness=max_staleness)
        named = isinstance(model, str | PathLike)
        require(named or not model_kwargs, "model_kwargs go to from_pretrained, but this model is loaded. Drop them.")
        usable_rate = learning_rate is None or 0 <= learning_rate < math.inf
        require(usable_rate, f"learning_rate={learning_rate} must be a finite number, and not below 0.")
        require(optimizer is None or learning_rate is None, "Set the learning rate in optimizer, not as learning_rate.")
        self._settings = described(given)
        self.loss: GRPOLoss = _setting(GRPOLoss, loss)
        self.sampling: Sampling = _setting(Sampling, sampling)
        self.val_sampling = val_sampling
        self.rollout: Rollout = _setting(TransformersRollout, rollout)
        self.paths: Paths = _setting(Paths, paths)
        self._first_sizes = Sizes().pinned(micro_batch_tokens=micro_batch_tokens, **asdict(_setting(Memory, memory)))

        rewards = [rewards] if callable(rewards) or isinstance(rewards, str) else list(rewards)
        if episodes:
            for own in episodes.own_rewards:
                rewards = [own, *rewards]
                reward_weights = reward_weights and [1.0, *reward_weights]
        patience = reward_timeout, reward_retries, reward_threads, reward_calls_per_second, reward_on_failure
        self.scorer = Scorer(
            rewards, reward_weights, val_metrics, Caller(reward_concurrency, *patience), pass_at_k_reward
        )
        self._has_default_targets = defaults.names_no_targets(lora)
        if self._has_default_targets:
            lora = lora | {"target_modules": "all-linear"}
        self.source = ModelSource(model, model_kwargs or {}, lora_config(lora), train_vision)
        self.processor = processor
        self.teacher_source = ModelSource(teacher, teacher_kwargs or {}, None, None, frozen=True)
        self.has_teacher = teacher is not None
        require(
            bool(self.teacher_source.name) or not teacher_kwargs, "teacher_kwargs need a teacher's name. Drop them."
        )
        self._processor_name = str(processor) if isinstance(processor, str | PathLike) else None
        self.make_optimizer = optimizer
        self.learning_rate = learning_rate
        if lr_scheduler_type != "constant" or warmup_steps or lr_scheduler_kwargs:
            require(scheduler is None, "Set either scheduler, or lr_scheduler_type and warmup_steps.")
            schedule = NamedSchedule(lr_scheduler_type, warmup_steps, lr_scheduler_kwargs or {})
            scheduler = partial(schedule.make, length=self._run_length)
        self.make_scheduler = scheduler
        self.episodes = episodes
        self.seed = seed
        self.num_iterations = num_iterations
        self.steps_per_generation = steps_per_generation
        self.dynamic_sampling_rounds = dynamic_sampling_rounds
        self.max_staleness = max_staleness
        self.strict_loading = False  # `on_load_checkpoint` checks the weights, with a better message
        self.instance_id = uuid.uuid4()  # a data module goes on where it stopped if this is the same

        self.policy: Policy | None = None
        self.reference: Reference | None = None
        self._teacher: Teacher | None = None
        self.ranks = Ranks()
        self.non_finite_steps = 0
        self.groups: list[Group] = []  # this rank's, from the latest batch
        self.logged: dict[str, float] = {}  # the latest step's metrics
        self.validation: Validation | None = None  # the latest that covered all held-out rows
        self.job = self.job_on(None)
        self.began_unmarked: bool | None = None  # its checkpoint records no job; None until that is known
        self._kept = defaults.Kept()
        self._locks = ownership.Locks()
        self._exported: set[Path] = set()
        self._scored: Counter[str] = Counter()  # in the validation under way
        self._steps_trained = 0
        self._row_maker = RowMaker()  # for a user's own DataLoader
        self._step: Step | None = None
        self._in_flight: dict[RowId, Any] = {}  # a checkpoint's rollouts, until there is a step to take them
        self._schedule: Schedule | None = None
        self._resumed: tuple[dict[str, Any] | None, list[dict[str, Any]]] | None = None  # for `Schedule.resume`

    def __getstate__(self) -> dict[str, Any]:
        """Without the parts of one call of the Trainer, which `setup` makes again."""
        return super().__getstate__() | dict.fromkeys(("_step", "_boundary", "_progress"))

    @property
    def val_sampling(self) -> Sampling:
        given = self._val_sampling
        return replace(self.sampling, **given) if isinstance(given, dict) else given

    @val_sampling.setter
    def val_sampling(self, given: dict[str, Any] | Sampling | None) -> None:
        if isinstance(given, dict):
            for name in given:
                require_choice("a name in val_sampling", name, asdict(self.sampling))
        self._val_sampling = dict(given or {}) if given is None or isinstance(given, dict) else given
        self.val_sampling  # noqa: B018  (which refuses a wrong value)

    @property
    def sizes(self) -> Sizes:
        """Those in force."""
        return self._first_sizes if self.policy is None else self.policy.network.sizes

    @property
    def steps_trained(self) -> int:
        """Also in `validate`, where a new Trainer's count is 0 whatever the checkpoint."""
        fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        return self.global_step if fitting else self._steps_trained

    @property
    def validated_all(self) -> bool:
        """Whether the latest validation covered the held-out rows, which a short sanity check does not."""
        return not self.trainer.sanity_checking or self.trainer.num_sanity_val_steps == math.inf

    @property
    def model(self) -> Any:
        """The transformers or peft model."""
        return self.loaded_policy().model

    def loaded_policy(self) -> Policy:
        if self.policy is None:
            self.configure_model()
        assert self.policy is not None
        return self.policy

    def job_on(self, data: L.LightningDataModule | None) -> Job:
        paths = data.paths() if isinstance(data, PromptDataModule) else []
        return Job.of(self.source, self.scorer.weights, paths)

    # Set-up

    def configure_callbacks(self) -> list[L.Callback]:
        if self.trainer.state.fn == "fit" or not self._steps_trained:
            self.job = self.job_on(self.trainer.datamodule)  # type: ignore[attr-defined]
        replace_default_bar(self.trainer)
        given = self.trainer.callbacks  # type: ignore[attr-defined]
        return [kind() for kind in (FailureWatch, Sizing) if not any(isinstance(callback, kind) for callback in given)]

    def setup(self, stage: str) -> None:
        """Refuses what cannot work, before the model loads."""
        trainer = self.trainer
        check_strategy(trainer)
        Precision.named(trainer.precision)
        has_signal = bool(self.scorer.weights) or self.has_teacher
        require(has_signal, "There is no reward. Pass at least one function in rewards=[...], or a teacher.")
        Arguments.of(self).check(training=stage == "fit")
        preview = assembly.preview(trainer)
        require(bool(preview) or not self.dynamic_sampling_rounds, "Dynamic sampling needs a PromptDataModule.")
        require(bool(preview) or not self.max_staleness or stage != "fit", NEEDS_DATA_MODULE)
        for role, rows in preview.items():
            for row in rows:
                self.scorer.check_columns(row, with_metrics=role == "val")
                if self.episodes is not None:
                    self.episodes.check_columns(row)
        if self.policy is None and self.source.name is not None:
            self.rollout.check_model(partial(meta_model, self.source))
        if self._teacher is None and self.has_teacher:
            model = self.source.model if self.source.name is None else meta_model(self.source)
            check_same_ids(self.teacher_source, load_processor(self.processor, model, self.source))
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.scorer.caller.ranks = trainer.world_size
        self._seed = self.ranks.seed(self.seed)
        self._step = None
        self._in_flight = {}
        self._boundary = StepBoundary(trainer)
        self._resumed = None
        self._progress = RolloutProgress(trainer)
        storage.guard_checkpoints(trainer.strategy, self._check_checkpoint)
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # dropout is off on purpose
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")  # Lightning's own use of torch
        # On one device, Lightning takes the process group that vLLM starts for its own.
        warnings.filterwarnings("ignore", r"It is recommended to use `self.log\('(val/|step|epoch)")
        if stage == "fit":
            self.validation = None
            self._locks.take_checkpoint_folders(trainer)
        else:
            self._log_settings()

    def _log_settings(self) -> None:
        in_force = {"loss": self.loss, "sampling": self.sampling, "val_sampling": self.val_sampling}
        if self.trainer.optimizers:
            group = self.trainer.optimizers[0].param_groups[0]
            in_force |= {"learning_rate": float(group.get("initial_lr", group["lr"]))}
            in_force |= {"lora": self._kept.lora or self.source.lora}
        log_settings(self.trainer, self._settings | in_force)

    def configure_model(self) -> None:
        user_had_it = self.source.name is None or self.policy is not None
        options = self.sizes, self.paths, self.loss.router_aux_loss_coef > 0
        self.policy = assembly.build_policy(self._kept.applied_to(self.source), self.policy, self._trainer, *options)
        self.processor = load_processor(self.processor, self.policy.model, self.source)
        if self.loss.beta and self.reference is None and self._trainer and self.trainer.state.fn == "fit":
            self.reference = Reference(self.policy)
        if self.has_teacher and self._trainer is not None:
            self._teacher = assembly.build_teacher(self.teacher_source, self._teacher, self.policy, self.trainer)
        self._resized = was_resized(self.policy.model, self.source.options)
        self._edited = user_had_it and has_edited_weights(self.policy.model, self.source.options)
        self._identity = checkpoints.identity(self.policy, self._resized)

    def configure_optimizers(self) -> Any:
        weights: list[Tensor] = list(self.loaded_policy().trainable().values())
        if self.make_optimizer is not None:
            optimizer = self.make_optimizer(weights)
        else:
            rates = self.learning_rate, self._kept.learning_rate, defaults.learning_rate(self.model)
            optimizer = adamw(weights, next(rate for rate in rates if rate is not None))
        self._schedule = Schedule(optimizer, self.make_scheduler)
        self._schedule.check_fits(self._resumed and self._resumed[0])
        return self._schedule.for_lightning()

    def _run_length(self) -> int:
        return run_length(self.trainer)

    def resume(self) -> None:
        """Hands on what a checkpoint held for the parts that are built after it loads."""
        assembly.recheck_prompts(Arguments.of(self), self.trainer, self.prepare())
        if (lookahead := self.prepare().lookahead) is not None:
            lookahead.load_state_dict(self._in_flight)
        self._in_flight = {}
        if self._resumed is not None and self._schedule is not None:
            self._schedule.resume(*self._resumed, self.global_step)
        self._resumed = None

    def prepare(self) -> Step:
        """Runs the start-up checks and starts the engine, once for each call of the Trainer."""
        if self._step is None:
            parts = self.loaded_policy(), self.reference, self._teacher, self.source.options, self._progress
            self._step = assembly.build_step(Arguments.of(self), self.trainer, *parts)
        return self._step

    def on_fit_start(self) -> None:
        self.prepare()
        self._log_settings()

    # A step

    def on_train_start(self) -> None:
        if (recent := recent_of(self.trainer)) is not None:
            recent.catch_up(self.trainer)

    def on_train_batch_start(self, batch: PromptBatch, batch_idx: int) -> None:
        self._progress.restart()
        self.groups = []
        self.prepare().follow(self)
        with self._boundary.signals.interruptible():
            rows = assembly.rows_of(batch, self.trainer, batch_idx, self._row_maker)
            self.groups = self.prepare().collect(rows, batch, self._seed)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """The closure runs `training_step`, clipping and the precision plugin, once for each mini-batch."""
        self._boundary.signals.updating = True
        step = partial(super().optimizer_step, epoch, batch_idx, optimizer, optimizer_closure)
        rate = float(optimizer.param_groups[0]["lr"])
        values = self.prepare().update(step, self.global_step)
        self._steps_trained = self.global_step + 1  # Lightning counts this step once the hook returns
        self.logged = values | {"non_finite_steps": self.non_finite_steps, "learning_rate": rate}
        logged.log_step(self, self.logged, self._steps_trained)

    def training_step(self, batch: PromptBatch, batch_idx: int) -> Tensor:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return self.prepare().backward(scaler.scale if scaler else lambda loss: loss)

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls this after `training_step`, where it would wipe the gradients just made."""

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if not self.prepare().updater.vet_gradients(scaler_can_shrink=scaler is not None and scaler.get_scale() > 1):
            self.non_finite_steps += 1
        self._boundary.moving = True

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        elif (metric := self.logged.get("reward") if metric is None else metric) is not None:
            scheduler.step(metric)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._boundary.signals.act()

    def on_train_end(self) -> None:
        self._boundary.signals.act()

    # Validation

    def validation_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._progress.restart()
        with self._boundary.signals.interruptible():
            rows = assembly.rows_of(batch, self.trainer, batch_idx, self._row_maker)
            self.groups = self.prepare().validate(rows, self.val_sampling, self._seed)
        if batch_idx == 0:
            self._scored = Counter()
        self._scored.update(count_scored(self.groups))

    def on_validation_epoch_end(self) -> None:
        self.logged = self.prepare().end_validation()
        scored = sum(self.ranks.gather(self._scored), Counter[str]())
        validation = Validation(self.steps_trained, self.logged, dict(scored))
        logged.log_validation(self, validation)
        if self.validated_all:
            self.validation = validation
            if self.trainer.sanity_checking and self.logged:  # Lightning logs no sanity check
                logged.log_directly(self.trainer, self.logged, self.global_step)

    def teardown(self, stage: str) -> None:
        self.release()
        if self._teacher is not None and not self._teacher.frozen.sharded:
            self._teacher.frozen.to(self.device)  # as Lightning has just done with the policy

    def settle(self) -> None:
        """Waits for the rollouts in flight that a checkpoint would hold."""
        if self._step and self._step.lookahead:
            self._step.lookahead.settle()

    def release(self) -> None:
        """Frees what the run holds outside the model, also after an exception, when Lightning calls no teardown."""
        if self._step is not None:
            self._step.collector.close()
        self.rollout.teardown()
        self.scorer.caller.loop.pause()
        self._locks.release()
        self.began_unmarked = None

    # Saving

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.policy is not None:
            checkpoints.drop_frozen(state, kwargs.get("prefix", ""), self.policy, self._identity["kept"])
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.loaded_policy().network.weights_changed()
        if strict:
            checkpoints.check_keys(state_dict, self.state_dict(), super().state_dict())
        return super().load_state_dict(state_dict, strict=False, assign=assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._boundary.rewind(self.trainer, checkpoint)
        checkpoint[checkpoints.KEY] = {
            "format": checkpoints.FORMAT,
            "identity": self._identity,
            "source": checkpoints.recipe(self.source, self._processor_name or self.processor),
            "changes": changes.record(self.model, self.source.options, self._edited),
            "seed": self._seed,
            "prompts": self._row_maker.choices,
            "non_finite_steps": self.non_finite_steps,
            "tokenizer": checkpoints.tokenizer_changes(self.processor),
            "schedule": self._schedule and self._schedule.settings,
            "job": asdict(self.job),
            "cispo_cap": self.loss.upper_epsilon if self.loss.loss_type == "cispo" else None,
            "validation": self.validation and asdict(self.validation),
        }
        lookahead = self._step.lookahead if self._step and "optimizer_states" in checkpoint else None
        if lookahead and (in_flight := self._in_flight or lookahead.state_dict()):
            checkpoint[checkpoints.KEY]["in_flight"] = in_flight

    def keep_defaults_of(self, checkpoint: Mapping[str, Any]) -> None:
        """Wherever the user has set nothing, takes what the checkpoint's run began with."""
        self.began_unmarked = not checkpoints.has_job(checkpoint)
        self._kept = defaults.Kept.of(checkpoint, self.source.lora if self._has_default_targets else None)
        if self.loss.loss_type == "cispo":
            self.loss.default_cap = defaults.saved_cap(checkpoint, self.loss)

    def _rebuild_with_kept_defaults(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning builds the model, and under FSDP2 the optimizer too, before it shows us the checkpoint."""
        policy = self.loaded_policy()
        trainer = self._trainer
        has_same_weights = checkpoints.header(checkpoint)["identity"]["trainable"].keys() == policy.trainable().keys()
        can_rebuild = self._kept.lora is not None and (self.source.name is not None or not policy.sharded)
        if can_rebuild and not has_same_weights:
            if self.source.name is None:
                policy.model.unload()
            del policy
            if self._step is not None:
                self._step.collector.close()
            self.policy = self.reference = self._step = None
            self.configure_model()
        if trainer is not None and trainer.state.fn == "fit" and self.loaded_policy().sharded:
            self.to(trainer.strategy.root_device)
            trainer.strategy.setup_optimizers(trainer)

    def _check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self.keep_defaults_of(checkpoint)
        self._rebuild_with_kept_defaults(checkpoint)
        checkpoints.check_fits(checkpoint, self._identity)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.policy is None or not self.policy.sharded:
            self._check_checkpoint(checkpoint)
        else:  # whose weights and optimizer are loaded by now
            checkpoints.check_fits(checkpoint, self._identity)
        saved = checkpoints.header(checkpoint)
        self._steps_trained = checkpoint.get("global_step", 0)
        self._seed = saved["seed"]
        self.non_finite_steps = saved["non_finite_steps"]
        self._row_maker = RowMaker().resumed(saved.get("prompts"))
        fits = self._trainer is not None and self.trainer.state.fn == "fit"
        job = Job(**saved["job"]) if "job" in saved else self.job
        if not fits:
            self.job = job
        elif job != self.job:
            ownership.forget_other_jobs_files(checkpoint)
        elif saved.get("validation"):
            self.validation = Validation(**saved["validation"])
        if fits and "lr_schedulers" in checkpoint:
            self._in_flight = saved.get("in_flight", {})
            if type(self).configure_optimizers is GRPOModule.configure_optimizers:  # a subclass's are Lightning's job
                self._resumed = (saved.get("schedule"), checkpoint["lr_schedulers"])
                checkpoint["lr_schedulers"] = []
            if isinstance(data := self.trainer.datamodule, PromptDataModule):  # type: ignore[attr-defined]
                data.realign_epoch(checkpoint)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **arguments: Any) -> Self:  # type: ignore[override]
        """Builds the module that a checkpoint names, sharded or not. `arguments` add to or replace what it records."""
        checkpoint = storage.read_checkpoint(checkpoint_path)
        module = cls(**checkpoints.arguments_for(checkpoint, arguments))
        saved = checkpoints.header(checkpoint)
        module.source = replace(module.source, vocabulary=saved["identity"].get("vocabulary"), from_checkpoint=True)
        module.source = changes.source_for(module.source, saved.get("changes", {}), given_again="model" in arguments)
        module.on_load_checkpoint(checkpoint)
        changes.restore_generation_config(module.model, saved.get("changes", {}))
        if "tokenizer" in saved and "processor" not in arguments:
            checkpoints.restore_tokenizer(module.processor, saved["tokenizer"])
        module.load_state_dict(checkpoint["state_dict"], strict=False)
        return module if map_location is None else module.to(map_location)

    def save_pretrained(self, path: str | PathLike[str], merge: bool = False, dtype: torch.dtype | None = None) -> None:
        """Writes the model, or its adapter, and the processor. Under FSDP2 all ranks must call it.

        Args:
            path: The folder. It may hold an earlier export of this job's, but no other model.
            merge: Fold the adapter into a copy of the base model.
            dtype: By default float32, since a small update rounds away in half precision.
        """
        wanted = Path(path).expanduser()
        writes = self.ranks.rank == 0
        is_own = wanted.resolve() in self._exported
        refusal = None if is_own else ownership.on_first_rank(self.ranks, partial(exports.refusal, wanted, self.job))
        # A model that was trained in this process may exist nowhere else, so it is written before the refusal.
        require(refusal is None or self._schedule is not None, str(refusal))
        folder = wanted if refusal is None else exports.folder_beside(wanted, self.job)
        if writes and folders.export_owner(folder) != self.job.digest:
            folders.mark_export(folder, self.job)
        model = self.model  # which loads it, if no Trainer has
        origin: dict[str, Any] = {"edited": self._edited, "options": self.source.options}
        export(model, self.processor, folder, merge, dtype, self._resized, writes, **origin)
        if writes:
            folders.mark_export(folder, self.job, self.steps_trained)
        self._exported.add(folder.resolve())
        require(refusal is None, f"{refusal} This model is in {folder} instead.")
