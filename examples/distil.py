"""Distil SmolLM2-360M into SmolLM2-135M, on the student's own completions. Run: python examples/distil.py"""

import lightning as L

from lightning_grpo import GRPOModule, PromptDataModule, Sampling

QUESTIONS = ["What is {}?", "Describe {} in one sentence.", "Where would you find {}?", "Tell me a fact about {}."]
THINGS = """
    volcano violin penguin glacier compass cactus lighthouse telescope desert beehive rainbow submarine library comet
    bridge dolphin windmill forest magnet castle bicycle coral piano river tornado camel harbour diamond satellite cave
"""

if __name__ == "__main__":
    L.seed_everything(0)
    rows = [{"prompt": question.format(f"a {thing}")} for thing in THINGS.split() for question in QUESTIONS]
    data = PromptDataModule(rows[:-24], rows[-24:], batch_size=16, val_batch_size=24)  # six things are held out
    module = GRPOModule(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
        lora={"r": 16, "target_modules": "all-linear"},
        sampling=Sampling(num_generations=1, max_new_tokens=24),
        val_sampling={"num_generations": 4},
        learning_rate=3e-4,
    )
    trainer = L.Trainer(max_steps=20, gradient_clip_val=1.0, limit_val_batches=0, log_every_n_steps=1)
    judge = L.Trainer(logger=False)
    before = judge.validate(module, data, verbose=False)[0]["val/teacher_kl"]
    trainer.fit(module, data)
    after = judge.validate(module, data, verbose=False)[0]["val/teacher_kl"]
    print(f"KL to the teacher on held-out prompts, in nats a token: {before:.3f} before, {after:.3f} after")
