from dataclasses import asdict

import dense
import harness
import pytest
import torch
from harness import Scripted, fit
from tiny_models import tiny_model

from lightning_grpo import GRPOLoss, PromptDataModule
from lightning_grpo.records import Trajectory
from lightning_grpo.update.updater import Updater


def through_a_file(monkeypatch, change=lambda fields: fields):
    """Every update trains on trajectories that were saved and loaded again. Returns them, by step."""
    plan, seen = Updater.plan, []

    def reloading(self, trajectories, *rest):
        torch.save([asdict(one) for one in trajectories], "rollout.pt")
        seen.append([Trajectory(**change(fields)) for fields in torch.load("rollout.pt", weights_only=True)])
        return plan(self, seen[-1], *rest)

    monkeypatch.setattr(Updater, "plan", reloading)
    return seen


def test_the_update_needs_only_flat_records_and_their_prompts(monkeypatch):
    seen, data = through_a_file(monkeypatch), PromptDataModule(harness.rows(), batch_size=2, shuffle=False)
    loss = GRPOLoss(mask_truncated_completions=True)
    run = fit(tiny_model("llama"), data, trainer={"max_steps": 2}, rollout=Scripted(), loss=loss)
    assert [{(one.prompt_key, one.policy_version) for one in step} for step in seen] == [
        {((0, 0), 0), ((0, 1), 0)},
        {((0, 2), 1)},
    ]
    assert harness.error_of(run, 1, mask_truncated_completions=True) < 1e-4


@pytest.mark.parametrize("kept", [0, 2])
def test_each_token_has_an_advantage_of_its_own(kept, monkeypatch):
    through_a_file(monkeypatch, lambda f: f | {"advantages": [a * (i == kept) for i, a in enumerate(f["advantages"])]})
    run = fit(tiny_model("llama"), rollout=Scripted([4]))
    lines = harness.lines_of(run.steps[0].groups)
    for line in lines:  # one token in four, over four times as many
        line.mask, line.advantage = [i == kept for i in range(4)], line.advantage / 4
    assert dense.relative_error(run.steps[0].gradient, dense.gradient(run.plain, lines)) < 1e-4
