"""What a hybrid's update spends on padding, when the completions of a group differ in length.

"One block" pads all completions of a micro-batch to the longest. Tokens and passes are counted from the real
micro-batches. `--time` also runs them forward and backward, on a small Qwen3.5 and one CPU thread.
"""

import argparse
import sys
import time
from dataclasses import replace

import torch
from measure import SUPPORT, print_row
from workloads import Workload

from lightning_grpo.model.network import Network
from lightning_grpo.policy.layouts import (
    CPU_PASS_TOKENS,
    PASS_TOKENS,
    CachedLayout,
    Layout,
    PaddedLayout,
    split_into_micro_batches,
)
from lightning_grpo.records import MicroBatch, Sample
from lightning_grpo.settings import Sizes

WORKLOADS = [
    Workload("Qwen3.5", 250, 1024),
    Workload("Qwen3.5", 1000, 4096),
    Workload("Qwen3.5", 1000, 4096, prompts=8, generations=16),
    Workload("Qwen3.5", 250, 1024, prompt_tokens=2000),
]


def samples_of(work: Workload) -> list[Sample]:
    lengths = [(request.prompt, request.max_new_tokens) for request in work.requests()]
    return [Sample(prompt, [7] * length, list(range(length))) for prompt, length in lengths]


def passes(layout: Layout, batch: MicroBatch) -> int:
    if isinstance(layout, CachedLayout) and (layout.in_step or len(batch[0]) > 1):
        return 1 + len(layout.blocks(batch[0]))
    return 1


def seconds(layouts: dict[str, Layout], work: Workload, budget: int) -> dict[str, float]:
    sys.path.append(str(SUPPORT))
    from tiny_models import tiny_model

    model = tiny_model("qwen3_5_text", hidden_size=256, intermediate_size=768, max_position_embeddings=8192)
    network = Network(model, Sizes(), autocast=None, router_loss=False)
    samples = samples_of(work)
    totals = dict.fromkeys(layouts, 0.0)
    for start in range(0, len(samples), work.generations):
        for name, layout in layouts.items():
            began = time.process_time()
            with network.running():
                for batch in split_into_micro_batches(samples[start : start + work.generations], layout, budget):
                    layout.logprobs(network, batch).sum().backward()
            totals[name] += time.process_time() - began
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=16_384, help="micro_batch_tokens")
    parser.add_argument("--pass-tokens", type=int, nargs="+", default=[CPU_PASS_TOKENS, PASS_TOKENS])
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    cached: dict[str, Layout] = {"cached, one block": CachedLayout(in_step=False, pass_tokens=sys.maxsize)}
    cached |= {f"cached, a pass at {price}": CachedLayout(False, price) for price in options.pass_tokens}
    layouts = cached | {"cached, under FSDP2": CachedLayout(True, PASS_TOKENS), "padded": PaddedLayout()}

    columns = "tokens computed", "over the real tokens", "padding", "passes"
    print_row("prompt + completions × median", "layout", *columns, header=True)
    for work in WORKLOADS:
        title = f"{work.prompt_tokens:,} + {work.generations} × {work.median:,}"
        real = work.prompts * work.prompt_tokens + sum(work.lengths())
        for name, layout in layouts.items():
            batches = split_into_micro_batches(samples_of(work), layout, options.budget)
            computed = sum(map(layout.tokens, batches))
            prompts = len(batches) if isinstance(layout, CachedLayout) else len(work.lengths())
            padding = computed - prompts * work.prompt_tokens - sum(work.lengths())
            cells = f"{computed:,}", f"{computed / real:.2f}", f"{padding / computed:.0%}"
            print_row(title, name, *cells, sum(passes(layout, batch) for batch in batches))
    if options.time:
        torch.set_num_threads(1)
        print()
        print_row("layout", "seconds for 4 groups of the first workload", header=True)
        for name, total in seconds(cached, replace(WORKLOADS[0], prompts=4), options.budget).items():
            print_row(name, f"{total:.1f}")


if __name__ == "__main__":
    main()
