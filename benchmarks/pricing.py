"""The kernels and bytes of the real decoding step, found without a GPU.

The step runs on one layer of the model's real width, in bf16 with an adapter. Eager operations are counted as torch
dispatches them. A compiled layer is counted from Inductor's own plan for Triton kernels, before any is generated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import lightning as L
import torch
import transformers
from measure import QUIET, is_kernel
from torch._inductor import compile_fx, ir
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.ops import compiling, paged_kernel
from lightning_grpo.ops.float32_logits import Float32Logits
from lightning_grpo.rollout import Request
from lightning_grpo.rollout.local import fusion, shared, weights
from lightning_grpo.rollout.local.speedups import FUSED, KERNEL
from lightning_grpo.rollout.local.step import DecodingStep

GATHERS = ("embedding", "gather", "index_select", "searchsorted")  # these read little of their large operand
VOCABULARY = 1009  # stands in for the real one, and is the size of nothing else
ATTENTION_KERNELS = 2
LONG = Sampling(max_new_tokens=1024)


@dataclass
class Price:
    kernels: int = 0
    bytes: float = 0.0

    def add(self, moved: float, kernels: int = 1) -> None:
        self.kernels += kernels
        self.bytes += moved


@dataclass
class StepPrice:
    """All but the stored keys, which depend on the rows' lengths."""

    layer: Price
    rest: Price


class Dispatched(TorchDispatchMode):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.scale = vocabulary / VOCABULARY
        self.price = StepPrice(Price(), Price())
        self.in_layer = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if is_kernel(func) and not (isinstance(result, torch.Tensor) and result.numel() == 0):
            touched = (result, result) if func.overloadpacket.__name__ in GATHERS else (args, result)
            tensors = [x for x in tree_leaves(touched) if isinstance(x, torch.Tensor)]
            moved = sum(x.nbytes * (self.scale if VOCABULARY in x.shape else 1) for x in tensors)
            (self.price.layer if self.in_layer else self.price.rest).add(moved)
        return result


class PlannedError(Exception):
    """Stops Inductor once it has fused."""


def is_planned_kernel(node) -> bool:
    return not isinstance(node, NopKernelSchedulerNode) and not isinstance(node.node, ir.MultiOutput)


def plan(compile: Callable, note: Callable[[list], None]) -> None:
    """Runs Inductor as for a GPU, and gives `note` the nodes that it has fused."""

    def note_and_stop(nodes: list) -> list:
        note(nodes)
        raise PlannedError

    options = {"cpu_backend": "triton", "_post_fusion_custom_pass": note_and_stop, "fx_graph_cache": False}
    try:
        with torch._inductor.config.patch(options | compiling.NO_TIMING | compiling.LAYER_OPTIONS):
            compile()
    except torch._inductor.exc.InductorError as error:
        if not isinstance(error.inner_exception, PlannedError):
            raise


def planning_backend(price: Price) -> Callable:
    def note(nodes: list) -> None:
        for node in filter(is_planned_kernel, nodes):
            attends = "decoding_attention" in str(getattr(node.node, "op_overload", ""))
            price.add(node.get_read_write_buffers_sizes(), ATTENTION_KERNELS if attends else 1)

    def backend(graph: torch.fx.GraphModule, inputs: list) -> Callable:
        plan(partial(compile_fx.compile_fx, graph, inputs), note)
        return graph.forward

    return backend


def engine_of(shape: dict, **settings) -> GRPOModule:
    """The default engine on random weights, as a Trainer has set it up, at an accelerator's pace."""
    from tiny_vlms import word_tokenizer

    shared.ON_CPU = shared.ON_ACCELERATOR
    torch.manual_seed(0)
    model, words = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape)).bfloat16(), word_tokenizer()
    words.eos_token = None
    options = dict(rewards=[lambda completion: 0.0], lora={"r": 16}, processor=words, sampling=Sampling(1, 1))
    module = GRPOModule(model, **options, **settings)
    data = PromptDataModule(val=[{"prompt": "w5 w6"}], chat=False)
    L.Trainer(accelerator="cpu", precision="bf16-mixed", **QUIET).validate(module, data, verbose=False)
    return module


def step_prices(shape: dict, row_counts: tuple[int, ...], copies: bool) -> dict[tuple[int, bool], StepPrice]:
    """By rows, and by whether the layers are fused. `copies` says that there is room to copy the weights."""
    weights.STACKING_DEVICES = ("cpu",)
    # A CPU widens the head's weight in slices. A product and a cast are a little more than CUDA's one kernel.
    Float32Logits._linear = staticmethod(torch.nn.functional.linear)
    module = engine_of(shape | {"num_hidden_layers": 1, "vocab_size": VOCABULARY})
    engine, network, prices = module.rollout, module.policy.network, {}
    network.resize(network.sizes.pinned(copy_weights=copies))
    engine.generate([Request(module.groups[0].prompt, [0], 1)], LONG)  # which checks the copies
    engine.speedups.active += [KERNEL, FUSED]
    (layer,) = network.layers
    run_step = DecodingStep.__call__

    def attend(query: torch.Tensor, *_: object) -> torch.Tensor:
        return torch.empty_like(query)

    def priced(step: DecodingStep) -> None:
        counter, fused = Dispatched(shape["vocab_size"]), Price()
        hooks = (
            layer.register_forward_pre_hook(lambda *_: setattr(counter, "in_layer", True)),
            layer.register_forward_hook(lambda *_: setattr(counter, "in_layer", False)),
        )
        with counter:
            run_step(step, fused=False)
        for hook in hooks:
            hook.remove()
        counter.price.layer.kernels += ATTENTION_KERNELS
        planned = torch.compile(compiling.own_forward, backend=planning_backend(fused), fullgraph=True)
        step.parts.fused._compiled[type(layer)] = planned
        run_step(step)
        assert step.parts.fused.failure is None, step.parts.fused.failure
        prices[step.rows, False], prices[step.rows, True] = counter.price, StepPrice(fused, counter.price.rest)
        step.drawn.zero_()

    for rows in row_counts:
        torch.compiler.reset()
        engine.rest()
        engine.speedups.fused = fusion.FusedLayers(network.layers)
        network.resize(network.sizes.pinned(generation_batch=rows))
        with patch.object(DecodingStep, "__call__", priced), patch.object(paged_kernel, "attend", attend):
            engine.generate([Request(module.groups[0].prompt, list(range(rows)), 2)], LONG)
    return prices
