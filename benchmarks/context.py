"""Peak memory of one update on long sequences, beside TRL with checkpointing, and a calculation for Qwen3-8B.

The model has Qwen3-8B's proportions and whole vocabulary, at a 32nd of its width. A prompt has two completions of up
to 2,500 tokens. They are given, since generating them would take hours on a CPU.
"""

import argparse
import random
from functools import partial

import numpy as np
import torch
import trainers
import transformers
from measure import GIB, MIB, apart, print_row

from lightning_grpo import GRPOModule, Memory
from lightning_grpo.distributed import Ranks
from lightning_grpo.memory import costs
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.rollout import Completion, Rollout, TransformersRollout
from lightning_grpo.rollout.base import RolloutContext

NARROWER = 32
SAVINGS = Memory(gradient_checkpointing=True, mlp_slice_tokens=1024)


def qwen3(narrower: int, layers: int) -> transformers.Qwen3Config:
    heads = dict(num_attention_heads=4, num_key_value_heads=1, head_dim=1024 // narrower)
    sizes = dict(hidden_size=4096 // narrower, intermediate_size=12288 // narrower, num_hidden_layers=layers)
    return transformers.Qwen3Config(vocab_size=151_936, max_position_embeddings=1 << 18, **heads, **sizes)


def load(layers: int, device: str):
    from tiny_vlms import word_tokenizer

    torch.manual_seed(0)
    return transformers.Qwen3ForCausalLM(qwen3(NARROWER, layers)).to(device), word_tokenizer()


def ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 151_000), k=count)


class Given(Rollout):
    def generate(self, requests, sampling):
        count = sampling.max_new_tokens
        return [[Completion(ids(count, seed), [0.0] * count, True) for seed in r.seeds] for r in requests]


def given_to_trl(prompts, trainer):
    completions = [ids(trainer.max_completion_length, seed) for seed in range(len(prompts))]
    return {
        "prompt_ids": [[5] * len(prompt.split()) for prompt in prompts],
        "completion_ids": completions,
        "logprobs": None,
    }


def ours(job: trainers.Job) -> trainers.Timing:
    """One sequence a pass, as for TRL."""
    return trainers.ours(job, rollout=Given(), memory=SAVINGS, micro_batch_tokens=1)


def theirs(job: trainers.Job) -> trainers.Timing:
    return trainers.trl(job, 1, checkpointing=True, rollout_func=given_to_trl)


def bytes_a_token(layers: int) -> np.ndarray:
    """Of Qwen3-8B in bf16, in the update and in the generation cache. Both are proportional to the width."""
    from tiny_vlms import word_tokenizer

    config = qwen3(8, layers)  # an eighth of the heads, each of the real size
    config.vocab_size = 256  # it adds nothing to a token's cost
    model = transformers.Qwen3ForCausalLM(config).bfloat16()
    lora = {"r": 16 // 8, "target_modules": "all-linear"}
    policy = GRPOModule(model, processor=word_tokenizer(), lora=lora, memory=SAVINGS).loaded_policy()
    policy.network.autocast = torch.bfloat16
    policy.make_plan(Ranks())
    with shadow(costs, PROBE_SLICE=4):
        update = costs.measure_update(policy, policy.network.sizes).per_token
    context = RolloutContext(policy, None, frozenset(), frozenset(), Ranks(), {}, 0, print)
    (engine := TransformersRollout()).setup(context)
    return 8 * np.array([update, costs.measure_generation(context, engine.plan).cache_per_token])


def calculate() -> None:
    two, three = (apart(bytes_a_token, layers) for layers in (2, 3))
    update, cache = two + (36 - 2) * (three - two)
    saved = 35 * (three - two)[0]  # the inputs of all layers but the one that is running
    # 6.95 B weights at 4.5 bits, embeddings and head in bf16, and an adapter of 44 M with gradient and Adam's moments.
    standing = 6.95e9 * 4.5 / 8 + 2 * 151_936 * 4096 * 2 + 43.6e6 * 16
    room = 80e9 * 0.8 - standing  # MemoryAutotune's default headroom
    print(f"\nCalculated for Qwen3-8B with QLoRA: {standing / GIB:.1f} GiB stand, and {room / GIB:.1f} GiB are left.\n")
    print_row("limit", "KiB a token", "longest sequence on 80 GB", header=True)
    limits = {"update": update, "update, with offloading": update - saved, "generation cache, one row": cache}
    for name, cost in limits.items():
        print_row(name, round(cost / 1024), f"{int(round(room / cost, -3)):,}")
    print(f"\nOffloading takes {saved / 1024:.0f} KiB a token on the host.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[2000, 20_000])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    print_row("tokens", "ours, MiB", "TRL, MiB", "ours over TRL", "ours, s", "TRL, s", header=True)
    for length in options.lengths:
        new_tokens = min(length // 2, 2500)
        loader, rows = partial(load, options.layers, options.device), [{"prompt": "w5 " * (length - new_tokens)}]
        job = trainers.Job(loader, rows, new_tokens, generations=2, steps=1, device=options.device)
        a, b = (apart(trainer, job) for trainer in (ours, theirs))
        print_row(f"{length:,}", a.peak // MIB, b.peak // MIB, f"{a.peak / b.peak:.0%}", round(a.step), round(b.step))
    calculate()


if __name__ == "__main__":
    main()
