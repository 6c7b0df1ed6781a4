"""Counts the bytes of the tensors that some work creates, in the same way on every device."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """It misses a kernel's own scratch space and the allocator's waste, which the headroom must cover."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.live = 0
        self.peak = 0
        self.saw_math_attention = False  # SDPA's kernel of last resort, which stores every score

    def take_peak(self) -> int:
        """The peak so far. A new one begins."""
        peak = self.peak
        self.peak = self.live
        return peak

    def _storages(self, tree: Any) -> dict[int, torch.UntypedStorage]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.device == self.device)
        return {id(storage): storage for storage in storages}

    def _release(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = self._storages((args, kwargs))
        self.saw_math_attention |= func.name() == "aten::_safe_softmax"
        for key, storage in self._storages(result).items():
            if key not in given:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result
