"""The head and a whole step on one CPU thread, with oneDNN's rule forced each way, in interleaved repeats.

To imitate a processor with AVX2 alone, set ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import statistics
import sys
import time

import lightning as L
import torch
from measure import QUIET, SUPPORT, print_row
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_grpo import GRPOModule, PromptDataModule, Sampling, token_logprobs
from lightning_grpo.ops import matmul

SHAPE = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_hidden_layers=3, vocab_size=8192)


def force_rule(repeat: int) -> None:
    """Even repeats take oneDNN, and odd ones MKL."""
    matmul.onednn_beats_mkl = lambda: repeat % 2 == 0


def head_seconds(repeats: int) -> list[float]:
    hidden = torch.randn(1024, 896, requires_grad=True)
    weight = torch.randn(16_384, 896).mul_(0.03)
    targets = torch.randint(len(weight), (len(hidden),))
    seconds = []
    for repeat in range(repeats):
        force_rule(repeat)
        start = time.process_time()
        token_logprobs(hidden, weight, targets, entropy=True).logprobs.mean().backward()
        seconds.append(time.process_time() - start)
    return seconds


class Alternate(L.Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_start(self, *_: object) -> None:
        self.on_train_batch_end()

    def on_train_batch_end(self, *_: object) -> None:
        force_rule(len(self.starts))
        self.starts.append(time.process_time())


def step_seconds(repeats: int) -> list[float]:
    sys.path.append(str(SUPPORT))
    from tiny_vlms import word_tokenizer

    words = word_tokenizer()
    words.eos_token = None
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, eos_token_id=None))
    rewards = [lambda completion, completion_ids: sum(completion_ids) % 17]
    module = GRPOModule(model, rewards=rewards, lora={"r": 16}, processor=words, sampling=Sampling(8, 64))
    data = PromptDataModule([{"prompt": "w5 w6 " * 64}], batch_size=1, chat=False)
    clock = Alternate()
    L.Trainer(accelerator="cpu", max_steps=repeats, callbacks=[clock], **QUIET).fit(module, data)
    return [end - start for start, end in zip(clock.starts, clock.starts[1:], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = "oneDNN" if matmul.onednn_beats_mkl() else "MKL"
    results = {"the head": head_seconds(2 * options.repeats + 2), "a step": step_seconds(2 * options.repeats + 2)}
    print(f"With {torch.backends.cpu.get_cpu_capability()} on this processor, the rule takes {chosen}.\n")
    print_row("work", "seconds with oneDNN", "with MKL", "oneDNN over MKL", header=True)
    for work, seconds in results.items():
        onednn = seconds[2::2]  # the first pair warms up
        mkl = seconds[3::2]
        ratio = statistics.median(a / b for a, b in zip(onednn, mkl, strict=True))
        print_row(work, *(f"{figure:.2f}" for figure in (statistics.median(onednn), statistics.median(mkl), ratio)))


if __name__ == "__main__":
    main()
