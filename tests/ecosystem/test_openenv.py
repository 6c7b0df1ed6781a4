from statistics import fmean

import dense
import harness
import openenv_task as example
import pytest
from openenv import GenericEnvClient

from lightning_grpo import PromptDataModule

END = harness.tokenizer().eos_token_id


def replayed(url, seed, turns):
    """What a new session says to the model's messages, and the reward that it gives."""
    with GenericEnvClient(url).sync() as client:
        client.reset(seed=seed)
        results = [client.step({"message": turn["content"]}) for turn in turns if turn["role"] == "assistant"]
    return [result.observation["text"] for result in results], sum(result.reward for result in results)


def test_replies_and_rewards_are_the_servers_and_the_gradient_is_the_dense_one(few_words, train):
    module, data = example.job(url := example.serve(), few_words)
    run = train(module, PromptDataModule(data.train, batch_size=6, chat=True, seed=0))
    for step, groups in enumerate(run.groups):
        lines, scores = [], []
        for group in groups:
            rewards = []
            for completion in group.completions:
                whole = completion.turns if completion.ids[-1] == END else completion.turns[:-1]  # else it was cut off
                hints, reward = replayed(url, group.prompt.row.columns["seed"], whole)
                heard = [turn["content"] for turn in completion.turns if turn["role"] == "user"]
                assert heard == hints[: len(heard)]
                rewards.append(reward)
            scores += rewards
            for completion, advantage in zip(group.completions, dense.advantages(rewards), strict=True):
                lines.append(dense.Line(group.prompt.ids, completion.ids, advantage, completion.loss_mask))
        assert run.logged[step]["train/episode/turns"] > 1.5
        assert run.logged[step]["train/rewards/environment"] == pytest.approx(fmean(scores))
        assert harness.error_of(run, step, lines=lines) < 1e-4
