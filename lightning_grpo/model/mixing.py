"""Runs a hybrid's recurrent mixer on a pack, in a few batched calls. Each sequence starts from its parent's states.

Whatever has children is padded on the left, so that its states are those of its last token. The rest is padded on the
right, where no real token sees it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.model.cache import states_of, with_states
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.prefix_tree import Node, of_like_lengths

# What one more call is taken to cost, in tokens. On a GPU it is all launches.
CALL_TOKENS = 4096
CPU_CALL_TOKENS = 128

# Takes a batch, its mask if it is padded on the left, and a layer of a cache or None. Returns the output and the layer.
Mixer = Callable[[Tensor, Tensor | None, Any], tuple[Tensor, Any]]


@dataclass(frozen=True)
class Call:
    places: Tensor  # [rows, width], in the pack
    is_real: Tensor  # [rows, width]
    parents: Tensor | None  # [rows]: where among the kept states each row starts
    keeps: bool  # its states, for later calls
    pads_left: bool

    def rows_of(self, pack: Tensor) -> Tensor:
        return pack[0].index_select(0, self.places.flatten()).unflatten(0, self.places.shape) * self.is_real[..., None]

    def __call__(self, mixer: Mixer, pack: Tensor, kept: Any) -> tuple[Tensor, Any]:
        """The output, and the kept states after it."""
        start = None
        if self.parents is not None:
            start = with_states(kept, [state.index_select(0, self.parents) for state in states_of(kept)])
        output, end = mixer(self.rows_of(pack), self.is_real if self.pads_left else None, start)
        if self.keeps and kept is not None:
            end = with_states(end, [torch.cat(pair) for pair in zip(states_of(kept), states_of(end), strict=True)])
        return output, end if self.keeps else kept


@dataclass
class Mixing:
    """The calls for one pack. All layers make the same."""

    calls: list[Call]
    order: Tensor  # [tokens]: where each stands among the calls' outputs
    rows: dict[Node, int]  # of the kept states
    kept: dict[int, Any] | None = None  # by the layer's number, for a prefill: those given, and afterwards all

    def __call__(self, mixer: Mixer, index: int, pack: Tensor) -> Tensor:
        kept = None if self.kept is None else self.kept.get(index)
        outputs = []
        for call in self.calls:
            output, kept = call(mixer, pack, kept)
            outputs.append(output.flatten(0, 1))
        if self.kept is not None:
            self.kept[index] = kept
        return torch.cat(outputs).index_select(0, self.order)[None]

    def gradients(self, mixer: Mixer, pack: Tensor, weights: Sequence[Tensor], incoming: Tensor) -> list[Tensor]:
        """Runs the calls again. Only the prompts' activations and those of one other call exist at a time."""
        leaves = [pack.detach().requires_grad_(), *weights]

        def gradient(outputs: list[Tensor], by: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
            with torch.autocast(pack.device.type, enabled=False):
                return torch.autograd.grad(outputs, inputs, by, materialize_grads=True)

        kept = None
        prompts: list[Tensor] = []
        for call in filter(lambda call: call.keeps, self.calls):
            output, kept = call(mixer, leaves[0], kept)
            prompts.append(output)
        states = [] if kept is None else states_of(kept)
        inputs = [*leaves, *(state.detach().requires_grad_() for state in states)]
        totals = [torch.zeros_like(x) for x in inputs]
        for call in filter(lambda call: not call.keeps, self.calls):
            output, _ = call(mixer, leaves[0], kept and with_states(kept, inputs[len(leaves) :]))
            torch._foreach_add_(totals, gradient([output], [call.rows_of(incoming)], inputs))
        if prompts:
            by = [call.rows_of(incoming) for call in self.calls if call.keeps] + totals[len(leaves) :]
            torch._foreach_add_(totals[: len(leaves)], gradient(prompts + states, by, leaves))
        return totals[: len(leaves)]


@dataclass(frozen=True)
class Batching:
    """How nodes are put into calls."""

    device: torch.device
    budget: int  # tokens of one call, with their padding
    chunk: int  # a mixer pads to whole chunks
    may_pad_left: bool

    def _batches(self, nodes: list[Node], keeps: bool) -> list[list[Node]]:
        """Padding would change the states of one that has begun, so those share a call only if they are as long."""
        nodes = sorted(nodes, key=lambda node: -node.length)
        if keeps and (nodes[0].ancestors or not self.may_pad_left):
            alike = [list(same) for _, same in groupby(nodes, lambda node: node.length)]
        else:
            alike = of_like_lengths(nodes, self._padded, CPU_CALL_TOKENS if self.device.type == "cpu" else CALL_TOKENS)
        sizes = [max(1, self.budget // self._padded(same[0])) for same in alike]
        return [same[i : i + size] for same, size in zip(alike, sizes, strict=True) for i in range(0, len(same), size)]

    def _padded(self, node: Node) -> int:
        return -(-node.length // self.chunk) * self.chunk

    def mixing(self, nodes: Sequence[Node], keeping: Collection[Node], given: Sequence[Node] = ()) -> Mixing:
        """`keeping` are the nodes whose states are needed. `given` are ancestors outside the pack."""

        def kind(node: Node) -> tuple[bool, int]:
            return node not in keeping, len(node.ancestors)

        tokens = sum(node.length for node in nodes)
        rows = {node: row for row, node in enumerate(given)}
        calls = []
        real_places = []
        for (is_leaf, depth), same in groupby(sorted(nodes, key=kind), kind):
            for batch in self._batches(list(same), keeps=not is_leaf):
                starts, lengths = np.array([(node.start, node.length) for node in batch]).T[..., None]
                # One token would take the kernels of decoding, which work in place.
                width = max(2, batch[0].length) if is_leaf else batch[0].length
                steps = np.arange(width) - (width - lengths) * (not is_leaf)
                is_real = (steps >= 0) & (steps < lengths)
                real_places.append(np.where(is_real, starts + steps, tokens).flatten())
                parents = self._sent([rows[node.ancestors[-1]] for node in batch]) if depth else None
                pads_left = not (is_leaf or is_real.all())
                places = self._sent((starts + steps) % tokens)
                calls.append(Call(places, self._sent(is_real), parents, not is_leaf, pads_left))
                rows |= {} if is_leaf else {node: len(rows) + row for row, node in enumerate(batch)}
        return Mixing(calls, self._sent(np.concatenate(real_places).argsort(kind="stable")[:tokens]), rows)

    def _sent(self, values: Any) -> Tensor:
        return send(torch.as_tensor(values), self.device)
