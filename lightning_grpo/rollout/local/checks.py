"""Start-up checks of decoding: a decoder is led through known tokens, and a kernel is run on made-up tensors."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

import torch
from torch import Tensor

from lightning_grpo.errors import NonFiniteError
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import probe_run, running_in_float32
from lightning_grpo.ops.agreement import ROUNDING_MARGIN, TOLERANCE, is_close, made_up, tolerance_of
from lightning_grpo.ops.devices import first_launch
from lightning_grpo.policy.checks import YARDSTICK_TOKENS, Yardstick, exact_logprobs
from lightning_grpo.policy.choosing import Check, unless
from lightning_grpo.policy.kernel_checks import half_attention
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.records import MicroBatch, Request, Sample
from lightning_grpo.rollout.base import RolloutContext, Sampling
from lightning_grpo.rollout.local.cache import Attention, Layer, RecurrentState
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder
from lightning_grpo.rollout.local.sampler import ForcedSampler, Sampler, Sequence
from lightning_grpo.rollout.local.shared import Batch, SharedDecoder

Run = Callable[[list[list[Sequence]]], None]
_DIFFERS = "its log-probs differ from a plain forward pass"
MAX_HEAD_SIZE = 512
_LENGTHS = (0, 5, 300)  # a row with no stored key, one within a page, and one that several programs share
_LARGEST_WINDOW = 200
_SAMPLINGS = (Sampling(temperature=0), Sampling(temperature=0.7), Sampling(top_k=40, top_p=0.9, min_p=0.01))


def forced(sample: Sample, given: int = 0, chats: int = 0) -> Sequence:
    """A sequence that a `ForcedSampler` leads through this sample, after `given` tokens that are in its request."""
    request = Request(sample.prompt, [], len(sample.ids) - given, sample.ids[:given], chats)
    return Sequence(request, chain(map(float, sample.ids[given:]), repeat(0.0)).__next__)


def _logprobs(run: Run, groups: list[list[Sequence]]) -> Tensor:
    run(groups)
    return torch.tensor([value for sequence in chain(*groups) for value in sequence.logprobs], dtype=torch.float32)


def _forced_groups(batch: MicroBatch, chats: int = 0) -> list[list[Sequence]]:
    return [[forced(sample, chats=chats) for sample in run] for run in batch]


def exact_decoder(context: RolloutContext, network: Network, decoder: Decoder) -> Check[Decoder]:
    """With small pages, a sliced prefill and a second turn, in float32."""
    plan = context.policy.plan
    is_padded = isinstance(decoder, CachedDecoder) and decoder.mix
    yield unless(not (is_padded and plan.reads_token_index), "padding would shift its tokens")
    if isinstance(decoder, SharedDecoder) and not isinstance(plan.layout, SharedLayout):
        # That layout's checks show that tokens meet only in attention. A hybrid's may also meet in its own state.
        yield unless(RecurrentState.if_needed(network.base.config) is not None, "it needs the shared layout")
        yield from half_attention(network)
    network = network.sized(prefill_tokens=12, generation_batch=3, cache_tokens=None)
    sampler = ForcedSampler(context)
    batch = [probe_run(network, 21, 2, 4), probe_run(network, 5, 9, seed=1)]
    with running_in_float32(network, decoder.attention):
        run: Run = partial(decoder.run, network, sampler)
        if isinstance(decoder, SharedDecoder):
            run = Batch(network, sampler, replace(decoder, page_size=4)).run
        first_turns = _logprobs(run, _forced_groups(batch, chats=3))
        second_turns = _logprobs(run, [[forced(batch[0][1], given=3)], [forced(batch[1][0], given=7)]])
    plain = exact_logprobs(network, batch).cpu()
    yield unless(is_close(torch.cat([first_turns, second_turns]), torch.cat([plain, plain[5:6], plain[-2:]])), _DIFFERS)
    return decoder


class Probe:
    """Compares decoding with a yardstick of the same layers."""

    def __init__(self, context: RolloutContext, network: Network, yardstick: Yardstick) -> None:
        self.context = context
        self.network = network
        self.batch = yardstick.batch
        self.exact = yardstick.exact.logprobs.cpu().view(-1, YARDSTICK_TOKENS)
        self.rounds = network.has_half_precision or any(map(is_quantised, network.base.parameters()))
        self.rounding = self._distance(yardstick.rounded.logprobs.cpu())

    def _distance(self, logprobs: Tensor) -> float:
        """A prompt's first token comes from its prefill, so the median is of the others."""
        errors = (logprobs.view_as(self.exact) - self.exact).abs()
        return float(errors[:, 1:].median() if self.rounds else errors.mean())

    def _decoded(self, decoder: Decoder, rows: int) -> float:
        network = self.network.sized(generation_batch=rows, cache_tokens=None)
        run = partial(decoder.run, network, ForcedSampler(self.context))
        with network.running(decoder.attention):
            return self._distance(_logprobs(run, _forced_groups(self.batch)))

    def allow_for(self, decoder: Decoder) -> None:
        """What this decoder rounds with no speed-up at all is no speed-up's fault."""
        if self.rounds:
            self.rounding = max(self.rounding, self._decoded(decoder, 8))

    def as_it_runs(self, decoder: Decoder, rows: int) -> Check[None]:
        """At the run's precision."""
        try:
            distance = self._decoded(decoder, rows)
        except NonFiniteError:
            distance = math.inf
        limit = TOLERANCE * float(self.exact.abs().mean()) + ROUNDING_MARGIN * self.rounding
        yield unless(distance <= limit, f"the log-probs were {distance:.2g} from those of a plain forward pass")

    def in_float32(self, decoder: Decoder) -> Check[None]:
        """One pass of reading and one of decoding, in which rounding hides no fault."""
        network = self.network.sized(generation_batch=8, cache_tokens=None)
        batch = [[replace(sample, ids=sample.ids[:2]) for sample in run] for run in self.batch]
        with running_in_float32(network, decoder.attention):
            found = _logprobs(partial(decoder.run, network, ForcedSampler(self.context)), _forced_groups(batch))
        yield unless(is_close(found, self.exact[:, :2].flatten()), _DIFFERS)


