"""`GRPOModule`: its arguments, and Lightning's hooks in the order in which they run. `step.py` has the algorithm."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.collect.settings import StepSettings
from lightning_grpo.data import hints
from lightning_grpo.data.feed import Feed, PromptBatch
from lightning_grpo.data.rows import fields_of
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_choice, require_counts, require_flag
from lightning_grpo.log import log
from lightning_grpo.model.loading import ModelSource, load_processor, meta_model
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.plugin import loops, prompts
from lightning_grpo.plugin.models import build_teacher
from lightning_grpo.plugin.prompts import made_as
from lightning_grpo.plugin.run import Run, evidence_of
from lightning_grpo.plugin.trainers import collecting_into, trainer_like
from lightning_grpo.plugin.training_module import TrainingModule, setting
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.teacher import Reference, SelfTeacher, Teacher, check_same_ids
from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.reporting.scores import ScoreTable
from lightning_grpo.rewards.answers import ColumnReward
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.scorer import Scorer
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.rollout.base import Sampling
from lightning_grpo.settings import Memory, Paths
from lightning_grpo.step import Batch

if TYPE_CHECKING:  # jsonargparse runs this block, and so a YAML can name these engines without their package
    from lightning_grpo.rollout import VLLMRollout, VLLMServerRollout  # noqa: F401


_NEEDS_DATA = "max_staleness draws prompts ahead, which needs a PromptDataModule. Pass one to fit, or set it to 0."


def _check_template(template: str | None, scorer: Scorer) -> None:
    """Refuses a prompt that would show the model its answer."""
    functions: list[object] = [reward.function for reward in scorer.active(with_metrics=False)]
    answers = {function.needs_columns[0].lower() for function in functions if isinstance(function, ColumnReward)}
    for name in fields_of(template or ""):
        require(
            name.lower() not in answers,
            f"prompt_template has {{{name}}}, which would show the model the answer that a reward checks. For the "
            f"text {{{name}}}, write {{{{{name}}}}}. To show the answer on purpose, copy it into another column.",
        )


def _scores_alone(group: Group) -> Group:
    """What the table of scores takes of a group, light enough to send to the other ranks."""
    row = group.prompt.row
    bare = [Completion([], [], c.truncated, text=c.text, error=c.error, overran=c.overran) for c in group.completions]
    return Group(Prompt(Row("", "", row_id=row.row_id, source=row.source), []), bare, group.scores, failed=group.failed)


class GRPOModule(TrainingModule[Run]):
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
        optimizer: Takes the weights and returns the optimizer. By default AdamW.
        scheduler: Takes the optimizer and returns a scheduler, which steps once a rollout.
        learning_rate: Of the default optimizer; by default 1e-3 / lora_alpha, or without an adapter 1e-6.
        weight_decay: Of the default optimizer.
        micro_batch_tokens: Tokens in one forward pass of the update. By default 2048, or what MemoryAutotune finds.
        num_iterations: Passes over each rollout.
        steps_per_generation: Optimizer steps in each pass, each on a mini-batch of the rollout.
        dynamic_sampling_rounds: How often in a step to replace groups with no signal by fresh prompts.
        episodes: Tools, an environment or an agent, for multi-turn rollouts.
        val_sampling: For validation. What a dict or a YAML leaves out comes from `sampling`.
        val_metrics: Functions like rewards, or torchmetrics' `Metric`s, which are only logged, in validation.
        train_vision: Whether to train the vision tower. By default full fine-tuning does, and all-linear LoRA does not.
        memory: Ways to save memory.
        paths: Forces a layout or a head, or compiles.
        reward_concurrency: Async reward calls at once.
        reward_timeout: Seconds for one call of a reward. "auto" is 300 if it runs beside others, and else no limit.
        seed: Of the sampling; by default torch's, as set by `seed_everything`.
        pass_at_k_reward: The name of the reward that counts for pass@k. By default the first that applies to a row.
        max_staleness: Draw each rollout this many steps ahead, so that rewards and generation overlap with the update.
            From 2 on, the default engine also fills a rollout's tail with the next steps' prompts.
        lr_scheduler_type: One of transformers' schedules, such as "cosine" or "linear", over the Trainer's steps.
        warmup_steps: Steps, or below 1 a share of the run, in which the learning rate rises from 0.
        lr_scheduler_kwargs: For that schedule, such as min_lr_rate.
        reward_retries: How often a reward's call that raised or timed out is made again, after a growing pause.
        reward_threads: Plain rewards of one completion or one group that run at once.
        reward_processes: Worker processes for plain rewards, each killed at `reward_timeout` or its memory limit.
        reward_calls_per_second: A limit for each of your rewards, or for those that it names, over all ranks.
        reward_on_failure: After the retries, "raise" stops the run on an exception and ranks a time-out last.
            "drop" leaves the completion out of its group.
        teacher: A hub name, a folder or a loaded model with the same token ids, towards which each token is pulled.
            Or "self", for the model as training began.
        teacher_hint: Is added to the teacher's prompt alone, with a row's columns put in: "The answer is {answer}".
        teacher_kwargs: For the teacher's `from_pretrained`.
        teacher_processor: The teacher's tokenizer, or its name, where the teacher's files have none.
        replay_routing: In a mixture of experts, make the update use the experts that the default engine chose.
    """

    stage = "GRPO"
    headline: ClassVar = {"reward": "reward", "teacher_kl": "teacher KL"}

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
        weight_decay: float = 0.0,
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
        reward_processes: int = 0,
        reward_calls_per_second: float | dict[str, float] | None = None,
        reward_on_failure: Literal["raise", "drop"] = "raise",
        teacher: Any = None,
        teacher_hint: str | None = None,
        teacher_kwargs: dict[str, Any] | None = None,
        teacher_processor: Any = None,
        replay_routing: bool = False,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        require_counts(num_iterations=num_iterations, steps_per_generation=steps_per_generation)
        require_counts(0, dynamic_sampling_rounds=dynamic_sampling_rounds, max_staleness=max_staleness)
        require_flag("replay_routing", replay_routing)
        super().__init__(given)

        rewards = [rewards] if callable(rewards) or isinstance(rewards, str) else list(rewards)
        own_rewards = episodes.own_rewards if episodes else []
        if reward_weights and own_rewards:
            reward_weights = [*[1.0] * len(own_rewards), *reward_weights]
        caller = Caller(**{field.name: given[f"reward_{field.name}"] for field in fields(Caller)})
        self.scorer = scorer = Scorer([*own_rewards, *rewards], reward_weights, val_metrics, caller, pass_at_k_reward)
        self.job = self._named_job = replace(self.job, rewards=sorted(scorer.weights))
        self.loss = setting(GRPOLoss, loss)
        self.sampling = setting(Sampling, sampling)
        self.val_sampling = val_sampling
        self.rollout: Rollout = setting(TransformersRollout, rollout)  # type: ignore[arg-type]
        self.episodes = episodes
        self.seed = seed
        self.num_iterations = num_iterations
        self.steps_per_generation = steps_per_generation
        self.dynamic_sampling_rounds = dynamic_sampling_rounds
        self.max_staleness = max_staleness
        self.replay_routing = replay_routing
        self.has_teacher = teacher is not None
        options = teacher_kwargs or {}
        self.teacher_source = ModelSource(teacher, options, None, None, frozen=True, processor=teacher_processor)
        self.teacher_hint = teacher_hint
        self._teaches_itself = self.teacher_source.name == "self"
        require(self.has_teacher or teacher_hint is None, 'teacher_hint needs a teacher. Set teacher="self".')
        can_learn = not self._teaches_itself or bool(teacher_hint or scorer.weights)
        require(can_learn, 'Without teacher_hint, teacher="self" knows no more than the policy. Set a hint.')
        has_named_teacher = bool(self.teacher_source.name) and not self._teaches_itself
        require(has_named_teacher or not teacher_kwargs, "teacher_kwargs need a teacher's name. Drop them.")

    def _forget_run(self) -> None:
        super()._forget_run()
        self.reference: Reference | None = None
        self.first_weights: Reference | None = None  # of a teacher "self", where the reference moves away from them
        self._teacher: Teacher | None = None
        self._table = ScoreTable()  # of the validation under way

    @property
    def val_sampling(self) -> Sampling:
        given = self._val_sampling
        return replace(self.sampling, **given) if isinstance(given, dict) else given

    @val_sampling.setter
    def val_sampling(self, given: dict[str, Any] | Sampling | None) -> None:
        if given is None or isinstance(given, dict):
            given = dict(given or {})
            for name in given:
                require_choice("a name in val_sampling", name, asdict(self.sampling))
            replace(self.sampling, **given)  # which refuses a wrong value
        self._val_sampling = given

    @property
    def groups(self) -> list[Group]:
        """This rank's, from the latest batch."""
        return self.latest_results.groups

    @property
    def step_settings(self) -> StepSettings:
        return StepSettings(**{field.name: getattr(self, field.name) for field in fields(StepSettings)})

    def for_scoring(self) -> Self:
        """A twin that only samples and scores, and leaves its model on the device."""
        twin = self.twin()
        twin.hands_on = True
        twin.has_teacher = twin._teaches_itself = False
        twin.teacher_hint = None
        return twin

    def generate(self, prompts: Sequence[Any], **sampling: Any) -> list[str]:
        """The model's replies, by the chat template, the system prompt and the engine of its latest run.

        Args:
            prompts: Each a text, a chat, or a row of the data as a dict, which `prompt_template` makes a prompt of.
            sampling: `Sampling`'s arguments. The others are those of `val_sampling`, with one reply a prompt.
        """
        require(not isinstance(prompts, str | dict), "generate takes a list of prompts. Put this one in a list.")
        last = self._trainer
        is_idle = last is None or last.state.status != "running"
        require(is_idle, "generate cannot run inside a Trainer's call. Use val_metrics, or CompletionLogger.")
        groups: list[Group] = []
        twin = self.for_scoring()
        twin.take_policy_from(self)
        twin.scorer = Scorer([lambda completion: 0.0], caller=self.scorer.caller)
        twin.val_sampling = asdict(self.val_sampling) | {"num_generations": 1} | sampling
        twin.seed = int(torch.randint(2**31, ()))
        twin._row_maker, records = made_as(self._prompt_settings, prompts)
        if records:
            trainer_like(last, collecting_into(groups)).validate(twin, iter([records]), verbose=False)
        if self.policy is None:
            self.take_policy_from(twin)
        return [completion.text for group in groups for completion in group.completions]

    # Set-up

    def setup(self, stage: str) -> None:
        """Refuses what cannot work, before the model loads."""
        super().setup(stage)
        self.check_job(prompts.feeds_of(self.trainer), training=stage == "fit")
        if self.policy is None and self.source.name is not None:
            self.rollout.check_model(partial(meta_model, self.source))
        if self._teacher is None and self.has_teacher and not self._teaches_itself:
            model = self.source.model if self.source.name is None else meta_model(self.source)
            check_same_ids(self.teacher_source, model, load_processor(self.processor, model, self.source))
        self._seed = self.ranks.seed(self.seed)
        self._attach(Run(self.trainer, self.latest_results))

    def check_job(self, feeds: Mapping[str, Feed], training: bool = True) -> None:
        """Refuses settings that cannot work together, or on this data. It needs no Trainer and no model."""
        has_signal = bool(self.scorer.weights) or self.has_teacher
        require(has_signal, "There is no reward. Pass at least one function in rewards=[...], or a teacher.")
        self.step_settings.check(training)
        require(bool(feeds) or not self.dynamic_sampling_rounds, "Dynamic sampling needs a PromptDataModule.")
        require(bool(feeds) or not self.max_staleness or not training, _NEEDS_DATA)
        for role, feed in feeds.items():
            _check_template(feed.maker.prompt_template, self.scorer)
            for row in feed.preview():
                self.scorer.check_columns(row, with_metrics=role == "val")
                if self.episodes is not None:
                    self.episodes.check_columns(row)
                if self.teacher_hint is not None and role == "train":
                    hints.check_columns(self.teacher_hint, row)

    def _settings_in_force(self) -> dict[str, Any]:
        own = {"loss": self.loss, "sampling": self.sampling, "val_sampling": self.val_sampling}
        warm_start = {"warm_start": self.start_paths} if self.start_paths else {}
        return super()._settings_in_force() | own | warm_start

    def configure_model(self) -> None:
        policy = self._load_policy(router_loss=self.loss.router_aux_loss_coef > 0)
        if self.loss.beta and self.reference is None and loops.is_fitting(self._trainer):
            self.reference = Reference(policy)
        if self._teaches_itself and self._trainer is not None:
            self._teacher = SelfTeacher(policy, self._keep_first_weights(policy))
        elif self.has_teacher and self._trainer is not None:
            self._teacher = build_teacher(self.teacher_source, self._teacher, policy, self.trainer)

    def _keep_first_weights(self, policy: Policy) -> Reference:
        """One copy serves the KL too, unless the reference is to follow the policy. Checkpoints hold either."""
        if self.loss.sync_ref_model:
            self.first_weights = self.first_weights or Reference(policy)
            return self.first_weights
        self.reference = self.reference or Reference(policy)
        return self.reference

    def take_policy_from(self, other: TrainingModule) -> None:
        super().take_policy_from(other)
        self.reference = None
        self.first_weights = None

    def _start(self) -> None:
        if not self._run.has_started:
            reference = None if self._teaches_itself and not self.loss.beta else self.reference
            self._run.start(self.step_settings, self.loaded_policy(), reference, self._teacher, self.source.options)

    # A step

    def _batch(self, batch: object, batch_idx: int) -> Batch:
        rows = prompts.rows_of(batch, self.trainer, batch_idx, self._row_maker)
        drawn = batch if isinstance(batch, PromptBatch) else None
        upcoming = None
        if self.max_staleness and self.trainer.training:
            require(drawn is not None, _NEEDS_DATA)
            upcoming = loops.upcoming(self.trainer, drawn, self.max_staleness)  # type: ignore[arg-type]
        return Batch(rows, loops.trainer_state(self.trainer), self._seed, drawn, upcoming)

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        self._run.progress.restart()
        self._run.follow(self.step_settings)
        self.latest_results.groups = []
        with self._run.signals.interruptible():
            self.latest_results.groups = self._run.step.collect(self._batch(batch, batch_idx))
            evidence = evidence_of(self._run.step, self.groups)
            if self.trainer.is_global_zero:
                self._run.diagnostics.note(evidence)
        self._note_trained([group.prompt.row for group in self.groups])

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """The closure runs `training_step`, clipping and the precision plugin, once for each mini-batch."""
        self._run.signals.is_updating = True
        rate = float(optimizer.param_groups[0]["lr"])
        optimizer_step = partial(super().optimizer_step, epoch, batch_idx, optimizer, optimizer_closure)
        self._run.step.update(optimizer_step, self.global_step)
        values = self._run.step.report()
        if self.trainer.is_global_zero:
            self._run.diagnostics.observe(values, self.max_staleness, self.rollout.concurrent)
        self._log_step(values, rate)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        return self._run.step.backward(self._scale)

    # Validation

    def validation_step(self, batch: object, batch_idx: int) -> None:
        if batch_idx == 0:
            self._table = ScoreTable()
            for metric in self.scorer.held_out_metrics:
                metric.reset()
        self._run.progress.restart()
        self._run.step.settings = replace(self._run.step.settings, val_sampling=self.val_sampling)
        with self._run.signals.interruptible():
            self.latest_results.groups = self._run.step.validate(self._batch(batch, batch_idx))
        self._run.step.validate_teacher(self.groups)  # which may swap the weights
        own = [(self.key_of(group.prompt.row), _scores_alone(group)) for group in self.groups]
        for key, group in sorted(chain(*self.ranks.gather(own)), key=lambda pair: pair[1].prompt.row.row_id):
            self._table.add(key, group, self.scorer.weights, self.scorer.pass_at_k_reward)

    def on_validation_epoch_end(self) -> None:
        table = self._table
        table.trained = sorted(self.loaded_policy().trained_prompts.intersection(table.scored))
        weights = self.latest_results.weights = dict(self.scorer.weights)
        data = loops.prompt_data(self.trainer)
        scores = table.logged(weights, with_trained=data is not None and data.validates_on_train)
        self._log_validation(self._run.step.end_validation() | scores, table)

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero and (lines := self.latest_results.verdict()):
            log.info("\n".join(lines))
        super().on_train_end()

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self._teacher is not None and not self._teacher.frozen.sharded:
            self._teacher.frozen.to(self.device)  # as Lightning has just done with the policy

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        saved = checkpoint[checkpoints.KEY]
        saved["cispo_cap"] = self.loss.upper_epsilon if self.loss.surrogate.has_cap else None
        saved["has_first_weights"] = self.reference is not None
        saved["in_flight"] = self._run.in_flight() if "optimizer_states" in checkpoint else {}

    def _take_up(self, checkpoint: Mapping[str, Any]) -> None:
        super()._take_up(checkpoint)
        if self.loss.surrogate.has_cap:
            cap = checkpoints.header(checkpoint).get("cispo_cap")
            self.loss.default_cap = self.loss.epsilon if cap == "epsilon" else cap or self.loss.default_cap

    def _check_fits(self, checkpoint: Mapping[str, Any]) -> None:
        """After a warm start, the model's files cannot stand in for first weights that the checkpoint lacks."""
        saved = checkpoints.header(checkpoint)
        is_lost = bool(self.start_paths) and not self.has_started_from and saved.get("has_first_weights") is False
        require(
            not (is_lost and self.reference is not None),
            'This run began without loss.beta and teacher="self", so its checkpoint lacks the warmed model that they '
            "need. Leave them unset, or start a new run.",
        )
        super()._check_fits(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if loops.is_fitting(self._trainer) and "lr_schedulers" in checkpoint:
            self._run.saved_in_flight = checkpoints.header(checkpoint)["in_flight"]
