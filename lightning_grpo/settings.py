"""Settings that change time and memory, never the gradient."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from lightning_grpo.errors import require, require_choice, require_count, require_counts, require_flag


@dataclass(frozen=True)
class Memory:
    """Ways to save memory. `MemoryAutotune` chooses those left at None.

    Args:
        gradient_checkpointing: Recompute each layer in the backward pass.
        offload_activations: Keep saved activations in host memory. Turns checkpointing on.
        mlp_slice_tokens: Run each MLP on this many tokens at a time.
        prefill_tokens: Read a prompt this many tokens at a time in generation.
        head_tile: Tokens and vocabulary entries in one tile of logits.
    """

    gradient_checkpointing: bool | None = None
    offload_activations: bool | None = None
    mlp_slice_tokens: int | None = None
    prefill_tokens: int | None = None
    head_tile: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require_counts(mlp_slice_tokens=self.mlp_slice_tokens, prefill_tokens=self.prefill_tokens)
        require_flag("gradient_checkpointing", self.gradient_checkpointing, optional=True)
        require_flag("offload_activations", self.offload_activations, optional=True)
        if self.head_tile is not None:
            is_pair = isinstance(self.head_tile, tuple | list) and len(self.head_tile) == 2
            require(is_pair, f"head_tile={self.head_tile!r} must be two numbers: tokens and vocabulary entries.")
            for side in self.head_tile:
                require_count("head_tile", side)


@dataclass(frozen=True)
class Paths:
    """Which code computes the log-probs. "auto" takes the fastest that passes its start-up check.

    Args:
        layout: "shared" (one packed sequence), "cached" (the prompt through a cache) or "padded" (the prompt repeated).
        head: "fused" (tiles of the weight), "module" (the head called on chunks) or "logits" (the model's own).
        compile_head: Do the work on a tile in one Triton kernel. None means on CUDA only.
        compile_layers: Fuse the layers' work on a pack with torch.compile. None means on CUDA, if the run repays it.
    """

    layout: Literal["auto", "shared", "cached", "padded"] = "auto"
    head: Literal["auto", "fused", "module", "logits"] = "auto"
    compile_head: bool | None = None
    compile_layers: bool | None = None

    def __post_init__(self) -> None:
        require_choice("paths.layout", self.layout, ("auto", "shared", "cached", "padded"))
        require_choice("paths.head", self.head, ("auto", "fused", "module", "logits"))
        require_flag("paths.compile_head", self.compile_head, optional=True)
        require_flag("paths.compile_layers", self.compile_layers, optional=True)


@dataclass(frozen=True)
class Sizes:
    """The sizes in force. In a run, `Sizing` alone changes them."""

    micro_batch_tokens: int = 2048
    head_tile: tuple[int, int] = (1024, 2048)
    generation_batch: int = 64
    cache_tokens: int | None = None  # in the shared decoder's pool; None for no limit
    copy_weights: float = 1.0  # the share of the layers of which generation may keep copies
    keep_graphs: bool = False  # and with them its copies and its cache, from one rollout to the next
    gather_weights: bool = False  # under FSDP2, once a rollout and not once a token
    prefill_tokens: int = 2048
    vision_pixels: int | None = None
    gradient_checkpointing: bool = False
    offload_activations: bool = False
    mlp_slice_tokens: int | None = None
    chosen_by_user: frozenset[str] = frozenset()

    @property
    def recomputes(self) -> bool:
        """Whether layers are checkpointed, which offloading implies."""
        return self.gradient_checkpointing or self.offload_activations

    def pinned(self, **settings: Any) -> Self:
        """With the user's settings; None is no setting."""
        given = {name: value for name, value in settings.items() if value is not None}
        return replace(self, **given, chosen_by_user=self.chosen_by_user.union(given))

    def suggested(self, **settings: Any) -> Self:
        """With these settings wherever the user chose none."""
        return replace(self, **{name: value for name, value in settings.items() if name not in self.chosen_by_user})

    def values(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "chosen_by_user"}
