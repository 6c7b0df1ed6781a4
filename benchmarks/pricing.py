"""Prices the real code's kernels for an H100, without a GPU.

The code runs at a model's real width on hollow tensors, which have shapes and no arithmetic. Eager operations are
counted as torch dispatches them, and compiled ones from Inductor's plan for Triton. One layer stands for its kind.
"""

import copy
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from functools import cache, partial
from math import prod
from unittest.mock import patch

import sympy
import torch
from measure import is_kernel
from torch import Tensor, nn
from torch._inductor import compile_fx, ir
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_grpo.model import mixers, mixing
from lightning_grpo.ops import compiling, devices, low_rank, matmul, paged_kernel, tiles
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy import layouts
from lightning_grpo.rollout.local import prefill, projections, shared

# Measured on an H100 of 80 GB, on a virtual Xeon host. Times are in seconds.
KERNEL = 2e-6
PRODUCT = 3.5e-6
DECODING_ATTENTION = 8.5e-6  # with its merge, and without its keys
SORT = 28e-6
FUSED_LAUNCH = 45e-6  # of the host's time, in a compiled layer that no graph replays
EAGER_LAUNCH = 28e-6  # from transformers' gated delta rule alone: 35.4 ms for 1,244 launches
GAPS = 0.35e-3  # between the kernels of a replayed pass, with the host's look
RECORDING = 0.3  # a rollout's graphs
BYTES_A_SECOND = 2.85e12
KEY_BYTES_A_SECOND = 2.9e12
FLOPS_A_SECOND = 720e12
ATTENTION_FLOPS_A_SECOND = 205e12

THIN = 64  # cuBLAS clears the result of a product so narrow, and splits one over many tokens
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm")
GATHERS = ("embedding", "gather", "index", "index_select", "searchsorted")  # they read little of their large operand
SCATTERS = ("index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_", "scatter_reduce_")
FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn")
PLAIN_OPERATORS = {
    "lightning_grpo::adapted_products": low_rank._forward,
    "lightning_grpo::adapted_products_backward": low_rank._backward,
}
_ZEROS = mmap.mmap(-1, 1 << 32)  # never written, so it takes no memory
_ADDRESS = torch.frombuffer(_ZEROS, dtype=torch.uint8).data_ptr()


def hollow(like: Tensor) -> Tensor:
    if not like.numel() or not (like.is_floating_point() or like.dtype == torch.uint8):
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").zero_()
    count = like.untyped_storage().nbytes() // like.itemsize
    return torch.frombuffer(_ZEROS, dtype=like.dtype, count=count).as_strided_(like.shape, like.stride())


def tensors_of(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def bytes_of(*values: object) -> int:
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors_of(values))


def on_meta(value: object) -> object:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


@dataclass
class Cost:
    kernels: int = 0
    launches: int = 0  # the kernels, and what cuBLAS adds to thin products
    host: float = 0.0
    products: float = 0.0
    attention: float = 0.0
    others: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def device(self) -> float:
        return self.products + self.attention + self.others


