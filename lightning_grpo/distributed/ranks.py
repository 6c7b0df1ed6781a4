"""This process's place among the data-parallel ranks."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

T = TypeVar("T")

LONGEST_WAIT = timedelta(hours=24)
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _host_group() -> Any:
    """NCCL gives up after 30 minutes, which another rank's rollout or retries may take. So ranks wait on the CPU."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
    return _host_groups[dist.group.WORLD]


@dataclass(frozen=True, slots=True)
class Ranks:
    """This rank, and exchanges with the others. All ranks must call each method."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, _host_group())
        return values

    def most(self, count: int) -> int:
        value = torch.tensor(count)
        if self.size > 1:
            dist.all_reduce(value, dist.ReduceOp.MAX, _host_group())
        return int(value)

    def seed(self, given: int | None) -> int:
        """The given seed, or else torch's, as rank 0 has it."""
        return self.gather(torch.initial_seed())[0] if given is None else given

    def wait(self) -> None:
        """After work of unequal length, so that no collective of the devices has to wait for it."""
        self.most(0)
