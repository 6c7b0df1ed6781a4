"""A step's values: to Lightning's loggers and callbacks, and in the terminal as one bar or one plain line."""

import logging
import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar, RichProgressBar, TQDMProgressBar
from rich import get_console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from lightning_grpo.errors import visible
from lightning_grpo.log import log
from lightning_grpo.ops.devices import send
from lightning_grpo.plugin.loops import all_callbacks, callbacks_of, is_fitting, total_steps, validates_all_rows
from lightning_grpo.reporting.report import source_rewards
from lightning_grpo.reporting.results import Results, Validation

_LARGEST = torch.finfo(torch.float32).max
_INTERVAL = 0.5  # seconds
_RECENT_STEPS = 50  # from which the time left is estimated


def _log(module: L.LightningModule, stage: str, values: dict[str, float], step: int) -> None:
    named = {f"{stage}/{name}": value for name, value in values.items()}
    # Lightning would number a step by those before it. Given a step, it leaves the epoch to us.
    named |= {"step": step, "epoch": module.current_epoch}
    numbers = send(torch.tensor(list(named.values()), dtype=torch.float32), module.device)
    for name, number in zip(named, numbers, strict=True):  # equal on all ranks already
        module.log(name, number, prog_bar=name == f"{stage}/reward", batch_size=1, sync_dist=stage == "val")


def log_step(module: L.LightningModule, values: dict[str, float], step: int) -> None:
    """Call it from `optimizer_step`."""
    results = module.trainer._results
    assert results is not None
    results.reset(fx="optimizer_step")  # Lightning would log an earlier step's value again for a name that this lacks
    _log(module, "train", values, step)


def log_validation(module: L.LightningModule, validation: Validation) -> None:
    """A value with a flaw reaches the loggers, but callbacks that watch it see the worst value there is."""
    trainer = module.trainer
    values = dict(validation.values)
    withheld = {}
    watchers = [*callbacks_of(trainer, EarlyStopping), *callbacks_of(trainer, ModelCheckpoint)]
    modes = {str(watcher.monitor): watcher.mode for watcher in watchers}  # type: ignore[attr-defined]
    for name in (monitor.removeprefix("val/") for monitor in modes if monitor.startswith("val/")):
        is_ours = name in values or validation.has_gaps
        if not is_fitting(trainer) or trainer.sanity_checking or not is_ours or not (flaw := validation.flaw(name)):
            continue
        if name in values:
            withheld[name] = values.pop(name)
        trainer.callback_metrics[f"val/{name}"] = torch.tensor(_LARGEST if modes[f"val/{name}"] == "min" else -_LARGEST)
        if trainer.is_global_zero:
            log.warning("The validation of step %d is passed over for val/%s: %s.", validation.step, name, flaw)
    _log(module, "val", values, validation.step)
    if withheld:
        log_directly(trainer, withheld, validation.step)


def log_directly(trainer: L.Trainer, held_out: dict[str, float], step: int) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({f"val/{name}": value for name, value in held_out.items()}, step)


def _figures(labels: dict[str, str], values: dict[str, float]) -> list[str]:
    return [f"{label} {values[name]:.3f}" for name, label in labels.items() if name in values]


