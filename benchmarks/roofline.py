"""Calculates rollouts of unequal lengths for an H100, the updates on them, and so whole steps.

The real engine schedules each rollout, and the real step is priced in place of running it. A kernel costs 2 µs, plus
its bytes at 3 TB/s or a matmul's arithmetic at 800 TFLOP/s. Reading the prompts, recording the graphs, the optimizer
and the host's work are not in the figures.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np
from measure import MIB, apart, print_row
from pricing import StepPrice, engine_of, step_prices
from update_pricing import TOKENS, Cost, update_prices
from workloads import (
    ATTENTION_FLOPS_A_SECOND,
    BYTES_A_SECOND,
    KERNEL_SECONDS,
    ON_A_GPU,
    SHAPES,
    Workload,
    limit_bytes,
    token_bytes,
    weight_bytes,
)

from lightning_grpo import Sampling
from lightning_grpo.rollout.local.speedups import KERNEL
from lightning_grpo.rollout.local.step import DecodingStep

CARD_BYTES = 80e9 * 0.8
ROWS = (16, 128)  # a step's bytes are linear in its rows
NARROW = dict(vocab_size=160, hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)


def schedule(work: Workload) -> tuple[np.ndarray, float]:
    """For each step, its rows and the stored tokens that they read. Also the host's seconds between the steps."""
    shape, steps = SHAPES[work.model], []
    module = engine_of(shape | NARROW)
    cache_tokens = int((CARD_BYTES - 2 * weight_bytes(shape)) / token_bytes(shape))
    module.policy.network.resize(module.sizes.pinned(generation_batch=len(work.lengths()), cache_tokens=cache_tokens))
    module.rollout.speedups.active.append(KERNEL)
    module.rollout.decoder.capture.failure = "nothing runs"

    def noted(step: DecodingStep) -> None:
        _, tokens_left, lengths = step.state.numpy()[:3]
        steps.append((step.rows, lengths.sum()))
        lengths += tokens_left > 0
        tokens_left -= tokens_left > 0

    start = time.process_time()
    with patch.object(DecodingStep, "__call__", noted):
        results = module.rollout.generate(work.requests(), Sampling(max_new_tokens=work.cap))
    assert [len(completion.ids) for (completion,) in results] == work.lengths()
    return np.array(steps, dtype=float), time.process_time() - start


def step_seconds(shape: dict, price: StepPrice) -> float:
    layers = shape["num_hidden_layers"]
    kernels = layers * price.layer.kernels + price.rest.kernels
    return kernels * KERNEL_SECONDS + (layers * price.layer.bytes + price.rest.bytes) / BYTES_A_SECOND


def attention_seconds(shape: dict, work: Workload) -> float:
    """In the update: two matmuls forward and five backward, for each key that a query sees."""
    lengths = np.array(work.lengths())
    pairs = work.prompts * work.prompt_tokens**2 / 2 + (lengths * (work.prompt_tokens + lengths / 2)).sum()
    width = shape["num_attention_heads"] * shape["head_dim"]
    return shape["num_hidden_layers"] * 7 * 2 * width * pairs / ATTENTION_FLOPS_A_SECOND


def print_layers(prices: dict[str, dict[str, Cost]]) -> None:
    print(f"\nForward and backward on {TOKENS:,} tokens, without attention, in calculated ms.\n")
    print_row("model", "part", "frozen matmuls", "adapter", "element-wise", "all", "kernels", "saved, MiB", header=True)
    for name, parts in prices.items():
        for part, cost in parts.items():
            figures = (f"{1e3 * x:.2f}" for x in (cost.matmuls, cost.adapter, cost.element_wise, cost.seconds))
            print_row(name, part, *figures, cost.kernels, f"{cost.saved / MIB:.0f}" if cost.saved else "")


def print_steps(prices: dict[str, dict[str, Cost]], rollouts: list[float]) -> None:
    print("\nWhole steps without checkpointing, in calculated seconds.\n")
    columns = "layers, unfused", "layers, fused", "attention", "head", "update", "rollout", "step"
    print_row("model; median and cap", *columns, header=True)
    for work, rollout in zip(ON_A_GPU, rollouts, strict=True):
        shape = SHAPES[work.model]
        parts = prices[work.model]
        targets = sum(work.lengths())
        layer_passes = shape["num_hidden_layers"] * (targets + work.prompts * work.prompt_tokens) / TOKENS
        unfused = layer_passes * parts["layer, unfused"].seconds
        fused = layer_passes * parts["layer, fused"].seconds
        attention = attention_seconds(shape, work)
        head = targets / TOKENS * parts["head"].seconds
        update = fused + attention + head
        print_row(work, *(f"{x:.1f}" for x in (unfused, fused, attention, head, update, rollout, update + rollout)))


def print_rollouts(copies: bool) -> list[float]:
    """Returns each one's seconds with fused layers."""
    prices = {name: apart(step_prices, shape, ROWS, copies) for name, shape in SHAPES.items()}
    print_row("model", "kernels a layer, unfused", "fused", "kernels outside the layers", header=True)
    for name, price in prices.items():
        unfused, fused = price[ROWS[-1], False], price[ROWS[-1], True]
        print_row(name, unfused.layer.kernels, fused.layer.kernels, fused.rest.kernels)
    print("\nCalculated seconds. The host's are measured, on this machine.\n")
    columns = "unfused", "fused", "the limit", "fused over the limit", "fused, if the batch were always full", "host"
    print_row("model; median and cap", *columns, header=True)
    rollouts = []
    for work in ON_A_GPU:
        shape, (steps, host) = SHAPES[work.model], apart(schedule, work)
        keys = steps[:, 1].sum() * token_bytes(shape) / BYTES_A_SECOND
        by_rows = [[step_seconds(shape, prices[work.model][rows, fused]) for rows in ROWS] for fused in (False, True)]
        unfused, fused = (keys + np.interp(steps[:, 0], ROWS, seconds).sum() for seconds in by_rows)
        always_full = keys + sum(work.lengths()) / ROWS[-1] * by_rows[1][-1]
        limit = limit_bytes(shape, work) / BYTES_A_SECOND
        figures = unfused, fused, limit, fused / limit, always_full, host
        print_row(work, *(f"{figure:.1f}" for figure in figures))
        rollouts.append(fused)
    return rollouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-copies", action="store_true", help="as where a copy of the weights does not fit")
    parser.add_argument("--layers", action="store_true", help="price only the update's layer and head")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    prices = {name: apart(update_prices, shape) for name, shape in SHAPES.items()}
    print_layers(prices)
    if not options.layers:
        print()
        print_steps(prices, print_rollouts(not options.no_copies))


if __name__ == "__main__":
    main()
