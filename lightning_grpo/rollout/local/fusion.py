"""Compiles a model's layers for decoding, which fuses the norms, rotations and activations between their matmuls."""

import time
from typing import Any

from torch import nn

from lightning_grpo.ops.compiling import CompiledModules, tensors_in


class FusedLayers(CompiledModules):
    """Layers of one kind share a graph, for any number of rows above one."""

    user = "Decoding"
    seconds = 0.0  # in the calls of the first pass, which is nearly all compiling

    def run_compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from torch._dynamo import maybe_mark_dynamic

        tensors = tensors_in(args, kwargs)
        for tensor in tensors:
            if len(tensor) == len(tensors[0]):
                maybe_mark_dynamic(tensor, 0)
        start = time.perf_counter()
        output = super().run_compiled(module, args, kwargs)
        if not self.passes:
            self.seconds += time.perf_counter() - start
        return output
