"""Torch's global switches for how exact a float32 matmul is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
def exact_matmuls() -> Iterator[None]:
    with kept_matmul_precision():
        torch.set_float32_matmul_precision("highest")
        yield
