"""What differs by device: copies that do not wait for it, and where Triton, which is not everywhere, can run."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.errors import UnsupportedModelError

KERNEL_DEVICES = ("cuda",)  # which take the kernels by default


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies without waiting for the device's earlier work, where that is safe.

    On a Mac such a copy may read its source after that was freed (pytorch#189690).
    """
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def upload(target: Tensor, values: np.ndarray) -> Tensor:
    """Writes into a tensor on the device. CUDA waits for its queue unless the source is pinned."""
    source = torch.from_numpy(values)
    return target.copy_(source.pin_memory(), non_blocking=True) if target.is_cuda else target.copy_(source)


class Download:
    """Some tensors as they will be once the work queued so far is done. Later work need not end before `result`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def result(self) -> list[Tensor]:
        if self._done is not None:
            self._done.synchronize()
        return self._copies


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # tensors and numbers
    constants: Mapping[str, int | float]
    settings: dict[str, int]  # for the compiler

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants, **self.settings)


@contextmanager
def first_launch(device: torch.device) -> Iterator[None]:
    """Around a kernel's check. Triton builds it with a C compiler, and so can fail in ways of its own."""
    if find_spec("triton") is None:
        raise UnsupportedModelError("Triton is not installed")
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise UnsupportedModelError("it needs CUDA")
    try:
        yield
    except (triton.errors.TritonError, OSError, subprocess.SubprocessError) as error:
        raise UnsupportedModelError(f"Triton raised {type(error).__name__}: {error}".splitlines()[0][:160]) from error
