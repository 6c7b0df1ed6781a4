import re
from types import SimpleNamespace

import harness
import lightning as L

from lightning_grpo import PromptDataModule
from lightning_grpo.plugin import progress


class Clock(L.Callback):
    """A step takes 2 s, and a validation 100."""

    now = 0.0

    def on_train_batch_start(self, *_):
        self.now += 2

    def on_validation_start(self, *_):
        self.now += 100


def test_a_validation_counts_in_the_time_left_and_not_in_the_next_step(monkeypatch, capsys):
    clock = Clock()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    data = PromptDataModule(harness.rows(), harness.rows(), batch_size=1, chat=False)
    trainer = dict(max_steps=3, val_check_interval=1, enable_progress_bar=True)
    harness.fit(harness.tiny_model("llama"), data, [clock], trainer)
    printed = capsys.readouterr().out
    assert re.findall(r"tokens \| (\S+) s", printed) == ["2.0"] * 3
    assert re.findall(r"(\S+) left", printed) == ["0:00:04", "0:00:52"]
