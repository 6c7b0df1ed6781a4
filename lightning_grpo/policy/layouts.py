"""Three ways to lay a micro-batch out. All give the same log-probs; two compute a prompt once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.cache import DifferentiableCache
from lightning_grpo.model.head import Targets
from lightning_grpo.model.mixers import mixed_by
from lightning_grpo.model.network import Network
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.packed_attention import PackedAttention
from lightning_grpo.ops.prefix_tree import PrefixTree, of_like_lengths
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.ops.varlen_attention import VarlenAttention
from lightning_grpo.records import UNKNOWN_EXPERT, Kept, MicroBatch, Prompt, Sample, samples_in

MAX_COPIES = 8  # of keys, for each token of the budget, in a micro-batch that joins groups
# What one more forward pass is taken to cost, in tokens. A GPU waits for the host to launch each kernel.
PASS_TOKENS = 1024
CPU_PASS_TOKENS = 64


def _sent(values: Any, device: torch.device) -> Tensor:
    return send(torch.as_tensor(values), device)


@dataclass(frozen=True, slots=True)
class States:
    values: Tensor  # [tokens computed, hidden size], or the model's logits
    indices: list[int]  # for each token with loss, where in `values` its state is
    router_loss: Tensor | None

    def logprobs(self, network: Network, batch: MicroBatch, temperature: float, entropy: bool) -> TokenScores:
        """Of the targets, in the order of the samples. They are filtered if the samples say what was kept."""
        samples = samples_in(batch)
        ids = [sample.ids[index] for sample in samples for index in sample.targets]
        indices, sent_ids = _sent([self.indices, ids], network.device)
        targets = Targets(indices, sent_ids, temperature, entropy, network.sizes.head_tile)
        kept_set = None
        if by_sample := [sample.kept for sample in samples if sample.kept is not None]:
            kept = Kept(torch.cat([own.counts for own in by_sample]), by_sample[0].rule)
            kept_set = network.head.kept_set(self.values, targets, kept)
        return network.head.logprobs(self.values, targets, kept_set)


def _experts(spans: list[tuple[Sample, int, int]]) -> Tensor | None:
    """The sampler's, for spans that stand end to end in a pass. A span counts from its prompt's start, with padding."""
    known = next((sample.routes.experts for sample, *_ in spans if sample.routes is not None), None)
    if known is None:
        return None
    lengths = [stop - start for _, start, stop in spans]
    experts = known.new_full((sum(lengths), *known.shape[1:]), UNKNOWN_EXPERT)
    for (sample, start, stop), place in zip(spans, experts.split(lengths), strict=True):
        if sample.routes is not None:
            own = sample.routes.experts[start:stop]
            place[: len(own)] = own
    return experts


def _predictors(sample: Sample, last_of_prompt: int, start: int) -> list[int]:
    return [start + index - 1 if index else last_of_prompt for index in sample.targets]


def _pad(rows: list[list[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return _sent(ids, device), _sent(mask.long(), device)


def _width(samples: list[Sample]) -> int:
    return max(len(sample.ids) for sample in samples)


def _blocks(run: list[Sample], price: int) -> list[list[Sample]]:
    return of_like_lengths(run, lambda sample: len(sample.ids), price)


class Layout(ABC):
    name: str
    attention: str | None = None  # the implementation that it needs, if not the model's
    mixes_prompts = True
    images = False  # a prompt with images may share a pass too

    @abstractmethod
    def tokens(self, batch: MicroBatch) -> int:
        """How many tokens the model computes, padding included."""

    def copied_keys(self, batch: MicroBatch, eager: bool) -> int:
        """How many tokens' keys and values are copied for completions to attend to."""
        return 0

    def attention_entries(self, batch: MicroBatch, eager: bool) -> int:
        """How many attention scores each head stores, if its kernel stores them."""
        return self.tokens(batch) * max(len(s.prompt.ids) + len(s.ids) for s in samples_in(batch))

    def masked(self, batch: MicroBatch) -> int:
        """How many entries the model's own attention mask may have. A lone sequence needs none."""
        return 0

    def cut(self, run: list[Sample]) -> list[list[Sample]]:
        """The parts of a run that cost less in micro-batches of their own, although they would fit in one."""
        return [run]

    @abstractmethod
    def run(self, network: Network, batch: MicroBatch) -> States: ...

    def logprobs(self, network: Network, batch: MicroBatch) -> Tensor:
        """At a temperature of 1, for the checks."""
        return self.run(network, batch).logprobs(network, batch, 1.0, entropy=False).logprobs


