"""Reads a model's weights whole, whether they are sharded or quantised. Under FSDP2 all ranks must go through each."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lightning_grpo.distributed import whole
from lightning_grpo.model.dtypes import is_quantised


def full_weights(model: Any, trainable_only: bool = False) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Name, the model's own tensor, and its full value."""
    buffers = {} if trainable_only else dict(model.named_buffers(remove_duplicate=False))
    persistent = model.state_dict().keys() & buffers.keys()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad or not trainable_only:
            if is_quantised(parameter):
                owner = model.get_submodule(name.rpartition(".")[0])
                yield name, parameter, dequantize_bnb_weight(parameter, state=getattr(owner, "state", None))
            else:
                yield name, parameter, whole(parameter.detach())
    for name in sorted(persistent):
        yield name, buffers[name], buffers[name]


def host_state(
    model: Any, keep: bool, trainable_only: bool = False, dtype: torch.dtype | None = None, uncast: Collection[str] = ()
) -> dict[str, Tensor]:
    """The weights in host memory, on the ranks that `keep` them. Tied weights stay one tensor."""
    copies: dict[int, Tensor] = {}
    state = {}
    for name, own, value in full_weights(model, trainable_only):
        if keep:
            if id(own) not in copies:
                casts = dtype is not None and value.is_floating_point() and name not in uncast
                copies[id(own)] = value.to("cpu", dtype if casts else value.dtype)
            state[name] = copies[id(own)]
    return state


def name_without_adapter(name: str) -> str | None:
    """What a weight was called before an adapter was added. None for the adapter's own."""
    if re.search(r"\.(lora_|modules_to_save)", name):
        return None
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)


def in_checkpoint_form(base: Any, named: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A layer at a time, under the names and in the shapes of the model's files."""
    for _, some in groupby(named, lambda item: re.match(r"(\D*\d+)?", item[0])[0]):  # type: ignore[index]
        yield revert_weight_conversion(base, dict(some))
