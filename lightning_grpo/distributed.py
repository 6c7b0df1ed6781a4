"""This process's place among the data-parallel ranks, and tensors that FSDP2 may have cut into shards."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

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


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded one, all ranks must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(value: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a full tensor, if `like` is sharded and of its shape."""
    if not isinstance(like, DTensor) or value.shape != like.shape:
        return value
    return distribute_tensor(value.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def first_names(model: nn.Module) -> dict[str, str]:
    """For each parameter's name, the first name of the same tensor. The two differ for a tied weight."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def tie_like(model: nn.Module, wanted: dict[str, str]) -> None:
    """Ties the weights that `wanted`, the `first_names` of another copy of the model, shows to be tied."""
    for name, first in wanted.items():
        if name != first:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def receive(tensor: Tensor, device: torch.device) -> None:
    """Brings rank 0's values to this rank's device, in the same tensor object, so that tied weights stay tied."""
    value = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device).contiguous()
    dist.broadcast(value, src=0)
    if tensor.is_meta:
        value = value.detach()  # a new handle: the broadcast may still hold the first, which a swap refuses
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if is_weight else value)
    else:
        tensor.data = value
