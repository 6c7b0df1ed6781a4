"""Measures on short made-up inputs what the model's work costs. No weight, gradient or random state changes."""

from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from lightning_grpo.memory.meter import Meter
from lightning_grpo.model import anatomy
from lightning_grpo.model.head import FusedHead
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import leaves_after, probe_run, without_layers
from lightning_grpo.policy.layouts import Layout, SharedLayout
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import MicroBatch, Prompt
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.rollout.local.checks import forced
from lightning_grpo.rollout.local.plan import DecodingPlan, network_for_decoding
from lightning_grpo.rollout.local.sampler import DRAWN_FIELDS, ForcedSampler
from lightning_grpo.rollout.local.shared import Drafts, SharedDecoder
from lightning_grpo.settings import Sizes

PROBE_TILE = (64, 2048)
PROBE_SLICE = 16


@dataclass(frozen=True)
class UpdateCost:
    """Bytes for each term of `load`, at two moments: as the head runs, and as the layers run backward."""

    phases: np.ndarray  # [2, terms]
    stores_scores: bool  # the attention kernel keeps a score for each query and key
    slice_tokens: int = 0
    per_sliced_token: float = 0.0  # an MLP's wide activations, which exist for one slice at a time

    def __call__(self, terms: np.ndarray, tile_bytes: int) -> float:
        at_head, in_layers = self.phases @ terms
        return max(at_head + tile_bytes, in_layers + min(self.slice_tokens, terms[1]) * self.per_sliced_token)

    @property
    def per_token(self) -> float:
        return float(self.phases[:, 1].max())


@dataclass(frozen=True)
class GenerationCost:
    cache_per_token: float
    state_per_sequence: float  # of recurrent layers
    prefill_per_token: float
    fixed: float
    pools: dict[int | None, float] | None = None  # of a paged cache: each window's share of a token's bytes
    per_attended_token: float = 0.0  # in its plain attention, for each new token. The kernel needs next to nothing
    drafts: Drafts = field(default_factory=Drafts)
    fused_sampler: bool = False


def load(network: Network, batch: MicroBatch, layout: Layout, stores_scores: bool) -> np.ndarray:
    """What memory grows with: nothing, tokens, copies of keys, and attention's stored scores or else its mask."""
    entries = layout.attention_entries(batch, network.eager_attention) if stores_scores else layout.masked(batch)
    return np.array([1, layout.tokens(batch), layout.copied_keys(batch, network.eager_attention), entries], dtype=float)


def _mask_entry_bytes(network: Network) -> int:
    """SDPA makes floats of a boolean mask, which each layer saves. In a probe that is too little to measure."""
    if network.own_attention != "sdpa":
        return 0
    layers = 1 if network.sizes.recomputes else anatomy.attention_layers(network.base)
    return 1 + network.compute_dtype.itemsize * layers