@dataclass
class SharedLayout(Layout):
    """One packed sequence, in which a prompt, and whatever several prompts begin with, is there once."""

    merge: bool = True  # short completions attend in one call, under a mask
    prefixes: bool = True  # are shared between prompts
    varlen: bool = False  # the whole pack attends in one call
    images: bool = False
    name = "shared"
    attention = ROUTED

    def _tree(self, batch: MicroBatch) -> PrefixTree:
        """Equal tokens may stand for different images, so such a prompt shares nothing."""
        groups = []
        for index, run in enumerate(batch):
            keys = run[0].prompt_keys if run[0].prompt.images is None else [-1 - index, *run[0].prompt_keys[1:]]
            groups.append((keys, [len(sample.ids) for sample in run]))
        return PrefixTree.of(groups, self.prefixes)

    def tokens(self, batch: MicroBatch) -> int:
        return self._tree(batch).tokens

    def _attention(self, tree: PrefixTree, eager: bool) -> PackedAttention | VarlenAttention:
        nodes = tree.joined()
        by_node = PackedAttention(nodes, merge=self.merge and not eager)
        return VarlenAttention(nodes, by_node) if self.varlen else by_node

    def copied_keys(self, batch: MicroBatch, eager: bool) -> int:
        return self._attention(self._tree(batch), eager).copied_keys

    def attention_entries(self, batch: MicroBatch, eager: bool) -> int:
        return PackedAttention(self._tree(batch).joined(), merge=self.merge and not eager).stored_scores(eager)

    def run(self, network: Network, batch: MicroBatch) -> States:
        tree = self._tree(batch)
        ids: list[int] = []
        indices: list[int] = []
        positions = []
        spans = []
        starts = {}
        for run, path, completions in zip(batch, tree.prompts, tree.completions, strict=True):
            prompt = run[0].prompt
            end = len(run[0].prompt.ids)
            whole = network.positions(prompt, max(len(sample.ids) for sample in run))
            begin = end - (completions[0].start - len(ids))  # an earlier prompt has brought the rest
            positions.append(whole[..., begin:end])
            starts[len(ids)] = prompt
            ids += prompt.ids[begin:]
            spans.append((run[0], begin, end))
            for sample in run:
                indices += _predictors(sample, path[-1].start + path[-1].length - 1, len(ids))
                positions.append(whole[..., end : end + len(sample.ids)])
                ids += sample.ids
                spans.append((sample, end, end + len(sample.ids)))
        handler = self._attention(tree, network.eager_attention)
        inputs = _sent([ids], network.device)
        axes = max((part.shape[:-1] for part in positions), key=len)  # beside images, text has its place on each
        places = _sent(torch.cat([part.expand(*axes, -1) for part in positions], -1), network.device)
        experts = _experts(spans)
        mixing = None
        if network.mixers is not None:
            nodes = tree.joined()
            batching = network.mixers.batching(network.device, max(len(ids), network.sizes.micro_batch_tokens))
            mixing = batching.mixing(nodes, {parent for node in nodes for parent in node.ancestors})
        with mixed_by(mixing):
            states, loss = network.states(inputs, starts, handler, experts=experts, position_ids=places)
        return States(states[0], indices, loss)


class CachedLayout(Layout):
    """The prompt goes through a differentiable cache, and its completions follow in blocks of like lengths."""

    name = "cached"
    mixes_prompts = False

    def __init__(self, in_step: bool, pass_tokens: int) -> None:
        self.in_step = in_step  # with other ranks, so every micro-batch must take two passes
        self.pass_tokens = pass_tokens

    @staticmethod
    def on(device: torch.device, in_step: bool) -> "CachedLayout":
        return CachedLayout(in_step, CPU_PASS_TOKENS if device.type == "cpu" else PASS_TOKENS)

    def _is_plain(self, run: list[Sample]) -> bool:
        """A lone completion has nothing to share, and going on from a cache would take a dense mask."""
        return len(run) == 1 and not self.in_step

    def blocks(self, run: list[Sample]) -> list[list[Sample]]:
        """Each takes one pass, padded to its longest completion."""
        return [run] if self.in_step else _blocks(run, self.pass_tokens)

    def cut(self, run: list[Sample]) -> list[list[Sample]]:
        if not self.in_step:
            return [run]
        return _blocks(run, len(run[0].prompt.ids) + 2 * self.pass_tokens)  # each part reads the prompt again

    def tokens(self, batch: MicroBatch) -> int:
        (run,) = batch
        return len(run[0].prompt.ids) + sum(len(block) * _width(block) for block in self.blocks(run))

    def copied_keys(self, batch: MicroBatch, eager: bool) -> int:
        (run,) = batch
        return (len(run) - 1) * len(run[0].prompt.ids)

    def masked(self, batch: MicroBatch) -> int:
        (run,) = batch
        if self._is_plain(run):
            return 0
        prompt = len(run[0].prompt.ids)
        return sum(len(block) * _width(block) * (prompt + _width(block)) for block in self.blocks(run))

    def run(self, network: Network, batch: MicroBatch) -> States:
        (run,) = batch
        if self._is_plain(run):
            return PaddedLayout().run(network, batch)
        return self.continue_from(*self.prefill(network, run[0]), network, run)

    def prefill(self, network: Network, sample: Sample) -> tuple[Tensor, DifferentiableCache]:
        """Reads the sample's prompt."""
        prompt = sample.prompt
        cache = DifferentiableCache(network.base.config)
        ids = _sent([prompt.ids], network.device)
        positions = _sent(network.positions(prompt, 0), network.device)
        experts = _experts([(sample, 0, len(prompt.ids))])
        states, _ = network.states(ids, {0: prompt}, cache=cache, experts=experts, position_ids=positions)
        return states[0, -1:], cache

    def continue_from(self, last: Tensor, cache: DifferentiableCache, network: Network, run: list[Sample]) -> States:
        values = [last]
        indices: list[int] = []
        for block in self.blocks(run):
            start = sum(map(len, values))
            states = self._block_states(cache, network, block)
            for row, sample in enumerate(block):
                indices += _predictors(sample, 0, start + row * states.shape[1])
            values.append(states.flatten(0, 1))
        return States(torch.cat(values), indices, None)

    def _block_states(self, after_prompt: DifferentiableCache, network: Network, block: list[Sample]) -> Tensor:
        prompt = block[0].prompt
        width = max(2, _width(block))  # one token would take the in-place decoding kernels
        ids, _ = _pad([sample.ids for sample in block], width, network.device)
        cache = after_prompt.snapshot()
        cache.reorder_cache(ids.new_zeros(len(block)))
        positions = _sent(network.positions(prompt, width)[..., len(prompt.ids) :], network.device)
        positions = positions.repeat_interleave(len(block), dim=-2)
        experts = _experts([(sample, len(prompt.ids), len(prompt.ids) + width) for sample in block])
        # No real token sees the padding. Given a mask, transformers would read the device to find that out.
        states, _ = network.states(ids, cache=cache, experts=experts, position_ids=positions)
        return states


