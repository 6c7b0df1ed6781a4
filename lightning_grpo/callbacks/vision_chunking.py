"""Bounds the vision tower's memory."""

from typing import Any

import lightning as L

from lightning_grpo.errors import require_counts

DEFAULT_PIXELS = 1024 * 1024


class VisionChunking(L.Callback):
    """Sends a prompt's images through the tower in chunks, forward and backward.

    Args:
        max_pixels: In one chunk, counted after the processor has resized them. A larger image goes alone. By default
            1024 × 1024, or what `MemoryAutotune` finds.
    """

    def __init__(self, max_pixels: int | None = None) -> None:
        require_counts(max_pixels=max_pixels)
        self.max_pixels = max_pixels

    def setup(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        sizes = pl_module.sizes
        sizes.pin(vision_pixels=self.max_pixels)
        sizes.suggest(vision_pixels=sizes.vision_pixels or DEFAULT_PIXELS)
