"""Float32 where half precision is not enough."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from lightning_grpo.log import log
from lightning_grpo.model.dtypes import in_float32
from lightning_grpo.model.savings import wrapped
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.policy.policy import Policy


class DtypeAlignment(GRPOCallback):
    """Under fp16, finds the blocks that overflow and runs them in float32. It can also keep the head in float32.

    The module itself keeps trainable weights and rotary frequencies in float32, and casts the inputs that meet them.

    Args:
        float32_head: Compute the head's matmuls in float32, under any precision.
    """

    def __init__(self, float32_head: bool = False) -> None:
        self.float32_head = float32_head
        self.in_float32: list[str] = []  # the names of the blocks that overflowed
        self._blocks: dict[str, nn.Module] = {}
        self._peaks: dict[str, Tensor] = {}  # in the order in which the blocks run
        self._undo = ExitStack()

    def before_checks(self, policy: Policy) -> None:
        network = policy.network
        if network.autocast != torch.float16:
            return
        children = {child for layer in network.layers for child in layer.children()}
        self._blocks = {name: block for name, block in network.base.named_modules() if block in children}
        for name, block in self._blocks.items():
            self._undo.enter_context(block.register_forward_hook(partial(self._watch, name)))
            if name in self.in_float32:
                self._widen(block)

    def _watch(self, name: str, block: nn.Module, args: Any, output: Any) -> None:
        """Keeps each block's largest output on the device. It is read only after something was not finite."""
        value = output[0] if isinstance(output, tuple) else output
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            peak = torch.linalg.vector_norm(value.detach(), math.inf, dtype=torch.float32)
            held = self._peaks.setdefault(name, peak)
            torch.maximum(held, peak, out=held)  # in place, so that a graph's replay does it too

    def _widen(self, block: nn.Module) -> None:
        self._undo.enter_context(wrapped([block], in_float32))
        for module in block.modules():
            if "compute_dtype" in vars(module):  # a 4-bit layer would narrow its input again
                self._undo.enter_context(shadow(module, compute_dtype=torch.float32, compute_type_is_set=True))

    def on_overflow(self, phase: str) -> bool:
        peaks = {name: float(peak) for name, peak in self._peaks.items()}
        self._peaks = {}
        names = list(peaks)
        broken = [name for name, peak in peaks.items() if not math.isfinite(peak)]
        if not broken:
            return False
        # All that follows an overflow is spoilt too. If the first is wide already, the sum before it overflowed.
        first = names.index(broken[0])
        suspects = [name for name in reversed(names[max(0, first - 2) : first + 1]) if name not in self.in_float32][:1]
        if suspects and phase == "update":  # each try would cost a step, so the later layers' twins go at once
            kind = suspects[0].rpartition(".")[2]
            suspects += [name for name in broken[1:] if name.endswith(f".{kind}") and name not in self.in_float32]
        for name in suspects:
            self.in_float32.append(name)
            self._widen(self._blocks[name])
            log.warning("%s overflows in fp16, so it now runs in float32.", name)
        return bool(suspects)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        return {"in_float32": list(self.in_float32)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.in_float32 = list(state_dict["in_float32"])
