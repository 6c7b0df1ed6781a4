"""Keeps Lightning's progress bar moving during a rollout."""

import time

import lightning as L
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

_INTERVAL = 0.5  # seconds


class RolloutProgress:
    def __init__(self, trainer: L.Trainer) -> None:
        self.trainer = trainer
        self.restart()

    def restart(self) -> None:
        self.tokens, self.shown = 0, 0.0

    def __call__(self, tokens: int) -> None:
        self.tokens += tokens
        trainer, bar = self.trainer, self.trainer.progress_bar_callback
        if time.monotonic() - self.shown < _INTERVAL or not trainer.is_global_zero:
            return
        self.shown = time.monotonic()
        if not isinstance(bar, TQDMProgressBar | RichProgressBar) or not bar.is_enabled:
            return
        shown = bar.get_metrics(trainer, trainer.lightning_module) | {"sampled": f"{self.tokens} tokens"}
        if isinstance(bar, TQDMProgressBar):
            (bar.train_progress_bar if trainer.training else bar.val_progress_bar).set_postfix(shown)
        elif bar._metric_component is not None:
            bar._metric_component.update(shown)
            bar.refresh()
