"""Routes a model's attention through a handler of ours, by transformers' attention and mask interfaces."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import CausalBias
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.policy.shadow import shadow

ROUTED = "lightning_grpo"


@dataclass(eq=False)
class Rule:
    """The model's own rule for who attends to whom, for one kind of layer in one forward pass."""

    function: Callable[..., Tensor]
    causal: bool  # nothing is laid over causality and the window
    window: int | None
    masks: dict[Any, Tensor] = field(default_factory=dict)  # shared by the layers of this kind

    def is_plain(self, length: int) -> bool:
        return self.causal and (self.window is None or length < self.window)

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Evaluates the rule on two index tensors of two axes that broadcast together."""
        zero = queries.new_zeros((1, 1, 1, 1))
        return self.function(zero, zero, queries[None, None], keys[None, None])[0, 0]


def _shares_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel takes grouped heads with this mask. Transformers would copy the keys for each."""
    if mask is None or query.shape[1] == key.shape[1]:
        return False
    if query.is_cuda and isinstance(mask, CausalBias):
        return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))
    return query.is_cpu


@dataclass(frozen=True, slots=True)
class Kernel:
    """One layer's own attention function, with the arguments that the layer passed."""

    module: nn.Module
    eager: bool
    options: dict[str, Any]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, heads, tokens, size] in, [batch, tokens, heads, size] out."""
        function = sdpa_attention_forward
        if self.eager:
            function = sys.modules[type(self.module).forward.__module__].eager_attention_forward
        elif self.options.get("position_bias") is None and _shares_keys(query, key, value, mask):
            scale = self.options.get("scaling")
            output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous()
        return function(self.module, query, key, value, mask, **self.options)[0]


Handler = Callable[[Kernel, Rule, Tensor, Tensor, Tensor], Tensor]

# Read only while the model builds its masks. From there the mask carries the handler, so a layer that is recomputed
# in the backward pass still sees its own.
_current: ContextVar[tuple[Handler, bool]] = ContextVar("lightning_grpo_attention")


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def _mask(
    mask_function: Callable[..., Tensor],
    allow_is_causal_skip: bool = True,
    local_size: int | None = None,
    device: Any = "cpu",
    **_: Any,
) -> Tensor:
    carrier = torch.zeros((1, 1, 1, 1), device=device)
    vars(carrier)[ROUTED] = (*_current.get(), Rule(mask_function, allow_is_causal_skip, local_size))
    return carrier


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is None or ROUTED not in vars(attention_mask):
        raise UnsupportedModelError("its layers build or change the attention mask themselves")
    handler, eager, rule = vars(attention_mask)[ROUTED]
    return handler(Kernel(module, eager, options), rule, query, key, value), None


AttentionInterface.register(ROUTED, torch.compiler.disable(_attend))
AttentionMaskInterface.register(ROUTED, _mask)


@contextmanager
def implementation(configs: list[Any], name: str) -> Iterator[None]:
    """Sets the attention implementation. It must stay set through the backward pass, which may recompute layers."""
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(shadow(config, _attn_implementation_internal=name))
        yield


@contextmanager
def handled_by(handler: Handler, eager: bool) -> Iterator[None]:
    """Around one forward pass of a model whose implementation is `ROUTED`."""
    token = _current.set((handler, eager))
    try:
        yield
    finally:
        _current.reset(token)
