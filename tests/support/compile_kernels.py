"""Compiles our Triton kernels for GPUs that need not be there, and prints what they take of each, as JSON.

Without a GPU's number it prints how many forms of each kernel Triton would compile as a run's sizes change.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from lightning_grpo.ops import paged_kernel, sampling_kernel
from lightning_grpo.ops.devices import Launch
from lightning_grpo.ops.filters import KeptSet
from lightning_grpo.ops.tiles import token_logprobs
from lightning_grpo.records import Filter

VOCABULARY = 151_936
# Query heads, heads, key size, value size, dtype, window, softcap and sinks.
LAYERS = {
    "Qwen3": (16, 8, 128, 128, torch.bfloat16, None, None, False),
    "Qwen3 in fp16": (32, 8, 128, 128, torch.float16, None, None, False),
    "Gemma 2": (8, 4, 256, 256, torch.bfloat16, 4096, 50.0, False),
    "gpt-oss": (64, 8, 64, 64, torch.bfloat16, 128, None, True),
    "SmolLM2 in float32": (9, 3, 64, 64, torch.float32, None, None, False),
}
HEADS = {"bf16": (torch.bfloat16, None), "fp16, capped": (torch.float16, 30.0), "float32": (torch.float32, None)}
FILTERS = Filter(), Filter(top_p=0.9), Filter(top_k=1), Filter(top_k=16, top_p=0.5, min_p=0.1)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(layer, rows, width, pages):
    query_heads, heads, key_size, value_size, dtype, window, softcap, has_sinks = layer
    shapes = (query_heads, key_size), (heads, key_size), (heads, value_size)
    new = [empty(rows * width, *shape, dtype=dtype) for shape in shapes]
    pools = [empty(999, heads, 32, size, dtype=dtype) for size in (key_size, value_size)]
    places = empty(rows, pages, dtype=torch.int32), empty(rows, dtype=torch.long)
    sinks = empty(query_heads, dtype=dtype) if has_sinks else None
    paged_kernel.attend(*new, *pools, *places, sinks, paged_kernel.Options(key_size**-0.5, window, softcap, True))


def score(dtype, softcap, tokens, is_filtered):
    hidden = empty(tokens, 64, dtype=dtype).requires_grad_()
    weight = empty(VOCABULARY, 64, dtype=dtype).requires_grad_()
    kept = KeptSet(empty(tokens), empty(VOCABULARY, dtype=torch.bool)) if is_filtered else None
    options = {"softcap": softcap, "kept": kept, "tile": (1024, 65536), "dtype": dtype, "compile": True}
    with patch("lightning_grpo.ops.tiles.kernel_fault", return_value=None), patch("torch.autocast"):
        token_logprobs(hidden, weight, empty(tokens, dtype=torch.long), **options).logprobs.sum().backward()


def launches_by_use():
    """What one run may launch, for each kind of model."""
    found = defaultdict(list)
    with patch.object(Launch, "__call__", lambda launch: found[use].append(launch)):
        for use, layer in LAYERS.items():  # noqa: B007
            for sizes in product((1, 16, 37, 256), (1, 2, 4), (1, 7, 64)):
                attend(layer, *sizes)
        for use, head in HEADS.items():  # noqa: B007
            for sizes in product((1, 48, 1025), (False, True)):
                score(*head, *sizes)
        use = "sampling"
        for rows, temperature, rule in product((1, 16, 37), (0, 0.7, 1), FILTERS):
            allowed = empty(VOCABULARY, dtype=torch.bool)
            sampling_kernel.sample(empty(rows, VOCABULARY), allowed, empty(rows), temperature, rule)
    return found


def forms(launches, target):
    """The sources that Triton's own binder makes of these launches, with their settings."""
    backend = make_backend(target)
    binders = {}
    found = {}
    for launch in launches:
        kernel = launch.kernel
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        named = {**launch.constants, **launch.settings}
        bound, specialisation, options = binders[kernel](*launch.arguments, **named)
        key = kernel, tuple(specialisation), str(options)
        if key not in found:
            _, signature, constants, attributes = kernel._pack_args(backend, named, bound, specialisation, options)
            found[key] = ASTSource(kernel, signature, constants, attributes), launch.settings
    return list(found.values())


def resources(source, settings, target):
    compiled = triton.compile(source, target, settings)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return found | {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}


if __name__ == "__main__":
    compiles = len(sys.argv) > 1
    target = GPUTarget("cuda", int(sys.argv[1]) if compiles else 90, 32)
    report = defaultdict(list)
    for use, launches in launches_by_use().items():
        for source, settings in forms(launches, target):
            report[f"{source.name} for {use}"].append(resources(source, settings, target) if compiles else {})
    print(json.dumps(report))
