"""Teach a 135M model to answer a sum and then stop. Run: python examples/arithmetic.py"""

import re

import lightning as L
from peft import LoraConfig

from lightning_grpo import GRPOModule, PromptDataModule, Sampling

ROWS = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(2, 20) for b in range(2, 10)]
MAX_TOKENS = 14


def correct(completion: str, completion_ids: list[int], answer: int) -> float:
    """1 if the last number is right and the model stopped in time."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(answer)] and len(completion_ids) <= MAX_TOKENS)


if __name__ == "__main__":
    L.seed_everything(0)
    module = GRPOModule(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        rewards=[correct],
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=MAX_TOKENS + 1),
        learning_rate=3e-4,
    )
    data = PromptDataModule(ROWS, val_size=24, batch_size=4)
    trainer = L.Trainer(max_steps=30, gradient_clip_val=1.0, log_every_n_steps=1, num_sanity_val_steps=0)
    before = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    trainer.fit(module, data)
    after = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    print(f"Held-out success: {before:.0%} before, {after:.0%} after")
