"""Compiles the attention kernels for a GPU that need not be there, and prints what they take of it, as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from lightning_grpo.ops.paged_kernel import Options, launches

# Rows, query heads, heads, key size, value size, dtype, window, softcap and sinks.
LAYERS = {
    "Qwen3": (128, 16, 8, 128, 128, torch.bfloat16, None, None, False),
    "Qwen3, few rows in fp16": (16, 32, 8, 128, 128, torch.float16, None, None, False),
    "Gemma 2": (64, 8, 4, 256, 256, torch.bfloat16, 4096, 50.0, False),
    "gpt-oss": (64, 64, 8, 64, 64, torch.bfloat16, 128, None, True),
    "SmolLM2 in float32": (64, 9, 3, 64, 64, torch.float32, None, None, False),
}


def launches_of(rows, query_heads, heads, key_size, value_size, dtype, window, softcap, has_sinks):
    def of(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    new = of(rows, query_heads, key_size), of(rows, heads, key_size), of(rows, heads, value_size)
    pools = of(999, heads, 32, key_size), of(999, heads, 32, value_size)
    places = of(rows, 64, dtype=torch.int32), of(rows, dtype=torch.long)
    sinks = of(query_heads) if has_sinks else None
    return launches(*new, *pools, *places, sinks, Options(key_size**-0.5, window, softcap, True))[1]


def resources(launch, capability):
    """As Triton would specialise it at a launch: tensors and most strides are multiples of 16."""
    signature = dict(zip(launch.kernel.arg_names, map(mangle_type, launch.arguments), strict=False))
    signature |= dict.fromkeys(launch.constants, "constexpr")
    aligned = [index for index, x in enumerate(launch.arguments) if torch.is_tensor(x) or x % 16 == 0]
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = ASTSource(launch.kernel, signature, launch.constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch.settings)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return found | {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    usage = {name: [resources(one, capability) for one in launches_of(*layer)] for name, layer in LAYERS.items()}
    print(json.dumps(usage))
