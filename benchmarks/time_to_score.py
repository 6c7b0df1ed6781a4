"""The demo's task with this package and with TRL: held-out reward against steps and against time, over two seeds.

Both get the same model, first adapter, order of rows and settings. Each step's adapter is kept, and one evaluator
scores both trainers' afterwards, so the times are of training alone.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import lightning as L
import numpy as np
import torch
import transformers
from measure import QUIET, apart, clock, print_row
from peft import LoraConfig, get_peft_model

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.ops import matmul

sys.path.append(str(Path(__file__).parents[1]))
from examples.arithmetic import MAX_TOKENS, ROWS, correct

PROMPTS, GENERATIONS, LEARNING_RATE, HELD_OUT = 4, 8, 3e-4, 24
TRAINERS = {"lightning_grpo": "#0969da", "TRL": "#bc4c00"}


def reward(completions, completion_ids, answer, **_):
    return [
        correct(chat[-1]["content"], *rest) for chat, *rest in zip(completions, completion_ids, answer, strict=True)
    ]


class Run:
    def __init__(self, options: argparse.Namespace, seed: int) -> None:
        self.options, self.seed, self.seconds, self.snapshots = options, seed, 0.0, []
        rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
        random.Random(0).shuffle(rows)
        self.held_out, rows, draw = rows[:HELD_OUT], rows[HELD_OUT:], random.Random(seed)
        self.rows = [
            row for _ in range(options.steps * PROMPTS // len(rows) + 1) for row in draw.sample(rows, len(rows))
        ]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        torch.manual_seed(seed)
        self.model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).to(options.device)
        self.bf16 = options.dtype == "bfloat16"
        self.keep(0)

    def keep(self, step: int) -> None:
        weights = {name: w.detach().cpu().clone() for name, w in self.model.named_parameters() if w.requires_grad}
        self.snapshots.append((step, self.seconds, weights))

    def begin_step(self) -> None:
        self.start = clock(self.options.device)

    def end_step(self, step: int) -> None:
        self.seconds += clock(self.options.device) - self.start
        if step % self.options.every == 0:
            self.keep(step)

    def module(self, seed: int) -> GRPOModule:
        options = dict(sampling=Sampling(GENERATIONS, MAX_TOKENS + 1), learning_rate=LEARNING_RATE, seed=seed)
        return GRPOModule(self.model, processor=self.tokenizer, rewards=[reward], **options)

    def trainer(self, **options) -> L.Trainer:
        precision = "bf16-mixed" if self.bf16 else "32-true"
        return L.Trainer(accelerator=self.options.device, devices=1, precision=precision, **options, **QUIET)

    def train_ours(self) -> None:
        hooks = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: self.begin_step(),
            on_train_batch_end=lambda trainer, *_: self.end_step(trainer.global_step),
        )
        trainer = self.trainer(max_steps=self.options.steps, gradient_clip_val=1.0, callbacks=[hooks])
        trainer.fit(self.module(self.seed), PromptDataModule(self.rows, batch_size=PROMPTS, shuffle=False))

    def train_trl(self) -> None:
        import datasets
        from trl import GRPOConfig, GRPOTrainer

        hooks, options = transformers.TrainerCallback(), self.options
        hooks.on_step_begin = lambda *_, **__: self.begin_step()
        hooks.on_step_end = lambda _, state, *__, **___: self.end_step(state.global_step)
        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                folder, use_cpu=options.device == "cpu", bf16=self.bf16, report_to="none", save_strategy="no",
                max_steps=options.steps, num_generations=GENERATIONS, max_completion_length=MAX_TOKENS + 1,
                learning_rate=LEARNING_RATE, lr_scheduler_type="constant", weight_decay=0.0, max_grad_norm=1.0,
                gradient_checkpointing=False, shuffle_dataset=False, seed=self.seed,
                per_device_train_batch_size=options.trl_rows,
                gradient_accumulation_steps=PROMPTS * GENERATIONS // options.trl_rows,
            )  # fmt: skip
            rows = datasets.Dataset.from_list(self.rows)
            GRPOTrainer(self.model, [reward], config, rows, processing_class=self.tokenizer, callbacks=[hooks]).train()

    def scored(self, weights: dict) -> float:
        self.model.load_state_dict(weights, strict=False)
        data = PromptDataModule(val=self.held_out, batch_size=HELD_OUT)
        return self.trainer().validate(self.module(1000 + self.seed), data, verbose=False)[0]["val/reward"]


def curve(options: argparse.Namespace, trainer: str, seed: int) -> np.ndarray:
    """[3, points]: the step, the seconds of training so far, and the held-out reward."""
    if options.no_onednn:
        matmul.MIN_WEIGHTS = sys.maxsize
    run = Run(options, seed)
    run.train_trl() if trainer == "TRL" else run.train_ours()
    return np.array([(step, seconds, run.scored(weights)) for step, seconds, weights in run.snapshots]).T


def reaching(score: float, along: np.ndarray, rewards: np.ndarray) -> float:
    """Where the straight lines between the points first reach it, or NaN."""
    after = next((index for index, value in enumerate(rewards) if value >= score), None)
    around = slice(max(0, (after or 0) - 1), (after or 0) + 1)
    return np.nan if after is None else float(np.interp(score, rewards[around], along[around]))


def plot(curves: dict[tuple[str, int], np.ndarray], path: str) -> None:
    from matplotlib import pyplot, rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}):
        figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
        for axis, index, label in zip(axes, (0, 1), ("steps", "seconds of training"), strict=True):
            for (trainer, seed), points in curves.items():
                axis.plot(
                    points[index],
                    points[2],
                    "--" if seed % 2 else "-",
                    marker=".",
                    color=TRAINERS[trainer],
                    label=f"{trainer}, seed {seed}",
                )
            axis.set(xlabel=label, ylim=(0, 1))
            axis.grid(color="#e6eaef")
        axes[0].set_ylabel("held-out reward")
        axes[0].legend(loc="lower right")
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--every", type=int, default=4, help="steps between two held-out scores")
    parser.add_argument("--score", type=float, default=0.7)
    parser.add_argument("--trl-rows", type=int, default=16, choices=[4, 8, 16, 32], help="rows a pass for TRL")
    parser.add_argument("--no-onednn", action="store_true", help="give up our faster matmul, which only a CPU has")
    parser.add_argument("--plot", default="time_to_score.svg")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()

    runs = [(trainer, seed) for seed in options.seeds for trainer in TRAINERS]
    curves = {run: apart(curve, options, *run) for run in runs}
    score, seconds = options.score, {}
    print_row("trainer", "seed", f"steps to {score}", f"seconds to {score}", "seconds a step", "held out", header=True)
    for run, (steps, times, rewards) in curves.items():
        seconds[run] = reaching(score, times, rewards)
        cells = f"{reaching(score, steps, rewards):.1f}", f"{seconds[run]:.0f}", f"{times[-1] / steps[-1]:.1f}"
        print_row(*run, *cells, " ".join(f"{value:.2f}" for value in rewards))
    ours, theirs = (fmean(seconds[trainer, seed] for seed in options.seeds) for trainer in TRAINERS)
    verdict = "Not every run reached" if np.isnan(theirs / ours) else f"TRL takes {theirs / ours:.1f}× as long to reach"
    print(f"\n{verdict} {score}. The plot is in {options.plot}.")
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
