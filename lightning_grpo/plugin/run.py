"""One call of the Trainer: it builds the step, resumes it, and frees what it holds however the call ends."""

from typing import Any

import lightning as L

from lightning_grpo.collect.lookahead import InFlight
from lightning_grpo.plugin import loops
from lightning_grpo.plugin.assembly import Models, Parts, assemble
from lightning_grpo.plugin.boundary import StepBoundary, exception_savers
from lightning_grpo.plugin.optimization import Optimization
from lightning_grpo.plugin.ownership import Locks
from lightning_grpo.plugin.progress import RolloutProgress
from lightning_grpo.plugin.prompts import check_prompts
from lightning_grpo.plugin.results import Results
from lightning_grpo.plugin.settings import RunSettings
from lightning_grpo.plugin.signals import Signals
from lightning_grpo.plugin.sizing import SizedRun, Sizing
from lightning_grpo.step import Step, StepSettings


class Run(L.Callback):
    """The module makes one in `setup`. It is the first callback, since the others may fail or save in a hook."""

    def __init__(self, trainer: L.Trainer, optimization: Optimization, results: Results) -> None:
        self.trainer = trainer
        self._optimization = optimization
        self.results = results
        self._settings: RunSettings | None = None
        self._parts: Parts | None = None
        self._in_flight: InFlight = {}  # a checkpoint's rollouts, until training starts
        self._locks = Locks()
        self.signals = Signals(trainer)
        self.boundary = StepBoundary(trainer, self.signals)
        self.progress = RolloutProgress(trainer)

    def attach(self) -> None:
        callbacks = loops.all_callbacks(self.trainer)
        for earlier in loops.callbacks_of(self.trainer, Run):
            earlier.boundary.allow_saving()
            callbacks.remove(earlier)
        callbacks.insert(0, self)
        if loops.is_fitting(self.trainer):
            self._locks.take_checkpoint_folders(self.trainer)

    # The step

    @property
    def has_started(self) -> bool:
        return self._parts is not None

    @property
    def step(self) -> Step:
        return self._started_parts().step

    def _started_parts(self) -> Parts:
        if self._parts is None:
            raise RuntimeError("The run has not started. A subclass that overrides a hook must call super()'s too.")
        return self._parts

    @property
    def _sizing(self) -> Sizing:
        return loops.callbacks_of(self.trainer, Sizing)[0]

    def start(self, settings: RunSettings, step_settings: StepSettings, models: Models) -> None:
        """Runs the start-up checks, starts the engine, and chooses the sizes."""
        self._settings = settings
        self._step_settings = step_settings
        self._sizing.begin(self.trainer, models.policy, settings.rollout)
        self._parts = assemble(self.trainer, settings, step_settings, models, self.progress)
        self._sizing.tune(SizedRun(self.trainer, self._parts, self.results))

    def discard_step(self) -> None:
        """Closes the step, whose policy is about to be built again."""
        if self._parts is not None:
            self.step.collector.close()
        self._parts = None
        self._sizing.forget_policy()

    def follow(self, settings: RunSettings, step_settings: StepSettings) -> None:
        """Takes over what a callback has changed on the module, or refuses it."""
        assert self._settings is not None
        self._settings.check_unchanged(settings)
        if step_settings != self._step_settings:
            settings.check(step_settings, training=True)
        self._step_settings = step_settings
        self.step.use_settings(step_settings)

    def close(self) -> None:
        """Frees what the run holds outside the model."""
        if self._parts is not None:
            self.step.collector.close()
        if self._settings is not None:
            self._settings.rollout.teardown()
            self._step_settings.scorer.caller.pause()
        self._locks.release()

    # Rollouts in flight

    def hold_in_flight(self, saved: InFlight) -> None:
        self._in_flight = saved

    def in_flight(self) -> InFlight:
        if self._parts is None or self.step.lookahead is None:
            return {}
        return self._in_flight or self.step.lookahead.state_dict()

    # Lightning's hooks

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self.boundary.checkpoint_loaded(checkpoint)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """By now any checkpoint is loaded. Under FSDP2 that happens only after the start-up checks."""
        parts = self._started_parts()
        assert self._settings is not None
        self.signals.listen()
        if trainer.strategy.restore_checkpoint_after_setup:
            check_prompts(trainer, self._settings, self._step_settings, parts.encoder, before_checkpoint=False)
        if self.step.lookahead is not None:
            self.step.lookahead.load_state_dict(self._in_flight)
        self._in_flight = {}
        self._optimization.resume(trainer.global_step)
        if self._sizing.has_saved_sizes:
            self._sizing.tune(SizedRun(trainer, parts, self.results))

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.signals.listen()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.boundary.batch_begins()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.boundary.batch_ends()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Lightning calls no `teardown` after one."""
        try:
            self.boundary.run_fails(exception)
            # Lightning's own savers come later, when the threads have ended.
            if self._parts is not None and self.step.lookahead is not None and exception_savers(trainer):
                self.step.lookahead.wait_until_storable()
        finally:
            self.close()
