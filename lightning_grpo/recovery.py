"""Repeats work that ran out of memory or overflowed, for as long as a remedy can change something."""

import gc
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from lightning_grpo.errors import NonFiniteError, is_out_of_memory
from lightning_grpo.memory.meter import empty_cache

T = TypeVar("T")

_SETTINGS = {
    "generation": "the rollout's max_batch_size or cache_tokens, memory.prefill_tokens or VisionChunking's max_pixels",
    "log-probs": "micro_batch_tokens or memory.head_tile",
    "update": "micro_batch_tokens, or set memory.gradient_checkpointing or memory.mlp_slice_tokens",
    "start-up": "the model's size, with LoRA, 4-bit weights or FSDP2",
}
FP16_ADVICE = (
    "The likely cause is an overflow in fp16. Use precision='bf16-mixed', or add the DtypeAlignment callback, which "
    "runs the blocks that overflow in float32."
)


class Remedy(Protocol):
    """Each method gets the phase that failed, and returns whether it has changed something."""

    def on_out_of_memory(self, phase: str) -> bool: ...

    def on_overflow(self, phase: str) -> bool: ...


@dataclass(frozen=True)
class Recovery:
    remedies: Sequence[Remedy]
    fp16: bool
    sharded: bool  # a rank under FSDP2 cannot repeat a collective alone

    def widen(self, phase: str) -> bool:
        """After an overflow. Returns whether a part of the model has moved to float32."""
        return any(remedy.on_overflow(phase) for remedy in self.remedies)

    def likely_cause(self) -> str:
        return FP16_ADVICE if self.fp16 else "The likely cause is too high a learning rate, or broken weights."

    def attempt(self, phase: str, work: Callable[[], T]) -> T:
        """`work` must be safe to run again from its start."""
        while True:
            try:
                return work()
            except NonFiniteError as error:
                if not self.widen(phase):
                    raise NonFiniteError(f"{error} {self.likely_cause()}") from error
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                if self.sharded or not any(remedy.on_out_of_memory(phase) for remedy in self.remedies):
                    advice = f"Lower {_SETTINGS[phase]}. The MemoryAutotune callback does that while it can."
                    raise torch.OutOfMemoryError(f"Out of memory in {phase}. {advice} Torch said: {error}") from error
            gc.collect()
            empty_cache()
