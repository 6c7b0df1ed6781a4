"""Which weights are stored in which dtype, and how their inputs meet them."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.model.anatomy import transformer_of

HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, slots=True)
class Precision:
    """What a Trainer's precision means here. Trainable weights are float32 under each."""

    autocast: torch.dtype | None = None
    halve_frozen: bool = False

    @staticmethod
    def named(name: str) -> "Precision":
        known = {
            "32-true": Precision(),
            "bf16-mixed": Precision(torch.bfloat16),
            "bf16-true": Precision(torch.bfloat16, halve_frozen=True),
            "16-mixed": Precision(torch.float16),
        }
        reason = " (without a gradient scaler, fp16 gradients round to zero)" if name == "16-true" else ""
        require(name in known, f"precision={name!r} is not supported{reason}. Use one of: {', '.join(known)}.")
        return known[name]

    def for_frozen(self, stored: torch.dtype) -> torch.dtype:
        if self.autocast is None:  # no scaler guards fp16 gradients here
            return torch.float32 if stored == torch.float16 else stored
        return self.autocast if stored in HALF or self.halve_frozen else stored


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def default_float32() -> AbstractContextManager[None]:
    """Undoes bf16-true's default dtype, which would round new adapters, advantages and rotary frequencies."""
    return _default_dtype(torch.float32)


def _needs_float32(base: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether the model's class says that this weight does not survive `dtype`, as a router's bias does not."""
    patterns = [*(base._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        patterns += base._keep_in_fp32_modules or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def never_narrowed(base: Any, dtype: torch.dtype | None) -> set[str]:
    """The names of the buffers, and of the weights that transformers holds in float32 in a model of this dtype."""
    if dtype is None or dtype not in HALF:
        return set()
    with torch.device("meta"), _default_dtype(dtype):
        outline = type(base)(copy.deepcopy(base.config))
    names = {name for name, _ in outline.named_buffers(remove_duplicate=False)}
    for name, weight in outline.named_parameters(remove_duplicate=False):
        if weight.dtype == torch.float32 or _needs_float32(base, name, dtype):
            names.add(name)
    return names


def is_quantised(parameter: Tensor) -> bool:
    return hasattr(parameter, "quant_state") or not parameter.is_floating_point() or parameter.element_size() == 1


class Uncast(nn.Module):
    """Follows moves between devices but no casts: bf16-true would round adapters and rotary frequencies."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.zeros(0, dtype=torch.float32, device=next(self.parameters()).device))
        return super()._apply(fn if probe.dtype == torch.float32 else lambda x: x.to(probe.device), recurse)


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


@dataclass(eq=False)
class CastInputs:
    """A forward pre-hook."""

    dtype: torch.dtype

    def __call__(self, _: nn.Module, args: Any) -> Any:
        return cast_floats(args, self.dtype)


class CastOutputs(CastInputs):
    """A forward hook."""

    def __call__(self, _: nn.Module, args: Any, output: Any) -> Any:  # type: ignore[override]
        return super().__call__(_, output)


def settle_dtypes(model: Any, precision: Precision) -> None:
    """Makes trainable weights float32, and frozen ones fit the precision. Buffers, rotary ones too, are left alone."""
    changed = set()
    base = transformer_of(model)
    for name, parameter in model.named_parameters():
        if not is_quantised(parameter):
            dtype = torch.float32 if parameter.requires_grad else precision.for_frozen(parameter.dtype)
            if parameter.dtype == torch.float32 and _needs_float32(base, name.replace(".base_layer", ""), dtype):
                dtype = torch.float32
            if not parameter.requires_grad and dtype != parameter.dtype:
                changed.add(f"{parameter.dtype} to {dtype}")
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(vars(module).get("compute_dtype"), torch.dtype):  # a 4-bit layer
            module.compute_dtype = precision.for_frozen(module.compute_dtype)
    if changed:
        log.info("Frozen weights were cast from %s, to suit the Trainer's precision.", " and ".join(sorted(changed)))
    _bridge(model)


def _bridge(model: Any) -> None:
    """Lets float32 modules work inside a half-precision model. Decided here once; adapters cast for themselves."""
    half = next((p.dtype for p in model.parameters() if p.dtype in HALF and not is_quantised(p)), None)
    if half is None:
        return
    tuned = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    adapters = {m for layer in tuned for name in layer.adapter_layer_names for m in getattr(layer, name).modules()}
    head = model.get_output_embeddings()
    in_head = set(head.modules()) if isinstance(head, nn.Module) else set()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        bridged = any(isinstance(hook, CastInputs) for hook in module._forward_pre_hooks.values())
        if own and all(p.requires_grad for p in own) and not (list(module.children()) or module in adapters or bridged):
            module.register_forward_pre_hook(CastInputs(torch.float32))
            if module not in in_head:
                module.register_forward_hook(CastOutputs(half))


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF else x


class _Widened(TorchFunctionMode):
    """Gives these functions their arguments in float32."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        super().__init__()
        self.functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.functions:
            args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


def with_float32_convolutions(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch refuses a half-precision bias beside a float32 input before `Float32Arithmetic` sees the call."""
    with _Widened(nn.functional.conv1d):
        return forward(*args, **kwargs)


def in_float32(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a block in float32. Its weights are widened as they are used, so what is stored and saved is unchanged."""
    args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
    device = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)).device
    widened = _Widened(nn.functional.linear, nn.functional.layer_norm, nn.functional.conv1d, torch.addmm)
    with torch.autocast(device.type, enabled=False), widened:
        return forward(*args, **kwargs)


class Float32Arithmetic(TorchDispatchMode):
    """Runs a half-precision model, forward and backward, as if it were float32, one widened weight at a time.

    In bfloat16 a right path and a wrong one differ from the plain forward by about as much. In float32 they do not.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.ops.aten.embedding.default:
            return _widen(func(*args, **kwargs))
        dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
        if torch.float32 in dtypes and not func._schema.is_mutable:
            args = tree_map_only(Tensor, _widen, args)
            if kwargs.get("dtype") in HALF:
                kwargs["dtype"] = torch.float32
        return func(*args, **kwargs)
