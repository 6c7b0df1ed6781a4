"""Bounds the vision tower's memory."""

from lightning_grpo.errors import require_counts
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.settings import Sizes

DEFAULT_PIXELS = 1024 * 1024


class VisionChunking(GRPOCallback):
    """Sends a prompt's images through the tower in chunks, forward and backward.

    Args:
        max_pixels: In one chunk, counted after the processor has resized them. A larger image goes alone. By default
            1024 × 1024, or what `MemoryAutotune` finds.
    """

    def __init__(self, max_pixels: int | None = None) -> None:
        require_counts(max_pixels=max_pixels)
        self.max_pixels = max_pixels

    def first_sizes(self, sizes: Sizes) -> Sizes:
        sizes = sizes.pinned(vision_pixels=self.max_pixels)
        return sizes.suggested(vision_pixels=sizes.vision_pixels or DEFAULT_PIXELS)
