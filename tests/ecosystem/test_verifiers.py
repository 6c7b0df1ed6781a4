import asyncio
import os
import sys
from statistics import fmean
from types import SimpleNamespace

import harness
import pytest
import verifiers.v1 as vf
import verifiers_task as example

from lightning_grpo import Episodes, PromptDataModule


@pytest.fixture(autouse=True)
def _nothing_is_left_or_uploaded(tmp_path, monkeypatch):
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    yield
    assert not [name for name in os.environ if name.startswith("POLICY_API_KEY")]
    assert "prime_runs" not in sys.modules  # the library with which verifiers uploads


def first_rows(few_words):
    module, data = example.job(few_words)
    return module, PromptDataModule(data.train[:4], batch_size=2, chat=True, seed=0)


def test_the_reward_is_the_tasks_own_and_the_gradient_is_the_dense_one(few_words, train):
    run = train(*first_rows(few_words), num_generations=16)
    for step, groups in enumerate(run.groups):
        lines, scores = [], []
        for group in groups:
            task = group.prompt.row.columns["task"]

            def reward(text, ids, task=task):
                return asyncio.run(task.correct(task.data, SimpleNamespace(last_reply=text)))

            scores += [reward(completion.text, completion.ids) for completion in group.completions]
            lines += harness.lines_of([group], reward)
        assert run.logged[step]["train/episode/failed"] == 0
        assert run.logged[step]["train/rewards/agent"] == pytest.approx(fmean(scores))
        assert harness.error_of(run, step, lines=lines) < 1e-4


class Twice(vf.SingleAgentEnv):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("w8 w10")
        interaction.trace.record_reward("turns", interaction.trace.num_turns, 10.0)


@pytest.fixture
def two_turns(monkeypatch):
    monkeypatch.setitem(sys.modules, "twice", SimpleNamespace(__all__=["Twice"], Twice=Twice))
    monkeypatch.setitem(example.ENV, "id", "twice")


def test_an_environment_with_two_turns_trains_on_one_sequence(few_words, train, two_turns):
    run = train(*first_rows(few_words), max_new_tokens=256)
    for group in run.groups[0]:
        for completion, reward in zip(group.completions, group.rewards, strict=True):
            told = [token for token, has_loss in zip(completion.ids, completion.loss_mask, strict=True) if not has_loss]
            assert told[-5:] == [5, 8, 10, 2, 6]  # the user's message, and the start of the next reply
            assert reward in (20, 21)


@pytest.mark.parametrize("told", [True, False])
def test_an_episode_past_max_turns_is_scored_only_if_verifiers_knows_it(told, few_words, train, two_turns, monkeypatch):
    module, data = first_rows(few_words)
    module.episodes = Episodes(agent=example.play, max_turns=1)
    monkeypatch.setitem(example.ENV["agent"], "max_turns", 1 if told else None)
    run = train(module, data, num_generations=2)
    assert [one.overran for group in run.groups[0] for one in group.completions] == [not told] * 4
    assert run.logged[0]["train/episode/turns"] == 1 and run.logged[0]["train/episode/failed"] == 0
