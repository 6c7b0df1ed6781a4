"""Teach a 256M vision-language model to count the circles in pictures drawn here. Run: python examples/counting.py"""

import random

import lightning as L
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.callbacks import CompletionLogger, VisionChunking

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def draw(seed: int) -> dict:
    choose, image = random.Random(seed), Image.new("RGB", (512, 512), "white")
    count = choose.randint(1, 4)
    for cell in choose.sample(range(9), count):
        centre = cell % 3 * 160 + choose.randint(76, 116), cell // 3 * 160 + choose.randint(76, 116)
        ImageDraw.Draw(image).circle(centre, choose.randint(30, 55), choose.choice(["red", "green", "blue", "orange"]))
    return {"prompt": "How many circles are there?", "image": image, "answer": count}


def counted(completion: str, answer: int) -> float:
    """1 for the right digit and nothing else."""
    return float(completion.strip(" .\n") == str(answer))


if __name__ == "__main__":
    L.seed_everything(0)
    module = GRPOModule(
        MODEL,
        processor=AutoProcessor.from_pretrained(MODEL, do_image_splitting=False),  # one tile a picture
        rewards=[counted],
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=8),
        learning_rate=3e-4,
    )
    data = PromptDataModule([draw(seed) for seed in range(120)], val_size=16, batch_size=4)
    callbacks = [VisionChunking(), CompletionLogger()]
    trainer = L.Trainer(
        max_steps=12, gradient_clip_val=1.0, num_sanity_val_steps=0, log_every_n_steps=1, callbacks=callbacks
    )
    before = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    trainer.fit(module, data)
    after = trainer.validate(module, data, verbose=False)[0]["val/reward"]
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")
