"""LoRA on bare parameters: a mixture's stacked experts, and its router.

Peft adds such an adapter to the whole parameter in every pass. For experts that costs a copy of them all and a gradient
of their size, and in half precision a small update rounds away in the sum.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import pad

from lightning_grpo.errors import REFUSALS
from lightning_grpo.log import log
from lightning_grpo.model.anatomy import has_one_adapter, is_untouched
from lightning_grpo.model.dtypes import cast_floats, is_quantised
from lightning_grpo.ops.routing import ALIGNMENT, Pairs, SortedPairs, in_row_order
from lightning_grpo.ops.shadow import shadow

_PROBE_WIDTH = 16
_PROBE_TOKENS = 6
_is_standard_by_class: dict[type, bool] = {}


@dataclass(frozen=True)
class Factors:
    """One parameter's adapter, in the dtype of that parameter. Zeros fill its rank up to the kernel's alignment."""

    down: Tensor  # [experts, rank, inputs]
    up: Tensor  # [experts, rank, outputs]
    scale: float

    @staticmethod
    def of(wrapper: ParamWrapper) -> "Factors":
        left, right, scale = wrapper.get_delta_factors(wrapper.active_adapters[0])
        if wrapper.get_base_layer().is_transposed:
            return Factors(_aligned(left.mT), _aligned(right), scale)
        return Factors(_aligned(right), _aligned(left.mT), scale)


def _aligned(factor: Tensor) -> Tensor:
    missing = -factor.shape[1] % ALIGNMENT
    padded = pad(factor, (0, 0, 0, missing)) if missing else factor
    return in_row_order(padded) if torch.compiler.is_compiling() else padded.contiguous()


def _matrix_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _project(experts: Any, name: str, rows: Tensor, pairs: Pairs, adapter: Factors | None) -> Tensor:
    weight = getattr(experts, name)
    rows = rows.to(weight.dtype)
    output = pairs.multiply(rows, weight if experts.is_transposed else weight.mT)
    if experts.has_bias:
        output = output + getattr(experts, f"{name}_bias")[pairs.experts]
    if adapter is not None:
        low = pairs.multiply(rows, adapter.down.mT)
        output = output + pairs.multiply(low * adapter.scale, adapter.up)
    return output


def mixture(experts: Any, factors: dict[str, Factors], states: Tensor, pairs: Pairs, shares: Tensor) -> Tensor:
    """What transformers' experts compute, with each token going through its own experts' adapters."""
    first, second = _matrix_names(experts)  # `factors` are the adapters by these names
    inner = _project(experts, first, pairs.spread(states), pairs, factors.get(first))
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    outputs = pairs.by_token(_project(experts, second, inner, pairs, factors.get(second)))
    return (outputs * shares.to(outputs.dtype)[..., None]).sum(1).to(states.dtype)


def _small_twin(experts: Any, generator: torch.Generator) -> Any:
    """The same module with narrow random matrices on the CPU. The real ones may be sharded, or not loaded yet."""
    twin = copy.copy(experts)
    first, second = _matrix_names(experts)
    for name, outputs in ((first, _PROBE_WIDTH * (2 if experts.has_gate else 1)), (second, _PROBE_WIDTH)):
        weight = _random(generator, experts.num_experts, outputs, _PROBE_WIDTH)
        vars(twin)[name] = weight.mT.contiguous() if experts.is_transposed else weight
        if experts.has_bias:
            vars(twin)[f"{name}_bias"] = _random(generator, experts.num_experts, outputs)
    return twin


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _computes_mixture(experts: Any) -> bool:
    """Compares `mixture` with the module's own forward, on values that are large enough to meet a clamp."""
    generator = torch.Generator().manual_seed(0)
    states = 4 * _random(generator, _PROBE_TOKENS, _PROBE_WIDTH)
    try:
        # The configured kernel may need a GPU. This one runs anywhere.
        portable = shadow(experts.config, _experts_implementation_internal="batched_mm")
        shares, chosen = _random(generator, _PROBE_TOKENS, experts.num_experts).topk(2)
        twin = _small_twin(experts, generator)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), portable:
            own = type(experts).forward(twin, states, chosen, shares)
            ours = mixture(twin, {}, states, SortedPairs(chosen, experts.num_experts), shares)
            return bool((ours - own).norm() <= 1e-4 * own.norm())
    except REFUSALS:
        return False