def attention_kernel(attention: Attention, page_size: int, width: int, device: torch.device) -> Check[None]:
    """For each kind of layer, with so many new tokens a row."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    yield unless(not is_old, "Triton uses no tensor cores on cards before Ampere")
    yield unless(all(layer.slides for layer in attention.layers), "a mask is neither causal nor a sliding window")
    is_narrow = all(max(layer.key_size, layer.value_size) <= MAX_HEAD_SIZE for layer in attention.layers)
    yield unless(is_narrow, f"a head is wider than {MAX_HEAD_SIZE}")
    kinds = dict.fromkeys(replace(layer, store=0, writes=True) for layer in attention.layers)
    with first_launch(device):
        is_right = all(attends_rightly(layer, page_size, width, device) for layer in kinds)
    yield unless(is_right, "its result differs from plain attention")


def _dense(layer: Layer, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """One token's attention, with keys and values of [tokens, heads, size]."""
    keys, values = (x.float().repeat_interleave(layer.query_heads // layer.heads, 1) for x in (keys, values))
    scores = (query.float() * keys).sum(-1) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[None]])
    return (scores.softmax(0)[: len(values), :, None] * values).sum(0)


def attends_rightly(layer: Layer, page_size: int, width: int, device: torch.device) -> bool:
    from lightning_grpo.ops import paged_kernel

    like = torch.empty(0, dtype=layer.dtype, device=device)
    rows = len(_LENGTHS)
    pages = rows * ((max(_LENGTHS) + width) // page_size + 1)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(rows, -1).to(device, torch.int32)
    keys = made_up(like, pages, layer.heads, page_size, layer.key_size, seed=1)
    values = made_up(like, pages, layer.heads, page_size, layer.value_size, seed=2)
    key = made_up(like, rows * width, layer.heads, layer.key_size, seed=3)
    value = made_up(like, rows * width, layer.heads, layer.value_size, seed=4)
    query = made_up(like, rows * width, layer.query_heads, layer.key_size, seed=5) / (layer.scale * layer.key_size**0.5)
    sinks = made_up(like, layer.query_heads, seed=6) if layer.has_sinks else None
    window = layer.rule.window and min(layer.rule.window, _LARGEST_WINDOW)
    options = paged_kernel.Options(layer.scale, window, layer.softcap, writes=True)
    lengths = torch.tensor(_LENGTHS, device=device)
    found = paged_kernel.attend(query, key, value, keys, values, table, lengths, sinks, options)
    for token in range(rows * width):
        row, offset = divmod(token, width)
        end = _LENGTHS[row] + offset + 1
        seen = slice(max(0, end - window) if window else 0, end)
        seen_keys, seen_values = (x[table[row].long()].transpose(1, 2).flatten(0, 1)[seen] for x in (keys, values))
        has_stored = seen_keys[-1].equal(key[token]) and seen_values[-1].equal(value[token])
        expected = _dense(layer, query[token], seen_keys, seen_values, sinks)
        if not (has_stored and is_close(found[token], expected, tolerance_of(layer.dtype))):
            return False
    return True


def fused_sampler(context: RolloutContext, vocabulary: int | None) -> Check[None]:
    """On logits of the model's width, so that nothing is left to compile."""
    network = context.policy.network
    numbers = torch.tensor([0.03, 0.4, 0.83], dtype=torch.float32, device=network.device)
    logits = made_up(numbers, len(numbers), vocabulary or anatomy.vocabulary_of(network.base), seed=0) * 6
    for sampling in _SAMPLINGS:
        with first_launch(network.device):
            fused, plain = (Sampler(sampling, context, way).draw(logits, numbers) for way in (True, False))
        yield unless(torch.allclose(fused, plain, rtol=0, atol=1e-4), "it draws other tokens than the plain sampler")
