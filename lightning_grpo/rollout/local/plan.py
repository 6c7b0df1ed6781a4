"""The paths of decoding, chosen once. Each is checked on few layers, and then all together on the whole model."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

import torch
from peft import PeftModel

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.head import ModuleHead
from lightning_grpo.model.network import Network
from lightning_grpo.ops import devices
from lightning_grpo.ops.shadow import with_forwards
from lightning_grpo.policy.checks import Yardstick
from lightning_grpo.policy.choosing import Check, Choice, choose, fault_of, unchecked, unless
from lightning_grpo.policy.plan import on_few_layers
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.rollout.local import checks, graphs
from lightning_grpo.rollout.local.attention import FusedLayers
from lightning_grpo.rollout.local.cache import Attention
from lightning_grpo.rollout.local.checks import Probe, exact_decoder
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder, GenerateDecoder, UncachedDecoder
from lightning_grpo.rollout.local.experts import experts_of
from lightning_grpo.rollout.local.graphs import Capture
from lightning_grpo.rollout.local.shared import Drafts, SharedDecoder
from lightning_grpo.rollout.local.weights import DecodingWeights, Way

KERNEL = "the attention kernel"
DRAFTS = "drafts"
FUSED = "fused layers"
FOLDED = "a folded adapter"
SAMPLER = "the fused sampler"


@dataclass(frozen=True)
class Wishes:
    """The engine's arguments. None leaves the choice to the device."""

    decoder: str
    attention: str
    compile: bool
    draft_tokens: int | None
    fold_adapter: bool | None


@dataclass(frozen=True)
class DecodingPlan:
    choice: Choice[Decoder]  # with no speed-up
    decoder: Decoder
    products: bool = False  # the linear layers and adapted experts are ours
    experts: bool = False  # so are the kernels of the other experts
    folds: bool = False  # in half precision
    fused_sampler: bool = False
    rejected: Mapping[str, str] = field(default_factory=dict)  # each speed-up that failed its check, with the reason

    def with_decoder(self, **changes: Any) -> "DecodingPlan":
        """A decoder other than the shared one has nothing to change."""
        is_shared = isinstance(self.decoder, SharedDecoder)
        return replace(self, decoder=replace(self.decoder, **changes)) if is_shared else self  # type: ignore[type-var]

    def while_sharded(self) -> "DecodingPlan":
        """Where FSDP2 gathers the layers anew for each token."""
        return replace(self, products=False, experts=False).with_decoder(fused=None, capture=None)

    def weights(self, network: Network) -> DecodingWeights:
        return DecodingWeights(network, self.products, self.experts)

    def __str__(self) -> str:
        decoder = self.decoder
        used = {SAMPLER: self.fused_sampler, FOLDED: self.folds}
        if isinstance(decoder, SharedDecoder):
            used = {KERNEL: decoder.kernel, FUSED: decoder.fused is not None, DRAFTS: decoder.drafts.most > 0} | used
        names = ", ".join(name for name, is_used in used.items() if is_used)
        reasons = "".join(f" (not with {name}: {why})" for name, why in self.rejected.items())
        return f", with {names}{reasons}" if names else reasons


def network_for_decoding(context: RolloutContext) -> Network:
    """Prompts are read in slices, so MLPs need none."""
    return context.policy.network.sized(mlp_slice_tokens=None)


def _default_drafts(network: Network) -> Drafts:
    """Hopper and its successors in data centres multiply twice as many rows as other cards in the time of a few."""
    is_fast = network.device.type != "cuda" or torch.cuda.get_device_capability(network.device)[0] in (9, 10)
    return Drafts(1 if any(experts_of(network.layers)) else 3, pass_tokens=256 if is_fast else 128)


