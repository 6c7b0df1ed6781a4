import asyncio

import harness
import numpy as np
import pytest
import torch
from harness import Scripted, fit
from tiny_models import tiny_model

from lightning_grpo import PromptDataModule, RewardError


def scored(*rewards, data=None, **options):
    run = fit(tiny_model("llama"), data or harness.rows(4, 5), rewards=rewards, rollout=Scripted(), **options)
    return run.groups[0], run.logged[0]


def test_both_forms_get_what_they_name_and_are_weighted():
    def each(prompt, completion, number):
        assert isinstance(prompt, str) and isinstance(completion, str)
        return np.float32(number) if number else None

    def batch(completion_ids):
        return torch.tensor([len(ids) for ids in completion_ids])

    groups, _ = scored(each, batch, reward_weights=[10, 0.5])
    assert [group.rewards for group in groups] == [[0.5, 6, 3.5, 1.5], [10.5, 16, 13.5, 11.5]]


def test_a_reward_written_for_trl_runs_unchanged():
    def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **kwargs):
        assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant"
        assert kwargs == {"number": [0] * 4 + [1] * 4} and (trainer_state.global_step, trainer_state.max_steps) == (
            0,
            1,
        )
        log_metric("accuracy", 0.5)
        log_extra("length", [len(ids) for ids in completion_ids])
        return [len(completion[0]["content"]) for completion in completions]

    groups, logged = scored(reward, data=PromptDataModule(harness.rows(4, 5), shuffle=False, chat=True))
    assert logged["train/accuracy"] == 0.5 and groups[1].extras == {"length": [1, 12, 7, 3]}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1.0], "lambda returned 1 values for the 8 completions from train, row 0"),
        (lambda completions: 1.0, "lambda returned a float"),
        (lambda completion, number: "1" if number else 1, "lambda returned '1' for train, row 1"),
        (lambda completion, number: 1 / (1 - number), "train, row 1, the reward lambda raised ZeroDivisionError"),
        (lambda completions, number: [1 / (1 - n) for n in number], "On train, row 1, the reward lambda raised"),
        (lambda completion, answer: 1, r"needs 'answer', but .* \(it has: number\)"),
    ],
)
def test_a_failing_reward_is_named_with_its_row(reward, message):
    with pytest.raises(RewardError, match=message):
        scored(reward)


def test_async_rewards_run_together_up_to_the_limit_and_time_out():
    running = []

    async def slow(completion, completion_ids):
        running.append(running[-1] + 1 if running else 1)
        try:
            await asyncio.sleep(60 if len(completion_ids) == 7 else 0.01)
        finally:
            running.append(running[-1] - 1)
        return len(completion_ids)

    with pytest.warns(UserWarning, match="slow took over reward_timeout"):
        groups, logged = scored(slow, reward_concurrency=3, reward_timeout=1.0)
    assert max(running) == 3 and logged["train/missing_rewards"] == 2 and groups[0].rewards[:2] == [1, 12]
