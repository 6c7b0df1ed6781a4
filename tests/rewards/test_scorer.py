import asyncio
import copy
import sys
import threading

import harness
import numpy as np
import pytest
import torch
from harness import Scripted, fit
from tiny_models import tiny_model

from lightning_grpo import Environment, Episodes, PromptDataModule, RewardError
from lightning_grpo.metrics import BUILT_IN
from lightning_grpo.rollout import Completion, Rollout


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
        (
            lambda completions, number: [1 / (1 - n) for n in number],
            "On train, row 0; train, row 1, the reward lambda raised ZeroDivisionError",
        ),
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


class Says(Rollout):
    def __init__(self, ids):
        self.ids = ids

    def generate(self, requests, sampling):
        return [[Completion(list(self.ids), [-1.0] * len(self.ids), False) for _ in r.seeds] for r in requests]


def test_rewards_see_tags_that_are_special_tokens_but_no_end_token():
    tokenizer, seen = harness.tokenizer(), []
    tokenizer.add_special_tokens({"additional_special_tokens": ["w20", "w21"]})
    ids = tokenizer.convert_tokens_to_ids(["w20", "w30", "w21", "w31", tokenizer.eos_token])
    fit(tiny_model("llama"), processor=tokenizer, rollout=Says(ids), rewards=lambda completion: seen.append(completion))
    assert set(seen) == {"w20 w30 w21 w31"}


def test_a_reward_can_ask_for_the_start_of_a_prefilled_reply():
    chats = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": "w50 w51"}] for word in ("w10", "w11")
    ]
    data = PromptDataModule([{"prompt": chat} for chat in chats], continue_final_message=True)
    groups, _ = scored(lambda completion, prefill: prefill == "w50 w51", data=data)
    assert [group.rewards for group in groups] == [[1] * 4] * 2


def test_each_reward_and_environment_has_its_own_copy_of_a_column():
    class Pops(Environment):
        def reset(self, items):
            assert items.pop() == 3

        def step(self, message):
            return None

        def reward(self):
            return 0.0

    data = [{"prompt": "w10 w11", "items": [1, 2, 3]}]
    before = copy.deepcopy(data)
    rewards = lambda completion, items: items.pop(), lambda completions, items: [some.pop() for some in items]
    groups, _ = scored(*rewards, data=data, episodes=Episodes(environment=Pops))
    assert groups[0].rewards == [6] * 4 and data == before


@pytest.mark.slow
def test_an_async_reward_that_blocks_is_named():
    over = threading.Event()

    async def sleeper(completion):
        over.wait(999)

    with pytest.raises(RewardError, match=r"sleeper.* has blocked the event loop"):
        scored(sleeper, reward_timeout=0.3)
    over.set()


async def leaves_later(completion):
    sys.exit(0)


@pytest.mark.parametrize("reward", [lambda completion: sys.exit(0), leaves_later])
def test_a_reward_that_exits_is_an_error(reward):
    with pytest.raises(RewardError, match="raised SystemExit"):
        scored(reward)


def test_one_event_loop_serves_validate_and_then_fit():
    gate, loops = asyncio.Semaphore(1), set()

    async def judge(completion):
        async with gate:
            await asyncio.sleep(0.001)
        loops.add(asyncio.get_running_loop())
        return 1.0

    module = harness.module_for(tiny_model("llama"), rewards=[judge], rollout=Scripted())
    data = PromptDataModule(harness.rows(), harness.rows())
    harness.trainer_for().validate(module, data, verbose=False)
    harness.trainer_for().fit(module, data)
    assert len(loops) == 1


def test_a_batch_reward_that_raises_is_called_once():
    calls = []

    def paid(completions):
        calls.append(len(completions))
        raise ConnectionError

    with pytest.raises(RewardError):
        scored(paid)
    assert calls == [8]


def test_a_logged_name_of_ours_is_kept_apart():
    def reward(completions, log_metric):
        log_metric("reward", 1000)
        return list(range(len(completions)))

    _, logged = scored(reward, loss={"beta": 0.1})
    assert (logged["train/reward"], logged["train/custom/reward"]) == (3.5, 1000)
    others = {name.removeprefix("train/") for name in logged} - {*BUILT_IN, "step", "epoch"}
    assert others == {"custom/reward", "rewards/reward"}


def test_pass_at_k_counts_every_row_and_the_reward_that_is_named():
    def maths(completion, number):
        return 1.0 if number < 4 else None

    def code(completion, number):
        return None if number < 4 else 0.0

    def style(completion):
        return 1.0

    def passed(*rewards, **options):
        module = harness.module_for(tiny_model("llama"), rewards=rewards, rollout=Scripted(), **options)
        data = PromptDataModule(val=harness.rows(*[3] * 12), batch_size=5)
        return harness.trainer_for().validate(module, data, verbose=False)[0]["val/pass@1"]

    assert passed(maths, code) == pytest.approx(1 / 3)
    assert passed(style, code, pass_at_k_reward="code") == 0
    with pytest.raises(ValueError, match="pass_at_k_reward='cod'"):
        passed(style, code, pass_at_k_reward="cod")
