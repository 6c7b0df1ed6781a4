"""Autocast, and the global switches for how exact a float32 matmul is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.ops.shadow import environment_variables


def _switches() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


@contextmanager
def kept_matmul_precision() -> Iterator[None]:
    """Restores the user's setting, whether it was made by `set_float32_matmul_precision` or by `fp32_precision`."""
    each = [switch.fp32_precision for switch in _switches()]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses to answer once `fp32_precision` has been set
        overall = "highest"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for switch, value in zip(_switches(), each, strict=True):
            switch.fp32_precision = value


@contextmanager
def bfloat16_cpu_matmuls() -> Iterator[None]:
    """Lets a CPU with AMX round a float32 matmul's factors to bf16, and keep its sums. It holds for all threads."""
    _, switch = _switches()
    before = switch.fp32_precision
    switch.fp32_precision = "bf16"
    try:
        yield
    finally:
        switch.fp32_precision = before


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    convolutions = cudnn.conv.fp32_precision
    recurrences = cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # the older switch sets the newer ones too, and torch refuses a mix
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = convolutions == "tf32"
        cudnn.conv.fp32_precision = convolutions
        cudnn.rnn.fp32_precision = recurrences


@contextmanager
def exact_matmuls() -> Iterator[None]:
    """Turns TF32 off in torch's matmuls, and in cuDNN and Triton kernels such as fla's, which use it by default."""
    # Triton reads its variable as it compiles, so a kernel's first call with given dtypes decides for the process.
    with kept_matmul_precision(), _exact_convolutions(), environment_variables(TRITON_F32_DEFAULT="ieee"):
        torch.set_float32_matmul_precision("highest")
        yield


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Without its cache: a cast made in a pass with no gradients would cut them off in the next."""
    return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """That in which a linear layer would multiply this input."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
