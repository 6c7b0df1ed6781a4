"""Seconds for a rollout of episodes, on a tiny model: with steps that wait, and with ten times the turns."""

import itertools
import time

import openai
from measure import apart, print_row

from lightning_grpo import Environment, Episodes, PromptDataModule, Sampling


def seconds(kind: str, turns: int, wait: float) -> float:
    """Five episodes, of which the n-th waits after its n-th turn. The best of three rollouts."""
    import harness

    numbers, http = itertools.count(), openai.DefaultHttpxClient()

    class World(Environment):
        def reset(self):
            self.number, self.turn = next(numbers) % 5, -1

        def step(self, message):
            self.turn += 1
            time.sleep(wait * (self.turn == self.number))
            return harness.words(20, self.turn) if self.turn + 1 < turns else None

        def reward(self):
            return 0.0

    def agent(prompt, base_url, api_key):
        client, world = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http), World()
        world.reset()
        while True:
            reply = client.chat.completions.create(model="policy", messages=prompt).choices[0].message
            if (told := world.step(reply.content)) is None:
                return 0.0
            prompt += [reply, {"role": "user", "content": told}]

    episodes = Episodes(**{kind: {"agent": agent, "environment": World}[kind]}, max_turns=turns)
    sampling = Sampling(5, 100 * turns, stop_token_ids=list(range(100, 130)))
    model, data = (
        harness.tiny_model("llama", num_hidden_layers=4, max_position_embeddings=8192),
        PromptDataModule(harness.rows(50), chat=True),
    )
    run = harness.fit(model, data, trainer={"max_steps": 3}, episodes=episodes, sampling=sampling, rewards=[])
    assert all(step["train/episode/turns"] == turns for step in run.logged)
    return min(step["train/time/rollout"] for step in run.logged)


if __name__ == "__main__":
    print_row("five episodes", "5 turns, one wait of 2 s each", "4 turns", "40 turns", "ratio", header=True)
    for kind in ("environment", "agent"):
        waiting, few, many = (apart(seconds, kind, *case) for case in ((5, 2), (4, 0), (40, 0)))
        print_row(kind, f"{waiting:.2f} s", f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}")
