"""Generated tokens until a held-out score is reached, with and without `Curriculum`, on a task of mixed difficulty.

A quarter of the 48 prompts are the demo's sums. The rest are products of two three-digit numbers, which the model
does not get right. The held-out prompts are other sums. The learning rate is a fifth of the demo's, at which the
score would be reached within the first pass, before a curriculum knows anything.
"""

import random
import sys
from pathlib import Path

import lightning as L
from measure import QUIET, apart, print_row

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.callbacks import Curriculum

sys.path.append(str(Path(__file__).parents[1]))
from examples.arithmetic import ROWS, correct

TARGET, EVERY, MOST_STEPS = 0.7, 4, 96


class Tally(L.Callback):
    def __init__(self):
        self.tokens, self.signal, self.curve = 0, [], []

    def on_train_batch_end(self, trainer, module, *_):
        self.tokens += int(module.logged["tokens"])
        self.signal.append(1 - module.logged["frac_reward_zero_std"])

    def on_validation_end(self, trainer, module):
        self.curve.append(round(module.logged["reward"], 2))
        trainer.should_stop = module.logged["reward"] >= TARGET


def run(seed: int, curriculum: bool) -> tuple:
    draw = random.Random(0)
    sums, pairs = draw.sample(ROWS, 36), [(draw.randrange(100, 1000), draw.randrange(100, 1000)) for _ in range(36)]
    rows = sums[:12] + [{"prompt": f"What is {a} * {b}?", "answer": a * b} for a, b in pairs]
    L.seed_everything(seed)
    module = GRPOModule(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        rewards=[correct],
        lora={"r": 16, "target_modules": "all-linear"},
        sampling=Sampling(num_generations=8, max_new_tokens=15),
        val_sampling={"num_generations": 4},
        learning_rate=6e-5,
    )
    validation = dict(val_check_interval=EVERY, check_val_every_n_epoch=None, num_sanity_val_steps=0)
    callbacks = [tally := Tally(), *[Curriculum()] * curriculum]
    trainer = L.Trainer(max_steps=MOST_STEPS, gradient_clip_val=1.0, callbacks=callbacks, **validation, **QUIET)
    trainer.fit(module, PromptDataModule(rows, sums[12:], batch_size=4, val_batch_size=24, chat=True))
    tokens = f"{tally.tokens:,}" if tally.curve[-1] >= TARGET else f"over {tally.tokens:,}"
    return tokens, trainer.global_step, f"{sum(tally.signal) / len(tally.signal):.0%}", " ".join(map(str, tally.curve))


if __name__ == "__main__":
    print_row("seed", "curriculum", f"tokens to {TARGET}", "steps", "groups with signal", "held out", header=True)
    for seed in (0, 1):
        for curriculum in (False, True):
            print_row(seed, "yes" if curriculum else "no", *apart(run, seed, curriculum))
