"""Calculates rollouts of unequal lengths for an H100, the updates on them, and so whole steps.

The real engine schedules each rollout, and the real step is priced in place of running it. A kernel costs 2 µs, plus
its bytes at 3 TB/s or a matmul's arithmetic at 800 TFLOP/s. Recording the graphs, the optimizer and the host's
work are not in the figures.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import numpy as np
import torch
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
from lightning_grpo.collect.filling import Unfinished, fill
from lightning_grpo.collect.generation import CheckedStream
from lightning_grpo.model.network import Network
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import prefill
from lightning_grpo.rollout.local.cache import Cache
from lightning_grpo.rollout.local.scheduler import Read
from lightning_grpo.rollout.local.speedups import KERNEL
from lightning_grpo.rollout.local.step import DecodingStep

CARD_BYTES = 80e9 * 0.8
ROWS = (16, 128)  # a step's bytes are linear in its rows
LAGS = (2, 3, 4)
WARM_UP = 4  # steps
RUN = 16
NARROW = dict(vocab_size=160, hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)


def engine_for(work: Workload) -> TransformersRollout:
    shape = SHAPES[work.model]
    module = engine_of(shape | NARROW)
    cache_tokens = int((CARD_BYTES - 2 * weight_bytes(shape)) / token_bytes(shape))
    module.policy.network.resize(module.sizes.pinned(generation_batch=len(work.lengths()), cache_tokens=cache_tokens))
    module.rollout.generate(Workload("", 1, 1, prompts=1).requests(), Sampling(max_new_tokens=work.cap))  # its checks
    module.rollout.rest()
    module.rollout.speedups.active.append(KERNEL)
    module.rollout.decoder.capture.failure = "nothing runs"
    return module.rollout


@dataclass
class Schedule:
    """What the engine would have run."""

    steps: list[tuple[int, int]] = field(default_factory=list)  # the rows, and the stored tokens that they read
    reads: list[tuple[int, int]] = field(default_factory=list)  # from which token, and up to which
    reading_passes: int = 0
    host_seconds: float = 0.0

    @contextmanager
    def noting(self) -> Iterator[None]:
        def decode(step: DecodingStep) -> None:
            _, tokens_left, lengths = step.state.numpy()[:3]
            self.steps.append((step.rows, lengths.sum()))
            lengths += tokens_left > 0
            tokens_left -= tokens_left > 0

        def read(network: Network, cache: Cache, reads: list[Read], *_: object) -> torch.Tensor:
            self.reading_passes += 1
            self.reads += [(one.start, len(one.ids)) for one in reads]
            slots = [slot for one in reads for slot in one.slots]
            for slot in slots:
                slot.position_offsets = [0]
            return torch.zeros(len(slots), NARROW["hidden_size"])

        start = time.process_time()
        with patch.object(DecodingStep, "__call__", decode), patch.object(prefill, "run", read):
            yield
        self.host_seconds += time.process_time() - start


def schedule(work: Workload) -> Schedule:
    engine = engine_for(work)
    sampling = Sampling(max_new_tokens=work.cap)
    with (noted := Schedule()).noting():
        results = engine.generate(work.requests(), sampling)
    assert [len(completion.ids) for (completion,) in results] == work.lengths()
    return noted


def schedule_with_lag(work: Workload, lag: int) -> tuple[Schedule, float]:
    """The middle of a run under `max_staleness`, and how many rollouts' worth of tokens that draws."""
    engine = engine_for(work)
    sampling = Sampling(max_new_tokens=work.cap)
    by_step = []
    for step in range(WARM_UP + RUN + lag):
        requests = replace(work, seed=step).requests()
        by_step.append([Unfinished.of(one, Sampling(max_new_tokens=one.max_new_tokens), 0) for one in requests])
    noted = Schedule()
    tokens = 0
    for step in range(WARM_UP + RUN):
        if step == WARM_UP:
            noted = Schedule()
            tokens = 0
        groups = [one for some in by_step[: step + lag + 1] for one in some if one.paused]
        due = [one for some in by_step[: step + 2] for one in some if one.paused]
        with noted.noting(), CheckedStream(engine, sampling, False) as stream:
            advanced = fill(stream, groups, due, step)
        by_step = [[advanced.get(one, one) for one in some] for some in by_step]
        tokens += sum(new.tokens - old.tokens for old, new in advanced.items())
    return noted, tokens / sum(work.lengths())


def reading_seconds(shape: dict, noted: Schedule, layer: Cost) -> float:
    """A forward pass is taken as half of a layer's forward and backward."""
    start, stop = np.array(noted.reads, dtype=float).T
    pairs = ((stop**2 - start**2) / 2).sum()
    attention = 2 * 2 * shape["num_attention_heads"] * shape["head_dim"] * pairs / ATTENTION_FLOPS_A_SECOND
    return shape["num_hidden_layers"] * ((stop - start).sum() / TOKENS * layer.seconds / 2 + attention)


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


def decoding_seconds(shape: dict, noted: Schedule, prices: dict, fused: bool = True) -> float:
    rows, tokens = np.array(noted.steps, dtype=float).T
    by_rows = [step_seconds(shape, prices[count, fused]) for count in ROWS]
    rows = np.append(rows, [ROWS[0]] * noted.reading_passes)  # however short, such a pass also reads the weights
    return tokens.sum() * token_bytes(shape) / BYTES_A_SECOND + np.interp(rows, ROWS, by_rows).sum()


def print_rollouts(copies: bool, updates: dict[str, dict[str, Cost]]) -> list[float]:
    """Returns each one's seconds with fused layers."""
    prices = {name: apart(step_prices, shape, ROWS, copies) for name, shape in SHAPES.items()}
    print_row("model", "kernels a layer, unfused", "fused", "kernels outside the layers", header=True)
    for name, price in prices.items():
        unfused, fused = price[ROWS[-1], False], price[ROWS[-1], True]
        print_row(name, unfused.layer.kernels, fused.layer.kernels, fused.rest.kernels)
    print("\nCalculated seconds of a rollout. The host's are measured, on this machine.\n")
    columns = "unfused", "fused", "the limit", "host", *(f"max_staleness={lag} (of which reading)" for lag in LAGS)
    print_row("model; median and cap", *columns, header=True)
    rollouts = []
    for work in ON_A_GPU:
        shape = SHAPES[work.model]
        price = prices[work.model]
        layer = updates[work.model]["layer, fused"]
        alone = apart(schedule, work)
        unfused = reading_seconds(shape, alone, updates[work.model]["layer, unfused"])
        unfused += decoding_seconds(shape, alone, price, fused=False)
        fused = reading_seconds(shape, alone, layer) + decoding_seconds(shape, alone, price)
        figures = unfused, fused, limit_bytes(shape, work) / BYTES_A_SECOND, alone.host_seconds
        cells = [f"{figure:.1f}" for figure in figures]
        for lag in LAGS:
            lagged, drawn = apart(schedule_with_lag, work, lag)
            reading = reading_seconds(shape, lagged, layer) / drawn
            full = reading + decoding_seconds(shape, lagged, price) / drawn
            cells.append(f"{full:.1f} ({reading:.1f}), {fused / full:.2f}×")
        print_row(work, *cells)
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
        print_steps(prices, print_rollouts(not options.no_copies, prices))


if __name__ == "__main__":
    main()
