"""Calculates rollouts of unequal lengths for an H100, beside the time that it takes to read their weights and keys.

The real engine schedules each rollout, and the real step is priced in place of running it. A kernel costs 2 µs, plus
its bytes at 3 TB/s. Reading the prompts, recording the graphs and the host's work are not in the figures.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np
from measure import apart, print_row
from pricing import StepPrice, engine_of, step_prices
from workloads import ON_A_GPU, SHAPES, Workload, limit_bytes, token_bytes, weight_bytes

from lightning_grpo import Sampling
from lightning_grpo.rollout.local.speedups import KERNEL
from lightning_grpo.rollout.local.step import DecodingStep

KERNEL_SECONDS = 2e-6
BYTES_A_SECOND = 3e12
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-copies", action="store_true", help="as where a copy of the weights does not fit")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    prices = {name: apart(step_prices, shape, ROWS, not options.no_copies) for name, shape in SHAPES.items()}
    print_row("model", "kernels a layer, unfused", "fused", "kernels outside the layers", header=True)
    for name, price in prices.items():
        unfused, fused = price[ROWS[-1], False], price[ROWS[-1], True]
        print_row(name, unfused.layer.kernels, fused.layer.kernels, fused.rest.kernels)
    print("\nCalculated seconds. The host's are measured, on this machine.\n")
    columns = "unfused", "fused", "the limit", "fused over the limit", "fused, if the batch were always full", "host"
    print_row("model; median and cap", *columns, header=True)
    for work in ON_A_GPU:
        shape, (steps, host) = SHAPES[work.model], apart(schedule, work)
        keys = steps[:, 1].sum() * token_bytes(shape) / BYTES_A_SECOND
        by_rows = [[step_seconds(shape, prices[work.model][rows, fused]) for rows in ROWS] for fused in (False, True)]
        unfused, fused = (keys + np.interp(steps[:, 0], ROWS, seconds).sum() for seconds in by_rows)
        always_full = keys + sum(work.lengths()) / ROWS[-1] * by_rows[1][-1]
        limit = limit_bytes(shape, work) / BYTES_A_SECOND
        figures = unfused, fused, limit, fused / limit, always_full, host
        print_row(work, *(f"{figure:.1f}" for figure in figures))


if __name__ == "__main__":
    main()