def _probe_length(network: Network, layout: Layout) -> int:
    """Recurrent layers pad to whole chunks, which short sequences would hide."""
    wanted = 64 if isinstance(layout, SharedLayout) and network.mixers is None else 256
    return min(wanted, (anatomy.context_length(network.base.config) or 4 * wanted) // 4)


def _for_probes(network: Network) -> Network:
    head = replace(network.head, compile=False) if isinstance(network.head, FusedHead) else network.head
    small = network.sized(head_tile=PROBE_TILE, mlp_slice_tokens=network.sizes.mlp_slice_tokens and PROBE_SLICE)
    return small.variant(head=head)


def _below_training(network: Network) -> nn.Module | None:
    """Where the backward pass ends. Frozen layers under the first adapter save nothing."""
    counts = [sum(weight.requires_grad for weight in layer.parameters()) for layer in network.layers]
    first = next((index for index, count in enumerate(counts) if count), 0)
    only_layers = sum(counts) == sum(weight.requires_grad for weight in network.base.parameters())
    return network.layers[first - 1] if first and only_layers else None


def _stores_scores(network: Network, layout: Layout) -> bool:
    """Eager attention does, and so does SDPA where it has no fused kernel for this device, dtype or mask."""
    network = _for_probes(network)
    meter = Meter(network.device)
    with torch.enable_grad(), leaves_after(network) as leaves, network.running(layout.attention), meter:
        layout.logprobs(network, [probe_run(network, 8, 4, 3)]).sum().backward(inputs=leaves)
    return network.eager_attention or meter.saw_math_attention


def _update_peaks(network: Network, batch: MicroBatch, layout: Layout) -> list[int]:
    peaks: list[int] = []
    below = _below_training(network)
    meter = Meter(network.device)
    network = _for_probes(network)
    with torch.enable_grad(), leaves_after(network, below) as leaves, network.running(layout.attention), meter:
        states = layout.run(network, batch)
        states.values.register_hook(lambda _: peaks.append(meter.take_peak()))
        loss = states.logprobs(network, batch, 1.0, entropy=True).logprobs.sum()
        del states
        loss.backward(inputs=leaves)
    return [*peaks, meter.peak]


def measure_update(policy: Policy, sizes: Sizes) -> UpdateCost:
    """With the memory savings of these sizes. Under FSDP2 all ranks must call it."""
    network = policy.network.variant(sizes=sizes)
    layout = replace(policy.layout, merge=False) if isinstance(policy.layout, SharedLayout) else policy.layout
    with without_layers(network, policy.plan.skipped) as few:
        stores_scores = policy.shard_ranks.gather(policy.probe(partial(_stores_scores, few, layout)))[0]
    phases = _fit_phases(policy, network, layout, stores_scores)
    fused_phases = (phases - _spared_by_fusion(policy, network, layout, stores_scores)).clip(min=0)
    if not (sizes.mlp_slice_tokens and network.mlps):
        return UpdateCost(fused_phases, stores_scores)
    # The probes' slices are tiny. A token in a real one costs no more than in a layer that is whole.
    whole = _fit_phases(policy, network.sized(mlp_slice_tokens=None), layout, stores_scores)
    return UpdateCost(fused_phases, stores_scores, sizes.mlp_slice_tokens, max(0.0, whole[1, 1] - phases[1, 1]))


def _saved_bytes(network: Network, batch: MicroBatch, layout: Layout, below: nn.Module | None, fuse: bool) -> int:
    """What a forward pass saves for the backward pass, with the weights among it."""
    seen: WeakSet[torch.UntypedStorage] = WeakSet()
    sizes: list[int] = []

    def note(tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())
        return 0  # in place of the tensor, as no backward pass follows

    hooks = torch.autograd.graph.saved_tensors_hooks(note, torch.empty)
    with torch.enable_grad(), leaves_after(network, below), network.running(layout.attention, fuse=fuse), hooks:
        layout.run(network, batch)
    return sum(sizes)


def _spared_by_fusion(policy: Policy, network: Network, layout: Layout, stores_scores: bool) -> np.ndarray:
    """[2, terms]: how much less fused layers save than the plain ones, which are all that a meter can see into."""
    if network.usable_fusion is None:
        return np.zeros((2, 4))
    recomputes = network.sizes.recomputes
    network = _for_probes(network).sized(gradient_checkpointing=False, offload_activations=False)
    batches = _probe_batches(network, layout, stores_scores)

    below = _below_training(network)
    first_saving = 0 if below is None else network.layers.index(below) + 1
    saving = network.layers[first_saving:]
    skipped = {layer: outputs for layer, outputs in policy.plan.skipped.items() if layer is not below}

    def spared(batch: MicroBatch) -> float:
        """By the mean layer among those that save."""
        with without_layers(network, skipped) as few:
            difference = _saved_bytes(few, batch, layout, below, False) - _saved_bytes(few, batch, layout, below, True)
        return difference / sum(layer not in skipped for layer in saving)

    measured = policy.shard_ranks.gather([policy.probe(partial(spared, batch)) for batch in batches])[0]
    terms = np.stack([load(network, batch, layout, stores_scores) for batch in batches])
    by_term = np.linalg.lstsq(terms * [1, 1, 1, stores_scores], np.array(measured, dtype=float), rcond=None)[0]
    by_term[0] = 0  # the weights
    # With recomputation, one layer at a time saves, and none as the head runs.
    return np.outer([0, 1] if recomputes else [len(saving)] * 2, by_term)


def _probe_batches(network: Network, layout: Layout, stores_scores: bool) -> list[MicroBatch]:
    """One for each term of `load`."""
    n = _probe_length(network, layout)
    shapes = [(2, *[n // 4] * 4), (2, *[n // 4] * 8), (n, *[n // 4] * 4)]
    if network.eager_attention or (stores_scores and not isinstance(layout, SharedLayout)):
        shapes.append((2, *[n] * 4))
    elif stores_scores:  # SDPA takes a prompt in one call, whose backward pass holds further copies of its scores
        shapes.append((3 * n, *[n // 4] * 2))
    batches = [[probe_run(network, *shape)] for shape in shapes]
    batches[2][0][0].targets *= 5  # so that about every token of every probe is a target
    for (run,) in batches:  # padding is what makes padded sequences take a mask
        run[-1].ids = run[-1].ids[:-1]
        run[-1].targets = run[-1].targets[:-1]
    return batches


def _fit_phases(policy: Policy, network: Network, layout: Layout, stores_scores: bool) -> np.ndarray:
    batches = _probe_batches(network, layout, stores_scores)
    peaks = [policy.probe(partial(_update_peaks, network, batch, layout)) for batch in batches]
    peaks = policy.shard_ranks.gather(peaks)[0]  # the ranks must come to the same choices
    terms = np.stack([load(network, batch, layout, stores_scores) for batch in batches])
    known = np.array([0, 0, 0, 0 if stores_scores else _mask_entry_bytes(network)])
    fitted = np.array([1, 1, 1, stores_scores])
    unexplained = np.array(peaks, dtype=float) - (terms @ known)[:, None]
    return known + np.linalg.lstsq(terms * fitted, unexplained, rcond=None)[0].T.clip(min=0)


class _MeteredSampler(ForcedSampler):
    """Notes the bytes that are held, and their peak, when the first token is to be drawn."""

    meter: Meter
    seen: tuple[int, int]

    def draw(self, logits: Tensor, numbers: Tensor) -> Tensor:
        self.seen = self.meter.live, self.meter.peak
        return numbers[:, None].expand(-1, DRAWN_FIELDS)


def measure_generation(context: RolloutContext, plan: DecodingPlan) -> GenerationCost:
    policy = context.policy
    network = network_for_decoding(context)
    n = _probe_length(network, policy.layout) // 8 * 8 or 8
    bare = plan.with_decoder(page_size=1, kernel=False, drafts=Drafts(), fused=None, capture=None).decoder

    def read(length: int) -> tuple[int, int]:
        """What a prompt leaves behind, and the peak on the way."""
        whole = _for_probes(network).sized(prefill_tokens=length, generation_batch=1, cache_tokens=None)
        sampler = _MeteredSampler(context)
        sampler.meter = Meter(network.device)
        with whole.running(bare.attention), sampler.meter:
            bare.run(whole, sampler, [[forced(probe_run(network, length, 1)[0])]])
        return sampler.seen

    (held, peak), (held_twice, peak_twice) = policy.inference(lambda: (read(n), read(2 * n)))
    cache = (held_twice - held) / n
    cost = GenerationCost(cache, max(0, held - n * cache), max(1, (peak_twice - held_twice) / (2 * n)), peak - held)
    cost = replace(cost, fused_sampler=plan.fused_sampler)
    if not isinstance(decoder := plan.decoder, SharedDecoder):
        return cost
    attention = decoder.layers(network)
    by_window = attention.token_bytes()
    pools = {window: size / sum(by_window.values()) for window, size in by_window.items()}
    # In float32: the scores, their mask and its making, and for each page a query and a result.
    scratch = [4 * one.query_heads * (3 + 2 * one.value_size / decoder.page_size) for one in attention.layers]
    per_attended_token = 0.0 if decoder.kernel else max(scratch, default=0.0)
    return replace(cost, pools=pools, per_attended_token=per_attended_token, drafts=decoder.drafts)


def measure_inference(policy: Policy) -> float:
    """Bytes for one token in a pass without gradients. Under FSDP2 all ranks must call it."""
    network = _for_probes(policy.network)
    layout = policy.layout
    n = _probe_length(policy.network, policy.layout)
    batches = [[probe_run(network, 2, *[n // 2] * count)] for count in (2, 4)]

    def peak(batch: MicroBatch) -> int:
        with torch.no_grad(), network.running(layout.attention), Meter(network.device) as meter:
            layout.run(network, batch)
        return meter.peak

    short, long = policy.shard_ranks.gather([policy.probe(partial(peak, batch)) for batch in batches])[0]
    return max(1, (long - short) / (layout.tokens(batches[1]) - layout.tokens(batches[0])))


def measure_pixel(policy: Policy, prompt: Prompt) -> float:
    """Bytes for one pixel in the tower, with what a trainable one saves for its backward pass."""
    assert prompt.images is not None
    network = _for_probes(policy.network)
    pixels = prompt.images.pixels([0])

    def encode() -> int:
        with torch.set_grad_enabled(network.vision.trainable), network.running(), Meter(network.device) as meter:
            network.vision.encode(pixels)
        return meter.peak

    return policy.inference(encode) / (pixels["pixel_values"].numel() // 3)
