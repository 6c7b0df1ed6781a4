"""A step of SFTModule beside one of TRL's SFTTrainer, with the same model, LoRA (r=16), rows and tokens."""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import transformers
from measure import MIB, QUIET, Peak, clock, print_row
from peft import LoraConfig

from lightning_grpo import PromptDataModule, SFTModule

WORDS = "the of and to in is that it for on with as by at from this be or are not".split()  # noqa: SIM905
# The words of a prompt, and of a reply, in each of a step's eight rows.
WORKLOADS = {
    "equal lengths": ([24] * 8, [32] * 8),
    "unequal lengths": ([10, 14, 17, 21, 25, 29, 34, 42], [8, 30, 13, 67, 22, 50, 17, 49]),
}
CASES = [("unequal lengths", False), ("equal lengths", False), ("unequal lengths", True)]  # with checkpointing or not


@dataclass
class Timing:
    """The fastest step but the first, the peak above the loaded model, and the first step's loss."""

    device: str
    seconds: float = float("inf")
    peak: int = 0
    loss: float | None = None

    def now(self) -> float:
        return time.process_time() / torch.get_num_threads() if self.device == "cpu" else clock(self.device)

    def begin_step(self) -> None:
        self.start = self.now()

    def end_step(self, step: int) -> None:
        if step > 1:
            self.seconds = min(self.seconds, self.now() - self.start)


def rows_of(workload: str) -> list[dict[str, Any]]:
    rng = random.Random(0)

    def message(role: str, words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=words))}]

    lengths = zip(*WORKLOADS[workload], strict=True)
    return [{"prompt": message("user", asked), "completion": message("assistant", said)} for asked, said in lengths]


def load(options: argparse.Namespace) -> tuple[Any, Any, LoraConfig]:
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    return (
        model,
        transformers.AutoTokenizer.from_pretrained(options.model),
        LoraConfig(r=16, target_modules="all-linear"),
    )


def ours(workload: str, checkpointing: bool, options: argparse.Namespace) -> Timing:
    timing = Timing(options.device)

    class Watch(L.Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            timing.begin_step()

        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            timing.end_step(trainer.global_step)
            timing.loss = timing.loss or module.logged["loss"]

    model, tokenizer, lora = load(options)
    module = SFTModule(model, processor=tokenizer, lora=lora, memory={"gradient_checkpointing": checkpointing})
    precision = "bf16-mixed" if options.bf16 else "32-true"
    settings = dict(accelerator=options.device, devices=1, precision=precision, gradient_clip_val=1.0, **QUIET)
    trainer = L.Trainer(max_steps=options.steps, callbacks=[Watch()], **settings)
    peak = Peak(options.device)
    trainer.fit(module, PromptDataModule(rows_of(workload), reply_column="completion", batch_size=8))
    timing.peak = peak()
    return timing


def trl(workload: str, checkpointing: bool, options: argparse.Namespace) -> Timing:
    import datasets
    from trl import SFTConfig, SFTTrainer

    timing = Timing(options.device)

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            timing.begin_step()

        def on_step_end(self, _: Any, state: transformers.TrainerState, *__: Any, **___: Any) -> None:
            timing.end_step(state.global_step)

    model, tokenizer, lora = load(options)
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder, use_cpu=options.device == "cpu", bf16=options.bf16, report_to="none", save_strategy="no",
            max_steps=options.steps, per_device_train_batch_size=8, gradient_checkpointing=checkpointing,
            logging_steps=1,
        )  # fmt: skip
        rows = datasets.Dataset.from_list(rows_of(workload))
        parts = dict(train_dataset=rows, processing_class=tokenizer, callbacks=[Watch()], peft_config=lora)
        trainer = SFTTrainer(model, config, **parts)
        peak = Peak(options.device)
        trainer.train()
    timing.peak = peak()
    timing.loss = trainer.state.log_history[0]["loss"]
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    print_row("rows", "checkpointing", "seconds", "TRL's", "peak MiB", "TRL's", "first loss", "TRL's", header=True)
    for workload, checkpointing in CASES:
        with contextlib.redirect_stdout(sys.stderr):  # TRL prints its logs
            both = [trainer(workload, checkpointing, options) for trainer in (ours, trl)]
        seconds = [f"{timing.seconds:.1f}" for timing in both]
        peaks = [f"{timing.peak / MIB:,.0f}" for timing in both]
        losses = [f"{timing.loss:.2f}" for timing in both]
        print_row(workload, "on" if checkpointing else "off", *seconds, *peaks, *losses)


if __name__ == "__main__":
    main()
