"""Compiles a model's layers for decoding, which fuses the norms, rotations and activations between their matmuls."""

import time
import types
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_grpo.log import log
from lightning_grpo.ops.compiling import repeatable_compile
from lightning_grpo.ops.shadow import shadow

FUSED_DEVICES = ("cuda",)
OPTIONS = {"force_pointwise_cat": True}  # so that a rotation's two halves need no kernel of their own


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class FusedLayers:
    """Layers of one kind share a graph, for any number of rows above one."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.failure: str | None = None
        self.seconds = 0.0  # in the calls of the first pass, which is nearly all compiling
        self._passes = 0
        # The compiler keeps its graphs by code object, and only a few. A copy of the code gives this model its own.
        own = types.FunctionType(_forward.__code__.replace(), globals())
        self._compiled = repeatable_compile(own, OPTIONS, fullgraph=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles the module to spawn ranks. The graphs stay behind."""
        return FusedLayers, (self.modules,)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules:
                if self.failure is None and "forward" not in vars(module):
                    stack.enter_context(shadow(module, forward=partial(self._call, module)))
            yield
        self._passes += 1

    def _call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo import maybe_mark_dynamic
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        if self.failure is not None:
            return _forward(module, args, kwargs)
        # Gemma 4 hands on borrowed keys in a UserDict, which torch takes for a leaf.
        inputs = [dict(x) if isinstance(x, Mapping) else x for x in (*args, *kwargs.values())]
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim]
        for tensor in tensors:
            if len(tensor) == len(tensors[0]):
                maybe_mark_dynamic(tensor, 0)
        start = time.perf_counter()
        try:
            output = self._compiled(module, args, kwargs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # raised before anything has run
            self.failure = f"they do not compile: {str(error).strip().splitlines()[0][:120]}"
            if self._passes:
                log.warning("Decoding goes on with unfused layers, and is slower: %s.", self.failure)
            return _forward(module, args, kwargs)
        if not self._passes:
            self.seconds += time.perf_counter() - start
        return output
