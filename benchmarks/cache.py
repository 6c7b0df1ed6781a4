"""Whether generation's memory and time follow the tokens that are alive, on a small random model on the CPU."""

import argparse
import random
import time

import lightning as L
import numpy as np
import torch
import transformers
from measure import MIB, QUIET, Peak, apart, print_row

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.records import Prompt, Request, Row
from lightning_grpo.rollout import Rollout

SHAPE = dict(
    vocab_size=160, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4,
    num_key_value_heads=4, head_dim=64, max_position_embeddings=8192,
)  # fmt: skip
TOKEN_BYTES = 4 * 4 * 64 * 2 * 4


def engine() -> Rollout:
    from tiny_vlms import word_tokenizer

    torch.manual_seed(0)
    model, words = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE)), word_tokenizer()
    words.eos_token = None
    module = GRPOModule(model, processor=words, rewards=[lambda completion: 0.0], sampling=Sampling(128, 1))
    L.Trainer(accelerator="cpu", **QUIET).validate(module, PromptDataModule(val=[{"prompt": "w5"}]), verbose=False)
    module.policy.network.resize(module.sizes.pinned(generation_batch=128))
    assert module.rollout.describe() == "shared"
    return module.rollout


def requests(prompts: list[tuple[int, int]], generations: int, new_tokens: int) -> list[Request]:
    """Each prompt is given by its length and a seed."""
    all_ids = [random.Random(seed).choices(range(10, 150), k=length) for length, seed in prompts]
    seeds = [list(range(n * generations, (n + 1) * generations)) for n in range(len(prompts))]
    return [Request(Prompt(Row("", ""), ids), own, new_tokens) for ids, own in zip(all_ids, seeds, strict=True)]


def memory() -> list[object]:
    """About one token in 160 ends a completion, so the lengths are geometric."""
    rollout, prompt = engine(), 32
    sampling = Sampling(max_new_tokens=4096, stop_token_ids=[7])
    peak = Peak()
    results = rollout.generate(requests([(prompt, seed) for seed in range(16)], 8, 4096), sampling)
    used = peak()
    lengths = np.array([[len(completion.ids) for completion in group] for group in results])
    alive = max(step * (lengths >= step).sum() + prompt * (lengths.max(1) >= step).sum() for step in range(4096))
    keys = alive * TOKEN_BYTES
    return [f"{lengths.mean():.0f}, {lengths.max():,}", keys // MIB, used // MIB, f"{used / keys:.2f}"]


def seconds() -> dict[str, float]:
    """The least of three interleaved runs."""
    short, long = [(20, seed) for seed in range(31)], [(3000, 99)]
    distinct = [(200, seed) for seed in range(128)]
    cases = {"short": short, "long": long, "together": short + long, "distinct": distinct}
    cases["repeated"] = distinct[:64] + distinct[-1:] * 64
    rollout, found = engine(), dict.fromkeys(cases, np.inf)
    for name, prompts in list(cases.items()) * 3:
        rollout.rest()
        start = time.perf_counter()
        rollout.generate(requests(prompts, 1, 32), Sampling(max_new_tokens=32))
        found[name] = min(found[name], time.perf_counter() - start)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true")
    parser.parse_args()
    print_row("128 lengths: mean, longest", "keys alive at once, MiB", "peak, MiB", "ratio", header=True)
    print_row(*apart(memory, tight_heap=True))
    found = apart(seconds)
    print()
    print_row("prompts", "seconds", "compared with", "seconds", "ratio", header=True)
    rows = [
        ("31 short ones and one of 3,000 tokens", found["together"], "the two apart", found["short"] + found["long"]),
        ("128, half of them the same", found["repeated"], "128 distinct ones", found["distinct"]),
    ]
    for name, own, other, theirs in rows:
        print_row(name, f"{own:.2f}", other, f"{theirs:.2f}", f"{own / theirs:.2f}")


if __name__ == "__main__":
    main()
