"""Routes a model's attention through a handler of ours, by transformers' attention and mask interfaces."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import CausalBias
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.ops.packed_attention import Kernel, MaskRule
from lightning_grpo.ops.shadow import assigned, shadow

ROUTED = "lightning_grpo"
OUR_SDPA = "lightning_grpo_sdpa"
FLASH_DEVICES = ("cuda",)


def _takes_grouped_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether a kernel of linear memory does. On CUDA only flash is sure to, which has no float32 and no mask."""
    if query.device.type not in FLASH_DEVICES:
        return query.is_cpu or mask is None
    causal = mask is None or isinstance(mask, CausalBias)
    return causal and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


def sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Transformers' own, except that keys are repeated for grouped heads exactly where the kernel needs that."""
    groups = query.shape[1] // key.shape[1]
    mask = attention_mask
    is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    special = options.get("position_bias") is not None or options.get("softcap") is not None
    if groups == 1 or special or (mask is None and 1 < query.shape[2] != key.shape[2]):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if query.device.type in FLASH_DEVICES:  # rotary embeddings may have widened these, which autocast would undo later
        query = query.to(value.dtype)
        key = key.to(value.dtype)
    if not (grouped := _takes_grouped_heads(query, key, value, mask)):
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
    is_causal = is_causal and mask is None and query.shape[2] > 1
    scale = options.get("scaling")
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)
    return output.transpose(1, 2).contiguous(), None


Handler = Callable[[Kernel, MaskRule, Tensor, Tensor, Tensor], Tensor]

# Read only while the model builds its masks. From there the mask carries the handler, so a layer that is recomputed
# in the backward pass still sees its own.
_current: ContextVar[tuple[Handler, bool]] = ContextVar("lightning_grpo_attention")


@dataclass(frozen=True, slots=True)
class Route:
    """What a mask carries."""

    handler: Handler
    eager: bool
    rule: MaskRule

    def kernel(self, module: Any, source: str, options: dict[str, Any]) -> Kernel:
        """`source` names the Python module that defines the model's attention."""
        function = sys.modules[source].eager_attention_forward if self.eager else sdpa
        return Kernel(partial(function, module), self.eager, options)


# By the mask's storage, which its views share: Gemma 4 slices its masks for the layers that borrow their keys.
_routes: WeakKeyDictionary[torch.UntypedStorage, Route] = WeakKeyDictionary()


def route_of(mask: Tensor | None) -> Route:
    route = None if mask is None else _routes.get(mask.untyped_storage())
    if route is None:
        raise UnsupportedModelError("its layers build or change the attention mask themselves")
    return route


def _mask(mask_function: Callable[..., Tensor], allow_is_causal_skip: bool = True, **options: Any) -> Tensor:
    carrier = torch.zeros((1, 1, 1, 1), device=options.get("device", "cpu"))
    rule = MaskRule(mask_function, allow_is_causal_skip, options.get("local_size"))
    _routes[carrier.untyped_storage()] = Route(*_current.get(), rule)
    return carrier


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    route = route_of(attention_mask)
    kernel = route.kernel(module, type(module).forward.__module__, options)
    return route.handler(kernel, route.rule, query, key, value), None


AttentionInterface.register(ROUTED, torch.compiler.disable(attend))
AttentionMaskInterface.register(ROUTED, _mask)
AttentionInterface.register(OUR_SDPA, sdpa)
AttentionMaskInterface.register(OUR_SDPA, AttentionMaskInterface()["sdpa"])


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On an H100, SDPA prefers cuDNN, which takes about a second to plan each new shape. Ours are nearly all new."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def without_image_blocks(config: Any) -> AbstractContextManager[None]:
    """For a pass with no image. The larger Gemma 4s look every position up in a table that covers this pass alone."""
    text = config.get_text_config()
    blocks = getattr(text, "use_bidirectional_attention", None) == "vision"
    return shadow(text, use_bidirectional_attention=None) if blocks else nullcontext()


def handled_by(handler: Handler, eager: bool) -> AbstractContextManager[None]:
    """Around one forward pass of a model whose implementation is `ROUTED`."""
    return assigned(_current, (handler, eager))
