"""Train on a reasoning-gym task. Run: pip install reasoning-gym==0.1.25 && python examples/reasoning_gym_task.py"""

import re

import lightning as L
import reasoning_gym
from peft import LoraConfig

from lightning_grpo import GRPOModule, PromptDataModule, Sampling

TASK = reasoning_gym.create_dataset("chain_sum", max_terms=2, max_digits=1, size=2000, seed=0)


def score(completion: str, entry: dict) -> float:
    """The task's own score for the last number that the model wrote."""
    numbers = re.findall(r"-?\d+", completion)
    return TASK.score_answer(numbers[-1] if numbers else None, entry)


def job(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> tuple[GRPOModule, PromptDataModule]:
    # The generator repeats questions, across seeds too. With one row for each, no held-out question is trained on.
    entries = {entry["question"]: entry for entry in TASK}
    rows = [{"prompt": question, "entry": entry} for question, entry in entries.items()]
    module = GRPOModule(
        model,
        rewards=[score],
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=16),
        learning_rate=3e-4,
    )
    return module, PromptDataModule(rows, val_size=40, batch_size=4)


if __name__ == "__main__":
    L.seed_everything(0)
    module, data = job()
    trainer = L.Trainer(max_steps=30, gradient_clip_val=1.0, log_every_n_steps=1, num_sanity_val_steps=0)
    before = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    trainer.fit(module, data)
    after = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    print(f"Held-out score: {before:.2f} before, {after:.2f} after")