class PaddedLayout(Layout):
    """The floor: one right-padded sequence for each completion, with its own copy of the prompt."""

    name = "padded"

    def tokens(self, batch: MicroBatch) -> int:
        lengths = [len(sample.prompt.ids) + len(sample.ids) for sample in samples_in(batch)]
        return len(lengths) * max(lengths)

    def masked(self, batch: MicroBatch) -> int:
        return self.attention_entries(batch, eager=False) if sum(map(len, batch)) > 1 else 0

    def cut(self, run: list[Sample]) -> list[list[Sample]]:
        return _blocks(run, PASS_TOKENS)

    def run(self, network: Network, batch: MicroBatch) -> States:
        samples = samples_in(batch)
        width = self.tokens(batch) // len(samples)
        first = samples[0].prompt
        ids, mask = _pad([sample.prompt.ids + sample.ids for sample in samples], width, network.device)
        inputs: dict[str, Any] = {}
        positions = network.positions(first, width - len(first.ids))
        if positions.ndim == 3:  # with one axis, the model's own positions are right
            inputs["position_ids"] = _sent(positions.repeat_interleave(len(samples), dim=1), network.device)
        experts = _experts([(sample, 0, width) for sample in samples])
        states, router_loss = network.states(ids, {0: first}, experts=experts, attention_mask=mask, **inputs)
        starts = [i * width + len(sample.prompt.ids) for i, sample in enumerate(samples)]
        indices = [i for s, start in zip(samples, starts, strict=True) for i in _predictors(s, start - 1, start)]
        return States(states.flatten(0, 1), indices, router_loss)


def split_into_micro_batches(
    samples: list[Sample], layout: Layout, budget: int, rope_band: Callable[[int], Hashable] | None = None
) -> list[MicroBatch]:
    """Cuts samples into micro-batches of at most `budget` tokens. One that is longer by itself runs alone.

    Samples stay apart if `rope_band` differs for their lengths. They share a prompt only if it was routed alike.
    """

    def band(sample: Sample) -> Hashable:
        return None if rope_band is None else rope_band(len(sample.prompt.ids) + len(sample.ids))

    groups: dict[tuple[Prompt, Hashable, tuple[int, ...]], list[Sample]] = {}
    for sample in samples:
        routed = () if sample.routes is None else tuple(sample.routes.prompt_keys)
        groups.setdefault((sample.prompt, band(sample), routed), []).append(sample)
    runs: list[list[Sample]] = []
    for group in sorted(groups.values(), key=lambda group: group[0].prompt.ids):  # neighbours share their prefixes
        runs.append([])
        for sample in sorted(group, key=lambda sample: -len(sample.ids)):  # like lengths together pad least
            if runs[-1] and layout.tokens([[*runs[-1], sample]]) > budget:
                runs.append([])
            runs[-1].append(sample)
    runs = [part for run in runs for part in layout.cut(run)]

    def can_join(batch: MicroBatch, run: list[Sample]) -> bool:
        text_only = batch[0][0].prompt.images is None and run[0].prompt.images is None
        alike = layout.mixes_prompts and (text_only or layout.images) and band(batch[0][0]) == band(run[0])
        if not alike or (joined := layout.tokens([*batch, run])) > budget:
            return False
        added_padding = joined - layout.tokens(batch) - layout.tokens([run])
        return added_padding <= PASS_TOKENS and layout.copied_keys([*batch, run], eager=False) <= MAX_COPIES * budget

    batches: list[MicroBatch] = []
    for run in runs:
        recent = batches[:-9:-1]  # a short look back stays linear
        home = next((batch for batch in recent if can_join(batch, run)), None)
        if home is None:
            batches.append([run])
        else:
            home.append(run)
    return batches
