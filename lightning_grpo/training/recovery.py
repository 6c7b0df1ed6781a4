"""Repeats work that ran out of memory or overflowed, for as long as a callback can change something."""

import gc
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from lightning_grpo.errors import NonFiniteError, is_out_of_memory

T = TypeVar("T")

# Gets the phase that failed, and says whether it changed anything.
Remedy = Callable[[str], bool]

_SETTINGS = {
    "generation": "the rollout's max_batch_size, memory.prefill_tokens or VisionChunking's max_pixels",
    "scoring": "micro_batch_tokens or memory.head_tile",
    "update": "micro_batch_tokens, or set memory.gradient_checkpointing or memory.mlp_slice_tokens",
    "start-up": "the model's size, with LoRA, 4-bit weights or FSDP2",
}
FP16_ADVICE = (
    "The likely cause is an overflow in fp16. Use precision='bf16-mixed', or add the DtypeAlignment callback, which "
    "runs the blocks that overflow in float32."
)


class Recovery:
    def __init__(self) -> None:
        self.for_memory: list[Remedy] = []
        self.for_overflow: list[Remedy] = []
        self.fp16 = False
        self.sharded = False  # a rank under FSDP2 cannot repeat a collective alone

    def likely_cause(self) -> str:
        return FP16_ADVICE if self.fp16 else "The likely cause is too high a learning rate, or broken weights."

    def attempt(self, phase: str, work: Callable[[], T]) -> T:
        """`work` must be safe to run again from its start."""
        while True:
            try:
                return work()
            except NonFiniteError as error:
                if not any(remedy(phase) for remedy in self.for_overflow):
                    raise NonFiniteError(f"{error} {self.likely_cause()}") from error
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                if self.sharded or not any(remedy(phase) for remedy in self.for_memory):
                    tuner = "" if self.for_memory else " The MemoryAutotune callback does that by itself."
                    message = f"Out of memory in {phase}. Lower {_SETTINGS[phase]}.{tuner}"
                    raise torch.OutOfMemoryError(f"{message} The allocator said: {error}") from error
            gc.collect()
            if torch.accelerator.is_available():
                torch.accelerator.empty_cache()