@dataclass
class DecodingPlanner:
    """All of `ranks` must call each method."""

    context: RolloutContext
    wishes: Wishes
    ranks: Ranks
    rejected: dict[str, str] = field(default_factory=dict)  # what has failed once is not tried again

    def plan(self) -> DecodingPlan:
        """Needs `policy.checking` around it."""
        policy = self.context.policy
        network = network_for_decoding(self.context)

        def on_the_whole(plan: DecodingPlan) -> Check[None]:
            return self._on_the_whole(Probe(self.context, network, policy.yardstick(policy.plan)), plan, Way())

        def choose_on(some: Network) -> DecodingPlan:
            fits = len(some.layers) < len(network.layers) or not policy.plan.skipped
            with policy.gathered(some.layers) if fits else nullcontext():
                return self._choose(some)

        return on_few_layers(network, policy.plan.skipped, self.ranks, choose_on, on_the_whole)

    def recheck(self, plan: DecodingPlan, way: Way) -> DecodingPlan:
        """In a rollout, on the weights of now. The same plan, unless the whole comparison fails."""
        network = network_for_decoding(self.context)
        probe = Probe(self.context, network, Yardstick.of(network, with_gradient=False))
        if fault_of(self.ranks, self._on_the_whole(probe, plan, way)) is None:
            return plan
        return self._choose(network, way.copied)

    def _on_the_whole(self, probe: Probe, plan: DecodingPlan, way: Way) -> Check[None]:
        if isinstance(plan.decoder, UncachedDecoder) and not plan.products:
            return
        yield from self._decodes(probe, plan.with_decoder(capture=None), way)
        if probe.rounds:
            yield from probe.in_float32(plan.choice.value)

    def _decodes(self, probe: Probe, plan: DecodingPlan, *ways: Way) -> Check[None]:
        plan = plan if self.context.policy.is_whole else plan.while_sharded()
        for way, rows in product(ways or [Way()], (8, 2) if plan.experts else (8,)):  # few rows take another kernel
            weights = plan.weights(probe.network)
            weights.load(way)
            with with_forwards(weights.forwards):
                faults = list(probe.as_it_runs(plan.decoder, rows))
            del weights
            yield from faults
        if isinstance(plan.decoder, SharedDecoder) and plan.decoder.fused is not None:
            yield plan.decoder.fused.failure

    def _tried(self, name: str, plan: DecodingPlan, faster: DecodingPlan, *checks: Check[None]) -> DecodingPlan:
        fault = self.rejected.get(name) or fault_of(self.ranks, (found for found in chain(*checks)))
        if fault is not None:
            self.rejected[name] = fault
        return faster if fault is None else plan

    def _choose(self, network: Network, copied: float = 1.0) -> DecodingPlan:
        decoders = [("shared", SharedDecoder()), ("cached", CachedDecoder(mix=True))]
        decoders += [("cached", CachedDecoder(mix=False)), ("generate", GenerateDecoder())]
        candidates = [(name, exact_decoder(self.context, network, decoder)) for name, decoder in decoders]
        candidates.append(("uncached", unchecked(UncachedDecoder())))
        choice = choose(self.ranks, candidates, "rollout.decoder", self.wishes.decoder)
        if self.context.policy.network.routing is not None and not choice.value.records_experts:
            needs = "replay_routing needs the shared or the cached decoder"
            raise UnsupportedModelError(f"{needs}, and this run's is {choice}. Set replay_routing=False.")
        probe = Probe(self.context, network, Yardstick.of(network, with_gradient=False))
        probe.allow_for(choice.value)
        plan = self._with_weights(probe, DecodingPlan(choice, choice.value), copied)
        if self._has_kernels or self.wishes.attention == "triton":
            head = network.head
            check = checks.fused_sampler(self.context, head.vocabulary if isinstance(head, ModuleHead) else None)
            plan = self._tried(SAMPLER, plan, replace(plan, fused_sampler=True), check)
        if isinstance(plan.decoder, SharedDecoder):
            plan = self._with_capture(probe, self._with_fusion(probe, self._with_attention(probe, plan)))
        elif self.wishes.draft_tokens:
            self.rejected[DRAFTS] = "they need the shared decoder"
        return replace(plan, rejected=dict(self.rejected))

    @property
    def _has_kernels(self) -> bool:
        return self.context.policy.network.device.type in devices.KERNEL_DEVICES

    def _with_weights(self, probe: Probe, plan: DecodingPlan, copied: float) -> DecodingPlan:
        network = probe.network
        faster = replace(plan, products=True)
        plan = self._tried("prepared weights", plan, faster, self._decodes(probe, faster, Way(), Way(copied, True)))
        if network.device.type in graphs.RECORDERS and any(experts_of(network.layers)):
            faster = replace(plan, experts=True)
            plan = self._tried("the experts' kernels", plan, faster, self._decodes(probe, faster))
        wanted = self._has_kernels if self.wishes.fold_adapter is None else self.wishes.fold_adapter
        has_adapter = isinstance(self.context.policy.model, PeftModel)
        if wanted and has_adapter and plan.products and network.compute_dtype != torch.float32:
            faster = replace(plan, folds=True)
            plan = self._tried(FOLDED, plan, faster, self._decodes(probe, faster, Way(copied, True, True)))
        return plan

    def _with_attention(self, probe: Probe, plan: DecodingPlan) -> DecodingPlan:
        network = probe.network
        assert isinstance(plan.decoder, SharedDecoder)
        is_recurrent = plan.decoder.layers(network).traits.recurrent
        drafts = Drafts(self.wishes.draft_tokens or 0)
        if self.wishes.attention == "triton" or (self._has_kernels and self.wishes.attention == "auto"):
            with network.running(ROUTED):
                attention = Attention.of(network)  # in the dtypes that it will run in
            alone = checks.attention_kernel(attention, plan.decoder.page_size, 2, network.device)
            faster = plan.with_decoder(kernel=True)
            plan = self._tried(KERNEL, plan, faster, alone, self._decodes(probe, faster))
            if plan is not faster and self.wishes.attention == "triton":
                reason = self.rejected[KERNEL]
                raise UnsupportedModelError(f'{KERNEL.capitalize()} cannot run here: {reason}. Set attention="auto".')
            on_tensor_cores = self._has_kernels and network.compute_dtype.itemsize == 2
            if plan is faster and self.wishes.draft_tokens is None and on_tensor_cores and not is_recurrent:
                drafts = _default_drafts(network)
        if not drafts.most:
            return plan
        faster = plan.with_decoder(drafts=drafts)
        can_go_back = (fault for fault in [unless(not is_recurrent, "a recurrent state cannot take a guess back")])
        return self._tried(DRAFTS, plan, faster, can_go_back, self._decodes(probe, faster))

    def _with_fusion(self, probe: Probe, plan: DecodingPlan) -> DecodingPlan:
        if not self.wishes.compile:
            return plan
        assert isinstance(plan.decoder, SharedDecoder)
        whole = self.context.policy.network
        # A layer that finds its state by its own number would need a graph of its own.
        is_numbered = plan.decoder.layers(probe.network).traits.recurrent and whole.mixers is None
        modules = whole.mlps if is_numbered else whole.layers
        faster = plan.with_decoder(fused=FusedLayers(modules))
        return self._tried(FUSED, plan, faster, self._decodes(probe, faster))

    def _with_capture(self, probe: Probe, plan: DecodingPlan) -> DecodingPlan:
        capture = Capture()
        fault = fault_of(self.ranks, self._decodes(probe, plan.with_decoder(capture=capture)))
        return plan.with_decoder(capture=Capture(capture.obstacles, capture.failure or fault, warns=True))