class Counter(TorchDispatchMode):
    """Skips the arithmetic on hollow tensors, and prices every kernel. Integers that steer the code stay real."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = Cost()
        self.rest = Cost()
        self.launch = EAGER_LAUNCH
        self.is_planned = False  # Inductor's plan has priced all but the products and our operators
        self._copies = 0  # for which the running layer stands
        self._nodes: list[tuple[range, int]] = []  # of autograd, with their layer's copies
        self._shapes: dict[str, object] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def let_stand_for(self, layer: nn.Module, copies: int) -> None:
        def enter(*_: object) -> None:
            self._copies = copies
            self._first_node = torch.autograd._get_sequence_nr()

        def leave(*_: object) -> None:
            self._copies = 0
            self._nodes.append((range(self._first_node, torch.autograd._get_sequence_nr()), copies))

        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(leave, always_call=True)

    def take(self) -> tuple[Cost, Cost]:
        """What has run since the last call: in the layers, and outside them."""
        taken = self.layers, self.rest
        self.layers, self.rest, self._nodes = Cost(), Cost(), []
        return taken

    def add(self, kind: str, seconds: float, kernels: int = 1, hidden_launches: int = 0) -> None:
        copies = self._copies
        if not copies and (node := torch._C._current_autograd_node()) is not None:
            copies = next((count for nodes, count in self._nodes if node._sequence_nr() in nodes), 0)
        cost = self.layers if copies else self.rest
        copies = copies or 1
        cost.kernels += copies * kernels
        cost.launches += copies * (kernels + hidden_launches)
        cost.host += copies * (kernels + hidden_launches) * self.launch
        vars(cost)[kind] += copies * seconds

    def add_bytes(self, moved: float, kernels: int = 1) -> None:
        self.add("others", kernels * KERNEL + moved / BYTES_A_SECOND, kernels)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "lightning_grpo":
            with self, shadow(self, is_planned=False, launch=EAGER_LAUNCH if "mix" in func.name() else self.launch):
                return (PLAIN_OPERATORS.get(func.name()) or OPDEFS[func.name()]._init_fn)(*args, **kwargs)
        if func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        result = self._result(func, args, kwargs)
        name = func.overloadpacket.__name__
        if name in PRODUCTS:
            self._add_product(name, args, result)
        elif not self.is_planned and is_kernel(func) and bytes_of(result):
            self._add_other(name, args, result)
        return result

    def _result(self, func, args: tuple, kwargs: dict) -> object:
        name = func.overloadpacket.__name__
        is_large = name in FACTORIES and prod(args[0]) > 1 << 16 and kwargs.get("dtype") not in (torch.long, torch.bool)
        is_hollow = any(x.untyped_storage().data_ptr() == _ADDRESS for x in tensors_of(args, kwargs))
        needs_values = name in ("_local_scalar_dense", "equal", "nonzero", "_unsafe_view") or (
            name == "index" and any(x.dtype == torch.bool for x in tensors_of(args[1]))
        )
        if func.is_view or torch.Tag.inplace_view in func.tags or needs_values or not (is_large or is_hollow):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        key = str((func, tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs))))
        if key not in self._shapes:
            placed = kwargs | {"device": "meta"} if is_large else kwargs
            self._shapes[key] = func(*tree_map(on_meta, args), **tree_map(on_meta, placed))
        return tree_map_only(Tensor, hollow, self._shapes[key])

    def _add_product(self, name: str, args: tuple, result: Tensor) -> None:
        left, right = args[1:3] if "add" in name else args[:2]
        moved = bytes_of(args, result)
        if name == "_grouped_mm" and right.ndim == 3:  # it reads only the experts that a token has reached
            moved -= right.nbytes * (1 - 1 / len(right)) ** len(left)
        if not left.numel():
            return
        arithmetic = 2 * left.numel() * right.shape[-1] / FLOPS_A_SECOND
        # The longer of the two, except where they meet: there a product of 256 rows takes a fifth more than either.
        seconds = PRODUCT + (arithmetic**4 + (moved / BYTES_A_SECOND) ** 4) ** 0.25
        is_thin = result.ndim == 2 and min(result.shape) <= THIN < left.shape[-1]
        is_split = is_thin and left.stride(-1) != 1
        self.add("products", seconds, hidden_launches=is_thin + is_split)

    def _add_other(self, name: str, args: tuple, result: object) -> None:
        is_backward = "backward" in name
        if "varlen_attn" in name or "scaled_dot_product" in name:
            query, key = args[is_backward : is_backward + 2]
            if "varlen_attn" in name:
                queries, keys = (x.diff().double() for x in tensors_of(args) if x.dtype == torch.int32)
                work = float((queries * (keys - queries / 2)).sum()) * query[0].numel()
            else:
                work = query.numel() * key.shape[-2] / (2 if any(x is True for x in args) else 1)
            products, kernels = (5, 5) if is_backward else (2, 1)
            self.add("attention", kernels * KERNEL + products * 2 * work / ATTENTION_FLOPS_A_SECOND, kernels)
        elif name == "sort":
            self.add("others", SORT)
        elif name in GATHERS:
            self.add_bytes(2 * bytes_of(result))
        elif name in SCATTERS:
            self.add_bytes(2 * bytes_of(args[1:]))
        elif name.startswith("new_") or name.endswith("_like"):
            self.add_bytes(bytes_of(result))
        else:
            self.add_bytes(bytes_of(args[name in ("copy_", "zero_", "fill_") :], result))


class PlannedError(Exception):
    """Stops Inductor once it has fused."""


def _is_planned_kernel(node) -> bool:
    if isinstance(node, NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return False
    namespace, name, *_ = (f"{node.node.op_overload}." if node.is_extern() else ".").split(".")
    return namespace != "lightning_grpo" and name not in PRODUCTS


def _planned(counter: Counter, graph: torch.fx.GraphModule, inputs: list, **options) -> Callable:
    """In place of Inductor's kernels: the graph on hollow tensors, at the price of the kernels that it has planned."""
    plain = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    symbols = {index: x.node.expr for index, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
    plans = []

    def note(nodes: list) -> list:
        plans.append((V.graph, list(filter(_is_planned_kernel, nodes))))
        raise PlannedError

    try:
        with torch._inductor.config.patch(cpu_backend="triton", _post_fusion_custom_pass=note):
            compile_fx.compile_fx_inner(graph, inputs, **options)
    except torch._inductor.exc.InductorError as error:
        if not isinstance(error.inner_exception, PlannedError):
            raise
    ((lowered, nodes),) = plans

    @cache
    def moved(*values: int) -> int:
        given = dict(zip(symbols.values(), map(sympy.Integer, values), strict=True))
        hint = lowered.sizevars.optimization_hint
        sized = shadow(lowered.sizevars, optimization_hint=lambda x, **_: hint(sympy.sympify(x).xreplace(given)))
        with V.set_graph_handler(lowered), sized:
            return sum(x.get_read_write_buffers_sizes_impl(include_reads=True, include_writes=True) for x in nodes)

    def run(args: list) -> object:
        with shadow(counter, is_planned=True, launch=FUSED_LAUNCH):
            counter.add_bytes(moved(*(args[index] for index in symbols)), len(nodes))
            return plain(*args)

    run._boxed_call = True
    return run


def planning(counter: Counter, function: Callable, options: dict | None = None, **arguments) -> Callable:
    def backend(graph: torch.fx.GraphModule, inputs: list) -> Callable:
        settings = compiling.NO_TIMING | (options or {}) | {"fx_graph_cache": False}
        with torch._inductor.config.patch(settings), torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(graph, inputs, inner_compile=partial(_planned, counter))

    return torch.compile(function, backend=backend, **arguments)


@contextmanager
def as_on_a_gpu(counter: Counter) -> Iterator[None]:
    """The code takes an accelerator's branches, and Triton's kernels are priced in place of running."""

    def attend(query: Tensor, *_: object) -> Tensor:
        counter.add("attention", DECODING_ATTENTION, kernels=2)
        return torch.empty_like(query)

    def launch(kernel: devices.Launch) -> None:
        counter.add_bytes(bytes_of(list({id(x): x for x in kernel.arguments}.values())))

    changes = [
        (compiling, "repeatable_compile", partial(planning, counter)),
        (paged_kernel, "attend", attend),
        (devices.Launch, "__call__", launch),
        (tiles, "kernel_fault", lambda *_: None),
        (matmul, "has_wide_mm", lambda *_: True),
        (matmul, "suits_onednn", lambda _: False),
        (layouts, "CPU_PASS_TOKENS", layouts.PASS_TOKENS),
        (mixing, "CPU_CALL_TOKENS", mixing.CALL_TOKENS),
        (mixers, "KEEPING_DEVICES", ()),
        (prefill, "AMPLE_ON_CPU", 1 << 30),
        (projections, "STACKING_DEVICES", ("cpu",)),
        (shared, "ON_CPU", shared.ON_ACCELERATOR),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        stack.enter_context(counter)
        yield
