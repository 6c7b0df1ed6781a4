"""The kernels of the real update, found without a GPU: one layer forward and backward, and the head.

Both have the model's real width, in bf16 with an adapter. Eager operations are counted as torch dispatches them, on
tensors without data. Compiled ones are counted from Inductor's own plan for Triton kernels. Attention is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from unittest.mock import patch

import sympy
import torch
import transformers
from measure import is_kernel
from peft import LoraConfig, get_peft_model
from pricing import PlannedError, is_planned_kernel, plan
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workloads import BYTES_A_SECOND, FLOPS_A_SECOND, KERNEL_SECONDS

from lightning_grpo.model.dtypes import Precision, settle_dtypes
from lightning_grpo.model.fusion import FusedUpdate
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import probe_run
from lightning_grpo.ops import compiling, matmul, tiles, varlen_attention
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.fusion_check import PROBE
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.settings import Sizes

TOKENS = 8192
RANK = 16
TILE = (4096, 8192)  # what an accelerator gets where there is room
BF16 = torch.bfloat16


@dataclass
class Cost:
    """Seconds by kind of kernel. A matmul takes the longer of its arithmetic and its bytes."""

    matmuls: float = 0.0
    adapter: float = 0.0
    element_wise: float = 0.0
    kernels: int = 0
    saved: int = 0  # bytes of activations, for the backward pass

    @property
    def seconds(self) -> float:
        return self.matmuls + self.adapter + self.element_wise

    def add(self, moved: float) -> None:
        self.kernels += 1
        self.element_wise += KERNEL_SECONDS + moved / BYTES_A_SECOND

    def add_matmul(self, left: list[int], right: list[int], accumulates: bool = False) -> None:
        """Of these shapes, in bf16. One that accumulates also reads its output."""
        rows, inner = left
        columns = right[1]
        moved = BF16.itemsize * (rows * inner + inner * columns + rows * columns * (1 + accumulates))
        seconds = KERNEL_SECONDS + max(moved / BYTES_A_SECOND, 2 * rows * inner * columns / FLOPS_A_SECOND)
        self.kernels += 1
        if RANK in (rows, inner, columns):
            self.adapter += seconds
        else:
            self.matmuls += seconds


class Dispatched(TorchDispatchMode):
    def __init__(self, cost: Cost) -> None:
        super().__init__()
        self.cost = cost
        self.paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if self.paused or not is_kernel(func) or func.namespace == "prim":
            return result
        if name in ("mm", "addmm_"):
            left, right = [x.shape for x in args if isinstance(x, torch.Tensor)][-2:]
            self.cost.add_matmul(left, right, accumulates=name == "addmm_")
        else:
            touched = (result, result) if name == "index" else (args, result)
            self.cost.add(sum(x.nbytes for x in tree_leaves(touched) if isinstance(x, torch.Tensor)))
        return result


@dataclass
class Planner:
    """A back end that prices the forward and the backward graph, and runs neither."""

    tokens: int | None = None  # the value of the one size that varies; by default, what the compiler saw
    cost: Cost = field(default_factory=Cost)

    def size(self, size: sympy.Expr | int, fallback: int | None = None) -> int:
        size = sympy.sympify(size)
        return int(size.subs(dict.fromkeys(size.free_symbols, self.tokens)))

    def note(self, nodes: list) -> None:
        sizes = V.graph.sizevars
        with shadow(sizes, optimization_hint=self.size if self.tokens else sizes.optimization_hint):
            for node in filter(is_planned_kernel, nodes):
                self.note_kernel(node)

    def note_kernel(self, node) -> None:
        name = str(getattr(node.node, "op_overload", "")) if node.is_extern() else ""
        if "pack_attention" in name:
            return
        if not name:
            self.cost.add(node.get_read_write_buffers_sizes_impl(include_reads=True, include_writes=True))
            return
        shapes = [[self.size(size) for size in x.get_size()] for x in node.node.inputs]
        if "sum_of_products" in name:
            self.cost.add_matmul(*shapes[:2])
            self.cost.add_matmul(*shapes[2:], accumulates=True)
        else:
            assert name.startswith("aten.mm."), f"{name} has no price"
            self.cost.add_matmul(*shapes)

    def note_saved(self, backward: torch.fx.GraphModule) -> None:
        saved = [x.meta["val"] for x in backward.graph.find_nodes(op="placeholder") if "tangents" not in x.name]
        storages = {id(x.untyped_storage()): x.untyped_storage() for x in saved if isinstance(x, torch.Tensor)}
        sizes = [storage.nbytes() for storage in storages.values()]
        self.cost.saved = sum(self.size(size.node.expr) for size in sizes if isinstance(size, torch.SymInt))

    def __call__(self, graph: torch.fx.GraphModule, inputs: list) -> Callable:
        def stop(*_: object) -> None:
            raise PlannedError

        def one_graph(graph: torch.fx.GraphModule, inputs: list, **options) -> Callable:
            if options.get("is_backward"):
                self.note_saved(graph)
            plan(partial(compile_fx.compile_fx_inner, graph, inputs, **options), self.note)
            return stop

        stop._boxed_call = True
        with torch._inductor.config.patch(compiling.NO_TIMING | compiling.LAYER_OPTIONS | {"fx_graph_cache": False}):
            return compile_fx.compile_fx(graph, inputs, inner_compile=one_graph)


def network_of(shape: dict) -> Network:
    config = transformers.Qwen3Config(**shape | {"num_hidden_layers": 1, "vocab_size": 160})
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(config).bfloat16()
    model = get_peft_model(model.to_empty(device="cpu"), LoraConfig(r=RANK, target_modules="all-linear"))
    settle_dtypes(model, Precision(BF16))
    return Network(model, Sizes(), BF16, router_loss=False)


@contextmanager
def layer_call(network: Network, tokens: int) -> Iterator[Callable]:
    """The layer as the update runs it, with the arguments that it gets for a pack. It takes the hidden states."""
    (layer,) = network.layers
    layout = SharedLayout(varlen=True)
    calls = []

    def note(states: torch.Tensor, **kwargs) -> torch.Tensor:
        calls.append(kwargs)
        return states

    with network.running(layout.attention, fuse=True):
        with torch.no_grad(), shadow(layer, forward=note):
            layout.run(network, [probe_run(network, tokens - 1, 1)])
        yield partial(layer, **calls[0])


def _states(shape: dict, tokens: int) -> torch.Tensor:
    return torch.empty(1, tokens, shape["hidden_size"], dtype=BF16, requires_grad=True)


def unfused_layer(shape: dict) -> Cost:
    network = network_of(shape)
    cost = Cost()
    storages = {}

    def save(tensor: torch.Tensor) -> torch.Tensor:
        if TOKENS in tensor.shape:
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    def attend(_, query: torch.Tensor, *__: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return query.new_empty(query.shape), query.new_empty(query.shape[1::-1], dtype=torch.float32)

    def attend_backward(_, gradient: torch.Tensor, *saved: torch.Tensor) -> list[torch.Tensor]:
        return [x.new_empty(x.shape) for x in saved[:3]]

    with (
        patch.multiple(varlen_attention.Flash, forward=attend, backward=attend_backward),
        layer_call(network, TOKENS) as layer,
        FakeTensorMode(allow_non_fake_inputs=True),
        Dispatched(cost),
    ):
        states = _states(shape, TOKENS)
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            output = layer(states)
        weights = [weight for weight in network.base.parameters() if weight.requires_grad]
        with torch.autocast("cpu", enabled=False):
            torch.autograd.grad(output, [states, *weights], torch.empty_like(output))
    cost.saved = sum(storage.nbytes() for storage in storages.values())
    return cost


def fused_layer(shape: dict) -> Cost:
    """It is compiled for the pack of the start-up check, as in a run, and priced for a longer one."""
    network = network_of(shape)
    planner = Planner(TOKENS)
    with patch.object(compiling, "repeatable_compile", lambda f, _, **rest: torch.compile(f, backend=planner, **rest)):
        network.use_fusion(FusedUpdate(network.layers))
    with layer_call(network, sum(PROBE)) as layer, suppress(PlannedError):
        layer(_states(shape, sum(PROBE)))
    assert network.fused_layers.failure is None, network.fused_layers.failure
    return planner.cost


def head(shape: dict) -> Cost:
    """Frozen, with the entropy, forward and backward. The work on a tile is compiled, as it is on a GPU."""
    planner = Planner()
    running = tuple(torch.zeros(TILE[0]) for _ in range(5))
    inputs = torch.empty(TILE), torch.zeros(TILE[0], dtype=torch.long), running
    with torch.no_grad(), suppress(PlannedError):
        torch.compile(tiles._fold, backend=planner, dynamic=True)(*inputs, tiles.Transform(), True, BF16)
    cost = Cost()
    counter = Dispatched(cost)

    def fold(x: torch.Tensor, *rest):
        cost.kernels += planner.cost.kernels
        cost.element_wise += planner.cost.element_wise * x.numel() / prod(TILE)
        with shadow(counter, paused=True):
            return tiles._fold(x, *rest)

    as_on_cuda = patch.object(matmul, "has_wide_mm", lambda *_: True)
    with FakeTensorMode(), patch.object(tiles, "_COMPILED_FOLD", fold), as_on_cuda:
        states = _states(shape, TOKENS)[0]
        weight = torch.empty(shape["vocab_size"], shape["hidden_size"], dtype=BF16)
        targets = torch.zeros(TOKENS, dtype=torch.long)
        with counter:
            scores = tiles.token_logprobs(states, weight, targets, entropy=True, tile=TILE, compile=True)
            torch.autograd.grad(scores.logprobs.sum(), states)
    return cost


def update_prices(shape: dict) -> dict[str, Cost]:
    """For `TOKENS` tokens."""
    return {"layer, unfused": unfused_layer(shape), "layer, fused": fused_layer(shape), "head": head(shape)}