def _is_standard(experts: nn.Module) -> bool:
    kind = type(experts)
    if kind not in _is_standard_by_class:
        _is_standard_by_class[kind] = "is_transposed" in vars(experts) and _computes_mixture(experts)
    return _is_standard_by_class[kind]


@dataclass(frozen=True)
class AdaptedParameters:
    """A module, and the wrappers that peft has nested around it: one for each parameter with an adapter."""

    module: Any
    wrappers: tuple[ParamWrapper, ...]  # the outermost first

    @property
    def why_summed(self) -> str | None:
        """Why `mixture` cannot stand in for the module, or None if it can."""
        if not _is_standard(self.module):
            return "they compute something other than transformers' usual experts"
        if not is_untouched(self.module):
            return "they have a hook or a forward of their own"
        names = _matrix_names(self.module)
        if any(wrapper.parameter_name not in names for wrapper in self.wrappers):
            return f"the adapter is on more than {' and '.join(names)}"
        if any(side % ALIGNMENT for side in self.module.down_proj.shape[1:]):
            return f"their widths are not multiples of {ALIGNMENT}"
        return None

    @property
    def factor_bytes(self) -> int:
        """What the result of `factors` takes."""
        total = 0
        for wrapper in self.wrappers:
            rank = math.ceil(wrapper.r[wrapper.active_adapters[0]] / ALIGNMENT) * ALIGNMENT
            entries = wrapper.num_experts * rank * (wrapper.in_features + wrapper.out_features)
            total += entries * wrapper.get_param().element_size()
        return total

    def factors(self) -> dict[str, Factors]:
        return {wrapper.parameter_name: Factors.of(wrapper) for wrapper in self.wrappers}

    def low_rank(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """A forward for the outermost wrapper, if `why_summed` gives no reason."""
        pairs = SortedPairs(top_k_index, self.module.num_experts)
        return mixture(self.module, self.factors(), hidden_states, pairs, top_k_weights)

    def summed(self, *args: Any, **kwargs: Any) -> Any:
        """A forward for the outermost wrapper of any module. It runs in float32, on each parameter plus its delta."""
        stored = self.wrappers[0].get_param()
        weights = cast_floats(dict(self.module.named_parameters()), torch.float32)
        args, kwargs = cast_floats((args, kwargs), torch.float32)
        with torch.autocast(stored.device.type, enabled=False):
            for wrapper in self.wrappers:
                name = wrapper.parameter_name
                weights[name] = weights[name] + wrapper.get_delta_weight(wrapper.active_adapters[0])
            output = functional_call(self.module, weights, args, kwargs, tie_weights=False)
        return cast_floats(output, stored.dtype)


def adapted_parameters(layers: Sequence[nn.Module]) -> Iterator[AdaptedParameters]:
    """Those with one active adapter on unquantised weights. Peft's own forward is left to serve any other."""
    inner: set[nn.Module] = set()
    for layer in layers:
        for outermost in layer.modules():
            if type(outermost) is not ParamWrapper or outermost in inner:
                continue
            wrappers: list[ParamWrapper] = [outermost]
            while type(wrappers[-1].base_layer) is ParamWrapper:
                wrappers.append(wrappers[-1].base_layer)
            inner.update(wrappers)
            module = wrappers[-1].base_layer
            is_plain = all(has_one_adapter(one) and not is_quantised(one.get_param()) for one in wrappers)
            can_skip_inner = module is wrappers[0].get_base_layer() and all(map(is_untouched, wrappers[1:]))
            if is_plain and can_skip_inner and "forward" not in vars(outermost):
                yield AdaptedParameters(module, tuple(wrappers))


@cache
def _warn_once(name: str, reason: str) -> None:
    cost = "is added to a float32 copy of all its experts in every pass, which is slow and takes memory"
    log.warning("The adapter on %s %s, because %s. To avoid it, adapt attention alone.", name, cost, reason)


def forwards(layers: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """The outermost wrappers in these layers, each with a forward that gives the same result as its own."""
    for adapted in adapted_parameters(layers):
        reason = adapted.why_summed
        if reason is not None and any(wrapper.num_experts > 1 for wrapper in adapted.wrappers):
            _warn_once(type(adapted.module).__name__, reason)
        yield adapted.wrappers[0], adapted.low_rank if reason is None else adapted.summed
