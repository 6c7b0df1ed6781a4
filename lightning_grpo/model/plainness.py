"""Whether a module is as its library made it, so that a faster forward may stand in for its own."""

from peft.tuners.lora import LoraLayer
from torch import nn


def is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return not hooks and "forward" not in vars(module)


def has_one_adapter(layer: LoraLayer) -> bool:
    active = layer.active_adapters
    return not (layer.merged or layer.disable_adapters) and len(active) == 1 and active[0] in layer.lora_A
