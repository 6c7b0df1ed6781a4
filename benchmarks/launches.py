"""What decoding and the update ask of the host, on a model with Qwen3-0.6B's 28 layers and almost no width.

A kernel is an operation that is not a view or a bare allocation. The CPU runs at an accelerator's pace here.
"""

import argparse
import time
from collections import Counter
from functools import partial

import lightning as L
import torch
import trainers
import transformers
from measure import QUIET, apart, print_row
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_grpo import GRPOModule, Memory, PromptDataModule, Sampling
from lightning_grpo.rollout import Request
from lightning_grpo.rollout.local import shared
from lightning_grpo.rollout.local.step import DecodingStep

NARROW = dict(vocab_size=160, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
ROWS = [{"prompt": " ".join(f"w{4 + (n + 1) * i % 131}" for i in range(1, 41 + n))} for n in range(4)]
FREE = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "detach")


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels, self.pairs = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.pairs.add((func, *(tuple(x.shape) for x in tree_leaves(args) if isinstance(x, torch.Tensor))))
        if not func.is_view and func.overloadpacket.__name__ not in FREE:
            self.kernels[func] += 1
        return func(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    """Counts what would wait for an accelerator, by whether a step is running."""

    def __init__(self) -> None:
        super().__init__()
        self.in_step, self.counts = False, Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.counts[self.in_step] += getattr(func, "__name__", "") in names
        return func(*args, **kwargs or {})


def narrow(layers: int):
    from tiny_vlms import word_tokenizer

    torch.manual_seed(0)
    config = transformers.Qwen3Config(**NARROW, head_dim=8, num_hidden_layers=layers)
    return transformers.Qwen3ForCausalLM(config), word_tokenizer()


def count_update(trainer: str, layers: int) -> list[str]:
    """32 completions in one pass. With `one call`, a plain kernel stands in for a GPU's flash attention."""
    import varlen

    job = trainers.Job(partial(narrow, layers), ROWS, new_tokens=256, steps=1, around_update=(launches := Launches()))
    if trainer == "TRL":
        trainers.trl(job, rows_a_pass=32)
    else:
        if trainer == "ours, one call":
            varlen.on_the_cpu()
        trainers.ours(job, micro_batch_tokens=16384, memory=Memory(head_tile=(4096, 8192)))
    attention = sum(n for op, n in launches.kernels.items() if "_varlen_attn" in str(op) or "dot_product" in str(op))
    return [f"{launches.kernels.total():,}", f"{attention / layers:.0f}"]


def count(fold: bool, tokens: int, layers: int) -> list[str]:
    model, words = narrow(layers)
    shared.ON_CPU, words.eos_token = shared.ON_ACCELERATOR, None
    options = dict(rewards=[lambda completion: 0.0], lora={"r": 16, "target_modules": "all-linear"}, processor=words)
    module = GRPOModule(model, sampling=Sampling(8, 1), **options)
    L.Trainer(accelerator="cpu", **QUIET).validate(module, PromptDataModule(val=ROWS), verbose=False)
    module.policy.network.resize(module.sizes.pinned(copy_weights=fold))
    reads, step = Reads(), DecodingStep.__call__

    def generate() -> None:
        module.rollout.rest()
        requests = [
            Request(group.prompt, list(range(8 * n, 8 * n + 8)), tokens) for n, group in enumerate(module.groups)
        ]
        module.rollout.generate(requests, Sampling(8, tokens))

    def watched(self: DecodingStep) -> None:
        reads.in_step = True
        step(self)
        reads.in_step = False

    start = time.perf_counter()
    generate()
    seconds, DecodingStep.__call__ = time.perf_counter() - start, watched
    with Launches() as launches, reads:
        generate()
    figures = launches.kernels.total() / tokens, reads.counts[False], reads.counts[True], len(launches.pairs)
    return [*(f"{figure:,.0f}" for figure in figures), f"{seconds / tokens * 1e3:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    columns = "kernels a token", "looks", "reads between looks", "distinct operations and shapes", "ms a token, eager"
    print_row("adapter", *columns, header=True)
    for fold in (True, False):
        print_row("folded" if fold else "not folded", *apart(count, fold, options.tokens, options.layers))
    print()
    print_row("update", "kernels", "attention calls a layer, forward and backward", header=True)
    for trainer in ("TRL", "ours, one call", "ours, by completion"):
        print_row(trainer, *apart(count_update, trainer, options.layers))


if __name__ == "__main__":
    main()
