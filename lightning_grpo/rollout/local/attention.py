"""A decoding step's layers, in which each row has a few new tokens: fused, and attending by Triton or plainly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_grpo.model.attention import ROUTED
from lightning_grpo.ops import paged_attention
from lightning_grpo.ops.compiling import CompiledModules, tensors_in
from lightning_grpo.ops.packed_attention import MaskRule
from lightning_grpo.ops.paged_attention import Reading
from lightning_grpo.ops.shadow import assigned, entered, shadow
from lightning_grpo.rollout.local.cache import Cache, Layer
from lightning_grpo.rollout.local.scheduler import Slot

DECODING = "lightning_grpo_decoding"

# Takes a layer's query, key and value as [rows, heads, 1, size], and any sinks. Returns [rows, 1, heads, size].
RowAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_current: ContextVar[RowAttention] = ContextVar("lightning_grpo_decoding")


class FusedLayers(CompiledModules):
    """Compiled, which fuses the work between their matmuls. Those of one kind share a graph, for two rows or more."""

    user = "Decoding"

    def run_compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from torch._dynamo import maybe_mark_dynamic

        tensors = tensors_in(args, kwargs)
        for tensor in tensors:
            if len(tensor) == len(tensors[0]):
                maybe_mark_dynamic(tensor, 0)
        return super().run_compiled(module, args, kwargs)


@contextmanager
def by_rows(attention: RowAttention, configs: list[Any], fused: FusedLayers | None) -> Iterator[None]:
    """Around a forward pass in which each row has one token. The model reads its attention's name from `configs`."""
    named = entered(shadow(config, _attn_implementation_internal=DECODING) for config in configs)
    with named, assigned(_current, attention), nullcontext() if fused is None else fused.in_place():
        yield


def never_called(*_: Any) -> Tensor:
    """The masks of a routed pass each carry a handler. Within `by_rows`, a layer asks the `RowAttention` instead."""
    raise AssertionError("a layer did not take the decoding step's attention")


class StepAttention(ABC):
    """For one forward pass. It knows a layer by its turn, so that one compiled graph can serve them all."""

    def __init__(self, cache: Cache, tables: list[list[Tensor]], lengths: Tensor, offsets: Tensor) -> None:
        self.cache = cache
        self.tables = tables  # for each pool, what `describe` gave
        self.lengths = lengths  # [rows]: the tokens that have keys, which is the index of the first new one
        self.offsets = offsets  # of a row's new tokens from there
        self._layers = iter(cache.layers)

    @staticmethod
    @abstractmethod
    def describe(cache: Cache, pool: int, slots: list[Slot], rows: int, width: int) -> list[np.ndarray]:
        """On the host: where these slots' keys are in a pool, until the scheduler's next turn."""

    @abstractmethod
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Stores the new keys and values. Inputs and the result are [new tokens, heads, size]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        layer = next(self._layers)
        with torch.autocast(query.device.type, enabled=False):
            return self.attend(layer, query[:, :, 0], key[:, :, 0], value[:, :, 0], sinks)[:, None]


class KernelAttention(StepAttention):
    @staticmethod
    def describe(cache: Cache, pool: int, slots: list[Slot], rows: int, width: int) -> list[np.ndarray]:
        """A guess past a row's limit finds no page, and so is stored in the one that nothing reads."""
        pages = cache.scheduler.longest + cache.scheduler.pages_for(width - 1)
        table = np.zeros((rows, paged_attention.power_of_two(pages)), np.int32)
        for slot in slots:
            table[slot.index, : len(slot.tables[pool])] = slot.tables[pool]
        return [table]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        from lightning_grpo.ops import paged_kernel  # Triton is not everywhere

        keys, values = self.cache.stores[layer.store]
        (table,) = self.tables[layer.pool]
        options = paged_kernel.Options(layer.scale, layer.rule.window, layer.softcap, layer.writes)
        return paged_kernel.attend(query, key, value, keys, values, table, self.lengths, sinks, options)


class PlainAttention(StepAttention):
    """Takes each new token for a row of its own, which shares its pages with the row's other new tokens."""

    def __init__(self, cache: Cache, tables: list[list[Tensor]], lengths: Tensor, offsets: Tensor) -> None:
        super().__init__(cache, tables, (lengths[:, None] + offsets).flatten(), offsets)
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # by pool
        self._readings: dict[tuple[int, MaskRule, int, int], Reading] = {}

    @staticmethod
    def describe(cache: Cache, pool: int, slots: list[Slot], rows: int, width: int) -> list[np.ndarray]:
        """For each row the pages that it is about to write, after the index of the first. Then the tiles."""
        scheduler = cache.scheduler
        upcoming = np.zeros((rows, 2 + scheduler.pages_for(scheduler.limits.reach + width - 1)), np.int64)
        for slot in slots:
            first = (slot.sequence.length - 1) // cache.page_size
            pages = slot.tables[pool][first:]
            upcoming[slot.index, : 1 + len(pages)] = first, *pages
        tables = {slot.index * width + offset: slot.tables[pool] for slot in slots for offset in range(width)}
        return [upcoming.repeat(width, 0), *paged_attention.plan(tables, rows * width, fixed_shapes=cache.stays_put)]

    def _place(self, pool: int) -> tuple[Tensor, Tensor]:
        """The page of each row's new token, and its place there."""
        if pool not in self._places:
            upcoming = self.tables[pool][0]
            size = self.cache.page_size
            column = 1 + self.lengths // size - upcoming[:, 0]
            self._places[pool] = upcoming.gather(1, column[:, None])[:, 0], self.lengths % size
        return self._places[pool]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        keys, values = self.cache.stores[layer.store]
        if layer.writes:
            pages, offsets = self._place(layer.pool)
            keys[pages, :, :, offsets] = key
            values[pages, :, offsets] = value
        if (kind := (layer.pool, layer.rule, layer.heads, layer.query_heads)) not in self._readings:
            shape = layer.heads, layer.query_heads, self.cache.page_size
            self._readings[kind] = Reading(self.tables[layer.pool][1:], layer.rule, self.lengths, *shape)
        return paged_attention.attend(query, keys, values, self._readings[kind], layer.scale, layer.softcap, sinks)


@torch.library.custom_op("lightning_grpo::decoding_attention", mutates_args=())
def _opaque(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """What a compiled layer calls. The compiler sees nothing of the cache, which nothing else in the layer reads."""
    return _current.get()(query, key, value, sinks).contiguous()


@_opaque.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    return value.new_empty(query.shape[0], 1, query.shape[1], value.shape[3])


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    # Rotary embeddings may have widened the queries and keys.
    inputs = query.to(value.dtype), key.to(value.dtype), value, options.get("s_aux")
    return _opaque(*inputs) if torch.compiler.is_compiling() else _current.get()(*inputs), None


AttentionInterface.register(DECODING, _attend)
AttentionMaskInterface.register(DECODING, AttentionMaskInterface()[ROUTED])