class RunProgress(ProgressBar):
    """Stands in for Lightning's default bar, which counts epochs."""

    def __init__(self, results: Results, headline: dict[str, str]) -> None:
        super().__init__()
        self.headline = headline  # the metrics to show, with their labels
        self.results = results
        self.is_enabled = True
        self._bar: Progress | None = None
        self._step_ends: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)  # each time, with its step
        self._step_start = 0.0
        self._redirected: dict[logging.StreamHandler[Any], Any] = {}
        self._status = ""
        self._held_out = ""

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_enabled:
            options.setdefault("flush", True)
            print(*values, **options)  # rich puts this above its bar

    def _start(self) -> None:
        if not self.is_enabled or self._bar is not None or not get_console().is_terminal:
            return
        line = TextColumn("{task.fields[line]}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        columns = TextColumn("{task.description}"), BarColumn(12), line
        self._bar = Progress(*columns, expand=True, refresh_per_second=1 / _INTERVAL)
        self._task = self._bar.add_task("", total=None, line="")
        plain_stderr = sys.stderr
        self._bar.start()
        # A handler keeps the stream that it was made with, and would write through the bar.
        for name in ("lightning", "lightning.pytorch", ""):
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is plain_stderr:
                    self._redirected[handler] = plain_stderr
                    handler.setStream(sys.stderr)

    def show(self, activity: str = "") -> None:
        if self._bar is not None:
            self._bar.update(self._task, line=" · ".join(filter(None, (self._status, self._held_out, activity))))

    def _count(self, trainer: L.Trainer) -> str:
        total = total_steps(trainer)
        text = f"step {trainer.global_step}" + (f"/{total}" if total > 0 else "")
        if self._bar is not None:
            known = total if total > 0 else None
            self._bar.update(self._task, description=text, completed=trainer.global_step, total=known)
        return text

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._step_start = time.monotonic()
        self._step_ends.clear()
        self._step_ends.append((self._step_start, trainer.global_step))
        self._start()
        self._count(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        now = time.monotonic()
        step = trainer.global_step
        values = self.results.logged
        first_time, first_step = self._step_ends[0]
        last_step = self._step_ends[-1][1]
        if step == last_step:
            return
        seconds = now - self._step_start
        self._step_start = now
        self._step_ends.append((now, step))
        left = (total_steps(trainer) - step) * (now - first_time) / (step - first_step)
        figures = _figures(self.headline, values)
        ending = [f"{timedelta(seconds=round(left))!s} left"] if left > 0 else []
        count = self._count(trainer)
        self._status = " · ".join([*figures, *ending])
        self.show()
        if self._bar is None:
            shares = {"no signal": "frac_reward_zero_std", "cut off": "truncated"}
            details = [f"{label} {values[name]:.0%}" for label, name in shares.items() if name in values]
            details += [f"{values.get('completion_length', 0):.0f} tokens", f"{seconds:.1f} s"]
            self.print(" | ".join([count, *figures, *details, *ending]))

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._start()

    def on_validation_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, batch_idx: int, *_: Any) -> None:  # type: ignore[override]
        self.show(f"validating batch {batch_idx + 1}")

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._step_start = time.monotonic()
        validation = self.results.validation
        if validation is not None and validates_all_rows(trainer):
            labels = self.headline | source_rewards(validation.values)
            figures = _figures(labels, validation.values)
            if figures:
                self._held_out = f"held-out {figures[0]}"
                self.print(visible(" | ".join([f"held out at step {validation.step}", *figures])))
        self.show()
        if not is_fitting(trainer):
            self._stop(erase=True)

    def _stop(self, erase: bool = False) -> None:
        if self._bar is not None:
            self.show()
            self._bar.live.transient = erase
            for handler, stream in self._redirected.items():
                handler.setStream(stream)
            self._bar.stop()
        self._bar = None
        self._redirected = {}

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._stop()

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._stop()
        self._status = ""
        self._held_out = ""

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._stop()


def replace_default_bar(trainer: L.Trainer, results: Results, headline: dict[str, str]) -> None:
    """A bar of another class, or with a theme, is the user's choice. Our own may be of an earlier module."""
    callbacks = all_callbacks(trainer)
    for index, callback in enumerate(callbacks):
        is_default = type(callback) is RichProgressBar and callback.theme == RichProgressBar().theme
        if is_default or isinstance(callback, RunProgress):
            callbacks[index] = RunProgress(results, headline)


class RolloutProgress:
    """Keeps the bar moving during a rollout."""

    def __init__(self, trainer: L.Trainer) -> None:
        self.trainer = trainer
        self.restart()

    def restart(self) -> None:
        self.tokens = 0
        self.shown = 0.0

    def __call__(self, tokens: int) -> None:
        self.tokens += tokens
        trainer = self.trainer
        bar = trainer.progress_bar_callback
        if time.monotonic() - self.shown < _INTERVAL or not trainer.is_global_zero:
            return
        self.shown = time.monotonic()
        if isinstance(bar, RunProgress):
            bar.show(f"{'sampled' if trainer.training else 'validating,'} {self.tokens} tokens")
        if not isinstance(bar, TQDMProgressBar | RichProgressBar) or not bar.is_enabled:
            return
        shown = bar.get_metrics(trainer, trainer.lightning_module) | {"sampled": f"{self.tokens} tokens"}
        if isinstance(bar, TQDMProgressBar):
            (bar.train_progress_bar if trainer.training else bar.val_progress_bar).set_postfix(shown)
        elif bar._metric_component is not None:
            bar._metric_component.update(shown)
            bar.refresh()
