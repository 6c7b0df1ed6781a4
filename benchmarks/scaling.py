"""On a tiny model: time and memory at ten times the prompts, memory over 200 steps, and the start on a million rows."""

import json
import tempfile
from pathlib import Path

import lightning as L
import trainers
from measure import MIB, Peak, apart, clock, print_row, resident

from lightning_grpo import PromptDataModule


def tiny():
    from tiny_models import tiny_model
    from tiny_vlms import word_tokenizer

    return tiny_model("llama", num_hidden_layers=4), word_tokenizer()


def job(prompts: int, steps: int) -> trainers.Job:
    return trainers.Job(tiny, [{"prompt": f"w{10 + n % 100} " * 40} for n in range(prompts)], 32, steps=steps)


def long_run() -> dict[int, int]:
    held = {}

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step in (10, 50, 100, 200):
                held[trainer.global_step] = resident() // MIB

    trainers.ours(job(2, 200), (Watch(),))
    return held


def start(rows: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "rows.jsonl")).open("w") as file:
            file.writelines(
                json.dumps({"prompt": f"What is {n} + 1? " * 10, "answer": n + 1}) + "\n" for n in range(rows)
            )
        peak, begin = Peak(), clock()
        (data := PromptDataModule(path)).setup()
        assert next(iter(data.train_dataloader())).rows
        return clock() - begin, peak()


def main() -> None:
    print_row("prompts a step", "step, s", "peak, MiB", header=True)
    for prompts in (16, 160):
        timing = apart(trainers.ours, job(prompts, 3))
        print_row(prompts, f"{timing.step:.2f}", timing.peak // MIB)
    print("\nResident MiB after each step:", apart(long_run))
    seconds, peak = apart(start, 10**6)
    print(f"A million rows of JSON Lines: checked and first batch drawn in {seconds:.1f} s and {peak // MIB} MiB.")


if __name__ == "__main__":
    main()
