"""The memory that this process can really still take, and the bytes that some work creates, on any device."""

import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cgroup_room(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """What each limit leaves, from this process's group up: SLURM sets it on a parent. Idle file cache is free."""
    paths = {line.split(":", 2)[2].lstrip("/") for line in own.read_text().splitlines()} if own.exists() else ()
    for group in {ancestor for path in paths for ancestor in (Path(path), *Path(path).parents)}:
        for controller, limit, usage, cache in _CGROUP_FILES:
            folder = root / controller / group
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()).isdigit():
                stat = folder / "memory.stat"
                counts = dict(line.split()[:2] for line in stat.read_text().splitlines()) if stat.exists() else {}
                yield int(most) - int((folder / usage).read_text()) + int(counts.get(cache, 0))


def _rlimit_room() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def empty_cache() -> None:
    """Hands back what the accelerator's allocator holds unused, if there is an accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return
    if accelerator.type == "mps":  # the general call crashes there in torch 2.11 (pytorch#186430)
        torch.mps.empty_cache()
    else:
        torch.accelerator.empty_cache()


def free_bytes(device: torch.device, local_ranks: int = 1) -> int:
    """Ranks on one machine share its host memory."""
    if device.type == "cpu":
        shared = min([psutil.virtual_memory().available, *cgroup_room()])
        return max(0, min([shared // local_ranks, *_rlimit_room()]))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(device)
    if device.type == "cuda" and (share := torch.cuda.get_per_process_memory_fraction(device)) < 1:
        return min(free, int(total * share) - torch.accelerator.memory_reserved(device))
    return free


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held on a GPU, or else in the host's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":  # it keeps no peak, but its cache has not shrunk since the update
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none

    unit = 1 if psutil.MACOS else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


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
