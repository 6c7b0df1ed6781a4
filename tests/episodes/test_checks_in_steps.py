import harness
from talking import Says, characters
from tiny_models import tiny_model

from lightning_grpo import Environment, Episodes, Sampling
from lightning_grpo.rewards import RegexMatch, pool


def test_a_built_in_reward_without_a_verdict_in_a_step_is_a_time_out(monkeypatch):
    class Checks(Environment):
        def step(self, message):
            RegexMatch("(a+)+$")(message)

        def reward(self):
            return 0.0

    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.5)
    options = dict(data=[{"prompt": [{"role": "user", "content": "Go"}]}], processor=characters())
    options |= dict(rollout=Says("a" * 60 + "b"), sampling=Sampling(2, 80))
    run = harness.fit(tiny_model("llama"), episodes=Episodes(environment=Checks), **options)
    assert run.logged[0]["train/episode/timeouts"] == 1
