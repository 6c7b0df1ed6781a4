"""One call of the Trainer for GRPO: it builds the step, resumes it, and frees what it holds however the call ends."""

import copy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import lightning as L

from lightning_grpo.collect.collector import Collector
from lightning_grpo.collect.lookahead import InFlight, Lookahead
from lightning_grpo.collect.settings import StepSettings
from lightning_grpo.episodes.runner import Runner
from lightning_grpo.memory.plan import Workload
from lightning_grpo.metrics import Metrics
from lightning_grpo.model import anatomy
from lightning_grpo.plugin import loops, prompts
from lightning_grpo.plugin.last_checkpoint import keeper_of_last
from lightning_grpo.plugin.progress import RolloutProgress
from lightning_grpo.plugin.sizing import UNKNOWN_PROMPT, SizedRun
from lightning_grpo.plugin.start_up import announce, encoder_for, make_plans, worth_compiling
from lightning_grpo.plugin.trainer_call import NOT_STARTED, TrainerCall, exception_savers
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.teacher import Reference, Teacher
from lightning_grpo.records import Group
from lightning_grpo.reporting.diagnostics import Diagnostics
from lightning_grpo.reporting.evidence import Evidence, facts_of
from lightning_grpo.reporting.results import Results
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.step import Step
from lightning_grpo.update.updater import SamplerGap, Updater


def evidence_of(step: Step, groups: list[Group]) -> Evidence:
    """What all ranks' groups show about whether the job can learn. All ranks must call it."""
    settings = step.settings
    own = [facts_of(group, settings.scorer, settings.loss, step.collector.encoder) for group in groups]
    facts = list(chain(*step.updater.ranks.gather(own)))
    weights = dict(settings.scorer.weights) if settings.compares_rewards else {}
    return Evidence(facts, weights, settings.sampling.max_new_tokens, step.updater.teacher is not None)


class Run(TrainerCall):
    def __init__(self, trainer: L.Trainer, results: Results) -> None:
        super().__init__(trainer, results)
        self.saved_in_flight: InFlight = {}  # a checkpoint's rollouts, until training starts
        self.diagnostics = Diagnostics()
        self.progress = RolloutProgress(trainer)
        self._settings: StepSettings | None = None
        self._step: Step | None = None

    @property
    def step(self) -> Step:
        if self._step is None:
            raise RuntimeError(NOT_STARTED)
        return self._step

    def start(
        self,
        settings: StepSettings,
        policy: Policy,
        reference: Reference | None,
        teacher: Teacher | None,
        model_kwargs: dict[str, Any],
    ) -> None:
        """Checks the prompts and then the model's paths, starts the engine, and chooses the sizes."""
        self._settings = settings
        trainer = self.trainer
        ranks = loops.ranks_of(trainer)
        base = policy.network.base
        rollout = settings.rollout
        episodes = settings.episodes
        self.sizing.begin(trainer, policy, rollout)
        settings.sampling.check_vocabulary(anatomy.vocabulary_of(base))
        settings.val_sampling.check_vocabulary(anatomy.vocabulary_of(base))
        settings.scorer.place(policy.network.device, ranks.size)  # before the engine and the tuner see what is free

        encoder = encoder_for(policy, settings.processor, episodes.schemas if episodes else ())
        runner = Runner(episodes, settings.scorer.caller.loop, encoder, teacher) if episodes else None
        if runner is not None:
            for rows in prompts.preview(trainer).values():
                runner.check(rows[0])
        known = prompts.check_prompts(trainer, settings, encoder, teacher)
        longest = max((len(prompt.ids) for prompt in known), default=0)

        sampling = settings.sampling if loops.is_fitting(trainer) else settings.val_sampling
        group_tokens = longest + sampling.num_generations * sampling.max_new_tokens / 2
        step_tokens = loops.prompts_a_step(trainer, True) * group_tokens
        policy.compiled |= worth_compiling(trainer, policy.network, sampling.max_new_tokens, step_tokens)
        recovery = make_plans(trainer, policy, teacher.own_model if teacher else None, settings.replay_routing)
        lags = settings.max_staleness > 0 and loops.is_fitting(trainer)
        if lags:
            for model in (policy, teacher.frozen) if teacher else (policy,):
                model.run_beside_threads()

        banned = anatomy.media_token_ids(base.config) | set(teacher.unknown_ids(policy) if teacher else ())
        if encoder.sees:
            banned.update(encoder.tokenizer.encode(encoder.image_token, add_special_tokens=False))
        # Neither a tokenizer nor a progress bar can be shared with another thread.
        overlapped = lags and rollout.concurrent
        engine_encoder = encoder
        if overlapped:
            engine_encoder = encoder_for(policy, copy.deepcopy(settings.processor), encoder.template.tools)
        context = RolloutContext(
            policy=policy,
            processor=engine_encoder.processor,
            stop_ids=encoder.stop_ids,
            banned_ids=frozenset(banned - encoder.stop_ids),
            ranks=ranks,
            model_kwargs=model_kwargs,
            max_length=0 if settings.has_agent else max(known.values(), default=0),
            progress=(lambda tokens: None) if overlapped else self.progress,
            overlapped=overlapped,
            folder=Path() if "://" in trainer.default_root_dir else Path(trainer.default_root_dir),
        )
        rollout.setup(context)
        announce(trainer, policy, teacher, rollout)

        corrects = settings.max_staleness > 0 or rollout.differs_from_trainer
        fail_together = bool(exception_savers(trainer) or keeper_of_last(trainer))
        kind = partial(Lookahead, max_staleness=settings.max_staleness) if lags else Collector
        collector = kind(rollout, policy, ranks, encoder, engine_encoder, recovery, runner, corrects, fail_together)
        updater = Updater(policy, reference, teacher, ranks, recovery, Metrics())
        gap = SamplerGap(updater, longest_lag=settings.max_staleness if rollout.separate_weights else 0)
        self._step = Step(settings, rollout, collector, updater, gap, corrects, context.banned_ids)
        workload = partial(self._workload, longest or UNKNOWN_PROMPT)
        self.tune(SizedRun(trainer, updater, list(known), self.results, rollout, workload))

    def _workload(self, prompt_tokens: int, training: bool) -> Workload:
        sampling = self.step.settings.sampling if training else self.step.settings.val_sampling
        count = loops.prompts_a_step(self.trainer, training)
        refills = training and self.step.lookahead is not None and self.step.lookahead.fills_batch
        return Workload(prompt_tokens, sampling.max_new_tokens, sampling.num_generations, count, refills)

    def follow(self, settings: StepSettings) -> None:
        """Takes over what a callback has changed on the module, or refuses it."""
        assert self._settings is not None
        self._settings.check_can_become(settings)
        self._settings = settings
        self.step.use_settings(settings)

    def close(self) -> None:
        if self._step is not None:
            self.step.collector.close()
        if self._settings is not None:
            self._settings.rollout.teardown()
            self._settings.scorer.caller.pause()
        super().close()

    def in_flight(self) -> InFlight:
        if self._step is None or self.step.lookahead is None:
            return {}
        return self.saved_in_flight or self.step.lookahead.state_dict()

    def _save_what_is_whole(self, exception: BaseException) -> None:
        super()._save_what_is_whole(exception)
        if self._step is not None and self.step.lookahead is not None and exception_savers(self.trainer):
            self.step.lookahead.wait_until_storable()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.signals.listen()
        if self.step.lookahead is not None:
            self.step.lookahead.saved = self.saved_in_flight
        self.saved_in_flight = {}
        super().on_train_start(trainer, pl_module)
