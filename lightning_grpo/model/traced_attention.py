"""A pack's attention as one operator with its own backward pass, so that a compiled layer is a single graph.

The compiler sees tensors whose first axis varies, and nothing of the pack's tree. The operator finds that by the mask.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_grpo.model import attention
from lightning_grpo.ops.varlen_attention import Flash, VarlenAttention, tokens_first

TRACED = "lightning_grpo_traced"  # as `ROUTED`, and a compiled layer can call it


class _Call:
    """One layer's attention, put together again from the operator's arguments. Tensors are [tokens, heads, size]."""

    def __init__(
        self, inputs: list[Tensor], mask: Tensor, source: str, scale: float | None, softcap: float | None
    ) -> None:
        query, key, value, *sinks = inputs
        self.inputs = [x.transpose(0, 1)[None] for x in (query, key, value)]
        self.route = attention.route_of(mask)
        options = {"scaling": scale, "softcap": softcap, "s_aux": sinks[0] if sinks else None, "dropout": 0.0}
        # Layers share a graph, so it cannot hold one of them. This has what attention functions read from theirs.
        module = SimpleNamespace(
            num_key_value_groups=query.shape[1] // key.shape[1],
            head_dim=query.shape[2],
            sinks=options["s_aux"],
            is_causal=True,
            training=False,
        )
        self.kernel = self.route.kernel(module, source, options)

    def flash(self) -> Flash | None:
        handler = self.route.handler
        query, _, value = self.inputs
        if isinstance(handler, VarlenAttention):
            return handler.flash(self.kernel, self.route.rule, query, value)
        return None

    def by_node(self) -> Tensor:
        with torch.autocast(self.inputs[0].device.type, enabled=False):
            return self.route.handler(self.kernel, self.route.rule, *self.inputs)[0]


@torch.library.custom_op("lightning_grpo::pack_attention", mutates_args=())
def _forward(
    inputs: list[Tensor], mask: Tensor, source: str, scale: float | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """`inputs` are the query, the key, the value and any sinks. Also returns flash attention's log-sums."""
    call = _Call(inputs, mask, source, scale, softcap)
    if (flash := call.flash()) is not None:
        output, log_sums = flash.forward(*inputs)
        return output.contiguous(), log_sums.contiguous()
    tokens, heads, _ = inputs[0].shape
    return call.by_node().contiguous(), inputs[0].new_zeros((heads, tokens), dtype=torch.float32)


@_forward.register_fake
def _(inputs: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = inputs[0].shape
    value = inputs[2]
    return value.new_empty((tokens, heads, value.shape[2])), value.new_empty((heads, tokens), dtype=torch.float32)


@torch.library.custom_op("lightning_grpo::pack_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    inputs: list[Tensor],
    mask: Tensor,
    source: str,
    scale: float | None,
    softcap: float | None,
) -> list[Tensor]:
    """Attention node by node runs forward again, since the graph has saved only its inputs."""
    if (flash := _Call(inputs, mask, source, scale, softcap).flash()) is not None:
        query, key, value = inputs
        return [x.contiguous() for x in flash.backward(gradient, query, key, value, output, log_sums)]
    not_offloaded = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    # Autograd is off inside an operator, and `enable_grad` alone does not bring it back.
    with torch.inference_mode(False), torch.enable_grad(), not_offloaded:
        leaves = [x.detach().requires_grad_() for x in inputs]
        again = _Call(leaves, mask, source, scale, softcap).by_node()
        return [x.contiguous() for x in torch.autograd.grad(again, leaves, gradient, materialize_grads=True)]


@_backward.register_fake
def _(gradient: Tensor, output: Tensor, log_sums: Tensor, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, mask, *ctx.options = inputs
    ctx.save_for_backward(*output, mask, *tensors)


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[list[Tensor] | None, ...]:
    output, log_sums, mask, *inputs = ctx.saved_tensors
    return _backward(gradient.contiguous(), output, log_sums, inputs, mask, *ctx.options), None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling():
        return attention.attend(module, query, key, value, attention_mask, **options)
    assert options.get("position_bias") is None, "the operator takes no position bias"
    inputs = [x.contiguous() for x in tokens_first(query, key, value)]
    if options.get("s_aux") is not None:
        inputs.append(options["s_aux"])
    source = type(module).__module__
    output, _ = _forward(inputs, attention_mask, source, options.get("scaling"), options.get("softcap"))
    return output[None], None


AttentionInterface.register(TRACED, _attend)
AttentionMaskInterface.register(TRACED, AttentionMaskInterface()[attention.ROUTED])
