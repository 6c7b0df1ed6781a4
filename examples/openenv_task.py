"""Train on an OpenEnv server. Run: pip install openenv==0.10.0 && python examples/openenv_task.py"""

import re
import socket
from random import Random
from threading import Thread

import lightning as L
import uvicorn
from openenv import GenericEnvClient
from openenv.core import env_server
from peft import LoraConfig

from lightning_grpo import Environment, Episodes, GRPOModule, PromptDataModule, Sampling


class Remote(Environment):
    """One session on an OpenEnv server. Another server needs its own names for `message` and `text`."""

    async def reset(self, url: str, seed: int) -> str:
        self.client, self.total = GenericEnvClient(url), 0.0
        return (await self.client.reset(seed=seed)).observation["text"]

    async def step(self, message: str) -> str | None:
        result = await self.client.step({"message": message})
        self.total += result.reward or 0.0
        return None if result.done else result.observation["text"]

    def reward(self) -> float:
        return self.total

    async def close(self) -> None:
        await self.client.close()


def job(url: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> tuple[GRPOModule, PromptDataModule]:
    module = GRPOModule(
        model,
        episodes=Episodes(environment=Remote, max_turns=2),
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=64),
        learning_rate=3e-4,
    )
    rows = [{"prompt": "Answer briefly.", "url": url, "seed": seed} for seed in range(100)]
    return module, PromptDataModule(rows, batch_size=2, chat=True)


# The server's side. With the URL of a server that is already running, none of it is needed.
class Answer(env_server.Action):
    message: str


class Question(env_server.Observation):
    text: str


class TwoSums(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = env_server.State()

    def reset(self, seed: int = 0) -> Question:
        self.left = Random(seed).sample([(a, b) for a in range(2, 10) for b in range(2, 10)], 2)
        return self.ask()

    def step(self, action: Answer) -> Question:
        total = sum(self.left.pop(0))
        return self.ask(reward=0.5 if re.findall(r"\d+", action.message)[-1:] == [str(total)] else 0.0)

    def ask(self, reward: float | None = None) -> Question:
        text = "What is {} + {}?".format(*self.left[0]) if self.left else ""
        return Question(text=text, reward=reward, done=not self.left)


def serve() -> str:
    """Starts the server in a thread, with room for every completion of a batch, and returns its URL."""
    app = env_server.create_fastapi_app(TwoSums, Answer, Question, max_concurrent_envs=64)
    listener = socket.create_server(("127.0.0.1", 0))
    Thread(target=uvicorn.Server(uvicorn.Config(app, log_level="warning")).run, args=[[listener]], daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


if __name__ == "__main__":
    L.seed_everything(0)
    L.Trainer(max_steps=10, gradient_clip_val=1.0, log_every_n_steps=1).fit(*job(serve()))
