"""The tensors behind the scheduler's pages and rows: each attention layer's keys, and a hybrid's fixed-size states."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import cache_utils

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model import anatomy
from lightning_grpo.model.cache import DifferentiableCache
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import probe_run
from lightning_grpo.ops.packed_attention import Kernel, MaskRule, Segment, attend
from lightning_grpo.rollout.local.scheduler import Read, Scheduler, Traits

_KNOWN = (
    cache_utils.DynamicLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_FAR = 1 << 17
GROWTH = 1.25


class RecurrentState(DifferentiableCache):
    """A transformers cache with nothing but that state. Keys pass through it, to our attention handlers."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._far = min(_FAR, anatomy.context_length(config) or _FAR) - 1
        self.begun = False

    @classmethod
    def if_needed(cls, config: Any) -> Self | None:
        state = cls(config)
        if not any(isinstance(layer, cache_utils.LinearAttentionLayer) for layer in state.layers):
            return None
        for layer in state.layers:
            if type(layer) not in _KNOWN and any(isinstance(layer, known) for known in _KNOWN):
                raise UnsupportedModelError(f"its {type(layer).__name__} keeps a state that grows")
        return state

    def __bool__(self) -> bool:
        return True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Rows differ in length, so no answer is right. A far one makes a model that needs it fail its check."""
        return self._far if self.begun else 0

    def clone(self) -> Self:
        return self.over(state.clone() for state in self.recurrent_tensors())


@dataclass(frozen=True)
class Layer:
    """One call of attention in a forward pass."""

    store: int  # which keys and values it reads
    writes: bool  # false where it borrows an earlier layer's
    rule: MaskRule
    slides: bool  # its mask is causal, with at most a sliding window
    scale: float
    softcap: float | None
    has_sinks: bool
    query_heads: int
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    pool: int = 0

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


@dataclass(frozen=True)
class Attention:
    """A model's attention layers, in the order in which they run."""

    layers: list[Layer]
    traits: Traits

    @classmethod
    def of(cls, network: Network) -> "Attention":
        """Found by a forward pass, which needs `network.running(ROUTED)` around it."""
        layers: list[Layer] = []
        stores = WeakIdKeyDictionary()

        def note(kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            borrows = key in stores and stores.get(value) == stores[key]
            if not borrows:
                stores[key] = stores[value] = sum(layer.writes for layer in layers)
            layer = Layer(
                store=stores[key],
                writes=not borrows,
                rule=rule,
                slides=rule.slides(query.device),
                scale=kernel.options.get("scaling") or query.shape[3] ** -0.5,
                softcap=kernel.options.get("softcap") if kernel.eager else None,  # SDPA ignores it
                has_sinks=kernel.options.get("s_aux") is not None,
                query_heads=query.shape[1],
                heads=key.shape[1],
                key_size=key.shape[3],
                value_size=value.shape[3],
                dtype=value.dtype,
            )
            layers.append(layer)
            return attend(kernel, rule, query, key.to(value.dtype), value, Segment(0, (query.shape[2],)))

        config = network.base.config
        recurrent = RecurrentState.if_needed(config)
        ids = torch.tensor([probe_run(network, 2, 1)[0].prompt.ids], device=network.device)
        network.states(ids, None, note, recurrent, position_ids=torch.arange(2, device=ids.device)[None])

        def window_of(store: int) -> int | None:
            """Keys are freed only once every layer that reads them has left them behind."""
            windows = [layer.rule.window if layer.slides else None for layer in layers if layer.store == store]
            return None if None in windows else max(filter(None, windows))

        windows = tuple(dict.fromkeys(window_of(layer.store) for layer in layers))
        traits = Traits(windows, recurrent is not None, bool(network.rope.scalings))
        return cls([replace(layer, pool=windows.index(window_of(layer.store))) for layer in layers], traits)

    def token_bytes(self) -> dict[int | None, int]:
        """The bytes that a token takes in the cache, for each window."""
        sizes = dict.fromkeys(self.traits.windows, 0)
        for layer in self.layers:
            sizes[self.traits.windows[layer.pool]] += layer.token_bytes * layer.writes
        return sizes


def _grown(tensor: Tensor, length: int) -> Tensor:
    """Zeros, not empty memory: a masked key must still be finite."""
    larger = tensor.new_zeros(length, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger


class Cache:
    def __init__(self, attention: Attention, scheduler: Scheduler, stays_put: bool, transposes_keys: bool) -> None:
        """With `stays_put`, each pool is made as large as it may become, since a graph holds its address.

        With `transposes_keys`, a page of keys is stored as plain attention multiplies by it: [head size, page size].
        """
        self.transposes_keys = transposes_keys
        self.layers = attention.layers
        self.scheduler = scheduler
        self.stays_put = stays_put
        self.page_size = scheduler.limits.page_size
        self.pages = [0] * len(scheduler.pools)  # in each pool's tensors
        self.rows = 0
        self.stores: dict[int, list[Tensor]] = {}  # keys and values, each [pages, heads, page size, head size]
        self.states: list[Tensor] = []  # of recurrent layers, each [rows, ...]
        self.recurrent: RecurrentState | None = None  # the form in which the model takes those

    def of_layer(self, layer: Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        """Never transposed. They are made when a layer first asks, in the dtype that it then computes in."""
        if layer.store not in self.stores:
            shape = self.pages[layer.pool], key.shape[1]
            page = (key.shape[3], self.page_size) if self.transposes_keys else (self.page_size, key.shape[3])
            keys = value.new_zeros(*shape, *page)
            self.stores[layer.store] = [keys, value.new_zeros(*shape, self.page_size, value.shape[3])]
        keys, values = self.stores[layer.store]
        return [keys.mT if self.transposes_keys else keys, values]

    def _stores_of(self, pool: int) -> list[list[Tensor]]:
        return [self.stores[one.store] for one in self.layers if one.pool == pool and one.writes and self.stores]

    def grow(self, rows: int = 0) -> bool:
        """Makes room for the pages that the scheduler has handed out. Returns whether any tensor has moved."""
        has_moved = False
        for index, pool in enumerate(self.scheduler.pools):
            if pool.size < self.pages[index]:
                continue
            self.pages[index] = 1 + (pool.limit if self.stays_put else min(pool.limit, math.ceil(GROWTH * pool.size)))
            for tensors in self._stores_of(index):
                for which in (0, 1):  # one at a time, so that only one exists twice
                    tensors[which] = _grown(tensors[which], self.pages[index])
                has_moved = True
        if rows > self.rows:
            self.rows = rows
            self.states = [_grown(state, rows) for state in self.states]
            has_moved |= bool(self.states)
        return has_moved

    def copy_last_pages(self, reads: list[Read]) -> None:
        """From the first slot of each read to its others, where the read ends inside a page."""
        for pool in range(len(self.pages)):
            pairs = [
                (read.slots[0].tables[pool][-1], slot.tables[pool][-1])
                for read in reads
                for slot in read.slots[1:]
                if len(read.ids) % self.page_size
            ]
            _copy([tensor for tensors in self._stores_of(pool) for tensor in tensors], pairs)

    def set_state(self, rows: list[int], state: RecurrentState) -> None:
        values = list(state.recurrent_tensors())
        if self.recurrent is None:
            self.recurrent = state
            self.states = [value.new_zeros(self.rows, *value.shape[1:]) for value in values]
        index = torch.tensor(rows, device=values[0].device)
        for own, value in zip(self.states, values, strict=True):
            own[index] = value

    def move_states(self, moves: list[tuple[int, int]]) -> None:
        _copy(self.states, moves)


def _copy(tensors: list[Tensor], pairs: list[tuple[int, int]]) -> None:
    """Along the first axis, from the first index of each pair to the second."""
    if tensors and pairs:
        source, target = torch.tensor(pairs, device=tensors[0].device).T
        for tensor in tensors:
            tensor.index_copy_(0, target, tensor.index_select(0, source))
