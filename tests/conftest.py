import gc
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["combinations"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", HF_HUB_OFFLINE="1")
if os.environ.get("TEST_DEVICE", "cpu") != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, and then runs kernels on the CPU


def pytest_collection_finish():
    """The libraries' millions of objects stay to the end. Each search of them would stall every thread for a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from harness import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Lightning's loggers do not pass their records up to pytest's handler."""
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    return caplog


@pytest.fixture
def config(tiny_folder, monkeypatch):
    """A small job for the command, in the working directory. Returns the flag that names it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lightning-grpo"])
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    Path("my_rewards.py").write_text("def correct(completion):\n    return sum(map(ord, completion))\n")
    Path("rows.csv").write_text("prompt\nw5 w6\nw7\n")
    Path("run.yaml").write_text(f"""
model:
  model: {tiny_folder}
  rewards: [my_rewards.correct]
  lora: {{r: 4, target_modules: all-linear}}
  loss: {{loss_type: dapo, epsilon_high: 0.28}}
  sampling: {{num_generations: 4, max_new_tokens: 5}}
  optimizer: {{class_path: torch.optim.Adam, init_args: {{lr: 0.05}}}}
  scheduler: {{class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {{gamma: 0.5}}}}
data: {{train: rows.csv, val: rows.csv, batch_size: 16}}
trainer: {{max_steps: 2, accelerator: cpu}}
seed_everything: 0
""")
    return "--config=run.yaml"
