"""Tensors that FSDP2 may have cut into shards."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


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
