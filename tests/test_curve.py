"""Whole runs against stored numbers, which show a silent change anywhere between the data and the optimizer."""

import json
from functools import partial
from pathlib import Path

import harness
import pytest
import torch

from lightning_grpo import GRPOLoss, PromptDataModule, Sampling

HERE = Path(__file__).parent
LOGGED = ("loss", "grad_norm", "reward", "entropy", "completion_length", "kl", "clip_ratio")
RUNS = {
    "sampled, with LoRA and a reference": lambda: dict(
        lora={"r": 4, "target_modules": "all-linear"},
        loss=GRPOLoss(beta=0.1),
        sampling=Sampling(4, 6, temperature=0.9, stop_token_ids=list(range(20, 40))),
        optimizer=partial(torch.optim.SGD, lr=2.0),
    ),
    "scripted, with every weight and mini-batches": lambda: dict(
        rollout=harness.Scripted(),
        loss=GRPOLoss("grpo", entropy_coef=0.01, mask_truncated_completions=True, scale_rewards="batch"),
        optimizer=partial(torch.optim.SGD, lr=0.3, momentum=0.5),
        num_iterations=2,
        steps_per_generation=2,
        trainer={"accumulate_grad_batches": 2, "gradient_clip_val": 1.0},
    ),
}


def curve(name):
    torch.manual_seed(0)
    options = RUNS[name]()
    options["trainer"] = options.get("trainer", {}) | {"max_steps": 6}
    data = PromptDataModule(harness.rows(*range(3, 11)), batch_size=2, seed=1, chat=False)
    logged = harness.fit(str(HERE / "checkpoint" / "format_1" / "model"), data, **options).logged
    return {key: values for key in LOGGED if (values := [s[f"train/{key}"] for s in logged if f"train/{key}" in s])}


@pytest.mark.parametrize("name", RUNS)
def test_the_curve_is_the_stored_one(name):
    """The first release gave these numbers. Kernels for AVX-512 and for SSE differ in them by under 1e-6."""
    stored = json.loads((HERE / "curve.json").read_text())[name]
    assert curve(name) == {key: pytest.approx(values, rel=1e-4, abs=2e-6) for key, values in stored.items()}
