"""Turns join the batch that the default engine is decoding."""

import asyncio
import random
import time

import dense
import harness
import openai
import pytest
import torch
from talking import characters
from tiny_models import tiny_model

from lightning_grpo import Environment, Episodes, PromptDataModule, Sampling
from lightning_grpo.model.network import Network


@pytest.fixture(autouse=True)
def _not_left_deterministic():
    yield
    torch.use_deterministic_algorithms(False)


def never_stopping():
    """The end token's logit is 0, and some other one is always far above that."""
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=2048, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight *= 1000
        model.lm_head.weight[[2, model.generation_config.eos_token_id]] = 0
    return model


@pytest.mark.parametrize("deterministic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_ten_short_turns_end_before_one_of_a_thousand_tokens(deterministic):
    ended = []
    long_turn_is_sent = asyncio.Event()

    async def agent(prompt, turns, tokens, base_url, api_key):
        messages = [{"role": "user", "content": prompt}]
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            if turns > 1:
                await long_turn_is_sent.wait()
            long_turn_is_sent.set()
            for _ in range(turns):
                reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=tokens)
                messages += [reply.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
        ended.append((turns, reply.usage.completion_tokens))
        return 0.0

    rows = [{"prompt": "Long", "turns": 1, "tokens": 1000}, {"prompt": "Short", "turns": 10, "tokens": 3}]
    module = harness.module_for(
        never_stopping(),
        processor=characters(),
        rewards=[],
        episodes=Episodes(agent=agent, max_turns=10),
        sampling=Sampling(1, 1100),
    )
    harness.trainer_for(deterministic=deterministic).validate(module, PromptDataModule(val=rows), verbose=False)
    assert ended == [(10, 3), (1, 1000)]


class Dawdles(Environment):
    def reset(self):
        self.turns = 0

    def step(self, message):
        time.sleep(random.SystemRandom().uniform(0, 0.03))
        self.turns += 1
        return "w50" if self.turns < 4 else None

    def reward(self):
        return 0.0


def play(reward=harness.varied, **trainer):
    """Turns have 20 tokens on average, and some have several times as many."""
    sampling = Sampling(4, 200, stop_token_ids=list(range(20, 27)))
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=512)
    data = PromptDataModule(harness.rows(5, 40), batch_size=2, shuffle=False, chat=True)
    episodes = Episodes(environment=Dawdles)
    return harness.fit(model, data, rewards=[reward], episodes=episodes, sampling=sampling, trainer=trainer)


@pytest.mark.slow
def test_a_deterministic_run_repeats_bit_for_bit_however_long_the_environment_takes():
    first, second = (play(deterministic=True, max_steps=2) for _ in range(2))
    logprobs = [[c.logprobs for group in run.groups[1] for c in group.completions] for run in (first, second)]
    assert logprobs[0] == logprobs[1]
    weights = (harness.weights_of(run.module.model) for run in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_turns_that_join_a_running_batch_have_plain_log_probs_and_the_model_is_patched_once(monkeypatch):
    phases, patched = [], Network.patched
    monkeypatch.setattr(Network, "patched", lambda *args, **options: phases.append(1) or patched(*args, **options))
    monkeypatch.setattr(harness.Recorder, "on_train_batch_start", lambda *_: phases.clear(), raising=False)
    run = play(lambda completion: len(phases))
    assert run.logged[0]["train/episode/turns"] > 2
    assert run.logged[0]["train/rewards/lambda"] == 1  # by the time that the rollout is scored
    for group in run.groups[0]:
        for completion in group.completions:
            with torch.no_grad():
                plain = dense.scores(run.plain, dense.Line(group.prompt.ids, completion.ids, 0))[0]
            sampled = torch.tensor(completion.loss_mask)
            assert torch.tensor(completion.logprobs)[sampled] == pytest.approx(plain[sampled], abs=1e-4)
