"""`torch.compile` for runs that must repeat."""

from collections.abc import Callable
from typing import Any

import torch

# Inductor would otherwise time several forms of a kernel, whose sums round differently, and take the fastest.
NO_TIMING = {
    "deterministic": True,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "max_autotune_gemm": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,
}


def repeatable_compile(
    function: Callable[..., Any], options: dict[str, Any] | None = None, **arguments: Any
) -> Callable[..., Any]:
    return torch.compile(function, options=NO_TIMING | (options or {}), **arguments)
