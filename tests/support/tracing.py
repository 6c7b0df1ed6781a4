"""Compiles without generating kernels: the same tracing, guards and choice of what is saved, in far less time."""

import torch
from torch._dynamo.utils import counters

from lightning_grpo.ops import compiling


def without_kernels(set_attribute=setattr):
    def compile(function, options=None, **arguments):
        return torch.compile(function, backend="aot_eager", **arguments)

    set_attribute(compiling, "repeatable_compile", compile)


def graphs():
    """How many this process has compiled."""
    return counters["stats"]["unique_graphs"]
