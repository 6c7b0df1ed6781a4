"""Teach a 135M model to keep a total over two turns with an environment. Run: python examples/running_total.py"""

import re

import lightning as L
from peft import LoraConfig

from lightning_grpo import Environment, Episodes, GRPOModule, PromptDataModule, Sampling
from lightning_grpo.callbacks import CompletionLogger


class RunningTotal(Environment):
    """Asks for a sum, and then for one more number to be added to it. Each right answer earns a half."""

    def reset(self, numbers: list[int]) -> None:
        self.numbers, self.answers = numbers, []

    def step(self, message: str) -> str | None:
        total = sum(self.numbers[: len(self.answers) + 2])
        self.answers.append(re.findall(r"\d+", message)[-1:] == [str(total)])
        return f"What is that plus {self.numbers[2]}?" if len(self.answers) == 1 else None

    def reward(self) -> float:
        return sum(self.answers) / 2


if __name__ == "__main__":
    L.seed_everything(0)
    triples = [(a, b, c) for a in range(2, 10) for b in range(2, 8) for c in range(1, 4)]
    rows = [{"prompt": f"What is {a} + {b}?", "numbers": [a, b, c]} for a, b, c in triples]
    module = GRPOModule(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        episodes=Episodes(environment=RunningTotal, max_turns=2),
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=48),
        learning_rate=3e-4,
    )
    data = PromptDataModule(rows, val_size=16, batch_size=4, val_batch_size=16)
    callbacks = [CompletionLogger()]
    trainer = L.Trainer(
        max_steps=12, gradient_clip_val=1.0, num_sanity_val_steps=0, log_every_n_steps=1, callbacks=callbacks
    )
    before = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    trainer.fit(module, data)
    after = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")
