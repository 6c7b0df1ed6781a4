"""The paths of the update, chosen once. Each is checked on few layers, and then all together on the whole model."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import nn

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import UnsupportedModelError, require
from lightning_grpo.model import fusion
from lightning_grpo.model.head import FusedHead, Head, ModuleHead
from lightning_grpo.model.loading import fall_back_to_sdpa
from lightning_grpo.model.mixers import Mixers
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import kinds_of, probe_run, skippable_layers, without_layers
from lightning_grpo.model.routing import Routing
from lightning_grpo.ops import devices, varlen_attention
from lightning_grpo.ops.precision import exact_matmuls
from lightning_grpo.policy import checks, kernel_checks
from lightning_grpo.policy.checks import Yardstick, replayed_routing
from lightning_grpo.policy.choosing import Check, Choice, choose, fault_of, unchecked
from lightning_grpo.policy.layouts import Layout, PaddedLayout, SharedLayout
from lightning_grpo.records import Prompt
from lightning_grpo.settings import Paths

T = TypeVar("T")


@dataclass(frozen=True)
class Wishes:
    """What a run asks of its plan."""

    paths: Paths = field(default_factory=Paths)
    float32_head: bool = False
    replays_routing: bool = False


@dataclass(frozen=True)
class Plan:
    head: Head = field(default_factory=Head)
    layout: Layout = field(default_factory=PaddedLayout)
    routing: Routing | None = None
    fused: fusion.FusedUpdate | None = None
    mixers: Mixers | None = None
    takes_fla: bool = False
    can_slice_mlps: bool = False
    reads_token_index: bool = False  # it counts a token's place from the pack's start, whatever its position id
    choices: Mapping[str, Choice] = field(default_factory=dict)  # by the part, in words
    skipped: dict[nn.Module, int | None] = field(default_factory=dict)  # the layers that a check may leave out
    honest_gap: float = 0.0  # what rounding alone does to a token's log-prob
    conditions: Hashable = None  # it serves any later run for which these are the same

    def applied_to(self, network: Network) -> Network:
        parts = {"head": self.head, "routing": self.routing, "fused": self.fused, "mixers": self.mixers}
        flags = {"takes_fla": self.takes_fla, "packs_images": self.layout.images, "can_slice": self.can_slice_mlps}
        return network.variant(**parts, **flags)

    def with_choice(self, part: str, choice: Choice, **fields: object) -> "Plan":
        return replace(self, choices={**self.choices, part: choice}, **fields)  # type: ignore[arg-type]


def conditions_of(network: Network, wishes: Wishes) -> Hashable:
    ends = network.base.get_input_embeddings(), network.base.get_output_embeddings()
    wishes = replace(wishes, paths=replace(wishes.paths, compile_layers=None))
    settings = wishes, network.device, network.autocast, network.router_loss, network.own_attention
    return *settings, *ends, *kinds_of(network)


def on_few_layers(
    network: Network,
    skipped: dict[nn.Module, int | None],
    ranks: Ranks,
    choose_on: Callable[[Network], T],
    on_the_whole: Callable[[T], Check[None]],
) -> T:
    """What is chosen on few layers, if that then holds for the whole model. Otherwise what is chosen on all."""
    with without_layers(network, skipped) as few:
        chosen = choose_on(few)
    return chosen if not skipped or fault_of(ranks, on_the_whole(chosen)) is None else choose_on(network)


@dataclass
class Planner:
    """All of `ranks` must call each method."""

    network: Network
    wishes: Wishes
    ranks: Ranks
    in_step: bool  # with other ranks, in every pass
    yardstick: Callable[[Plan], Yardstick]

    def plan(self) -> Plan:
        network = Plan(can_slice_mlps=True).applied_to(self.network)
        plan = Plan()
        if (name := network.own_attention) not in ("eager", "sdpa"):
            attention = choose(self.ranks, [(name, checks.own_attention(network)), ("SDPA", unchecked(None))])
            plan = plan.with_choice("attention", attention)
            if attention.rejected:
                fall_back_to_sdpa(network.base)
        # The float32 comparisons that follow reuse the Triton kernels that a float32 pass compiles here.
        precision = exact_matmuls() if network.compute_dtype == torch.float32 else nullcontext()
        batch = [probe_run(network, 6, 3)]
        with torch.no_grad(), network.running(), precision:
            skipped = skippable_layers(network, lambda: checks.finite(PaddedLayout().logprobs(network, batch)))
        start = replace(plan, skipped=skipped)
        plan = on_few_layers(network, skipped, self.ranks, lambda few: self._paths(few, start), self._on_the_whole)
        if self.wishes.replays_routing:
            candidates = [("replayed", replayed_routing(plan.applied_to(network))), ("refused", unchecked(None))]
            routing = choose(self.ranks, candidates)
            if routing.value is None:
                raise UnsupportedModelError(f"With replay_routing, this model is {routing}. Set replay_routing=False.")
            plan = replace(plan, routing=routing.value)
        honest_gap = self.yardstick(plan).honest_gap if network.has_half_precision else 0.0
        return replace(plan, honest_gap=honest_gap, conditions=conditions_of(network, self.wishes))

    def _on_the_whole(self, plan: Plan, fuse: bool = False) -> Check[None]:
        network = plan.applied_to(self.network)
        if not fuse:
            network = network.sized(mlp_slice_tokens=64)
            if isinstance(network.head, FusedHead):  # the kernel has its own check, in the run's dtype
                network = network.variant(head=replace(network.head, compile=False))
        yield from self.yardstick(plan).check(network, plan.layout, fuse)
        if isinstance(plan.layout, PaddedLayout) and not fuse:  # which the yardstick is too
            yield from checks.causal(network)

    def _paths(self, network: Network, plan: Plan) -> Plan:
        if fault := fault_of(self.ranks, checks.causal(network)):
            raise UnsupportedModelError(fault)
        plan = self._with_head(network, plan)
        network = network.variant(head=plan.head)
        if network.router_loss:
            with torch.enable_grad(), network.running():
                found = PaddedLayout().run(network, [probe_run(network, 4, 2)]).router_loss
            require(isinstance(found, torch.Tensor), "This model returns no router loss. Set router_aux_loss_coef=0.")
        plan = self._with_layout(network, plan)
        slices = self._optional("sliced", checks.mlp_slices(network), "whole")
        return self._with_tile(network, plan.with_choice("MLPs", slices, can_slice_mlps=slices.value))

    def _optional(self, fast: str, check: Check[bool], plain: str) -> Choice[bool]:
        return choose(self.ranks, [(fast, check), (plain, unchecked(False))])

    def _with_head(self, network: Network, plan: Plan) -> Plan:
        hooked = [("fused", checks.hooked_head(network, True)), ("module", checks.hooked_head(network, False))]
        choice = choose(self.ranks, [*hooked, ("logits", unchecked(Head()))], "paths.head", self.wishes.paths.head)
        head = choice.value
        if self.wishes.float32_head:
            unhooked = f"float32_head needs the head apart from the model, but its path is {choice}. Unset it."
            require(isinstance(head, ModuleHead), unhooked)
            head = replace(head, float32=True)  # type: ignore[type-var]
        return plan.with_choice("head", choice, head=head)

    def _with_tile(self, network: Network, plan: Plan) -> Plan:
        wanted = self.wishes.paths.compile_head
        if wanted is None:
            wanted = network.device.type in devices.KERNEL_DEVICES
        if not (wanted and isinstance(plan.head, FusedHead)):
            return plan
        tile = self._optional("fused", kernel_checks.fused_tile(network, plan.head), "plain")
        return plan.with_choice("its tile", tile, head=replace(plan.head, compile=tile.value))

    def _unpacked_layouts(self, network: Network) -> list[tuple[str, Check[Layout]]]:
        return [("cached", checks.cached_layout(network, self.in_step)), ("padded", unchecked(PaddedLayout()))]

    def _with_layout(self, network: Network, plan: Plan) -> Plan:
        reads_token_index = False
        mixers = Mixers.of(network.base.config, self.network.layers)
        network = network.variant(mixers=mixers)

        def shared() -> Check[Layout]:
            nonlocal reads_token_index
            yield from checks.shared_layout(network)
            if mixers is not None:
                yield from checks.mixers(network)
            reads_token_index = True  # until the next check has passed
            yield from checks.places(network, 0)
            reads_token_index = False
            yield from kernel_checks.half_attention(network)
            return SharedLayout()

        candidates = [("shared", shared()), *self._unpacked_layouts(network)]
        layout = choose(self.ranks, candidates, "paths.layout", self.wishes.paths.layout)
        plan = plan.with_choice("layout", layout, layout=layout.value, reads_token_index=reads_token_index)
        if not isinstance(plan.layout, SharedLayout):
            return plan
        shares = mixers is None  # padding would change the states of a prompt that has begun
        if shares:
            prefixes = self._optional("shared across prompts", checks.prefixes(network), "shared within groups")
            plan = plan.with_choice("prefixes", prefixes)
            shares = prefixes.value
        plan = replace(plan, layout=SharedLayout(prefixes=shares), mixers=mixers)
        if network.device.type not in varlen_attention.VARLEN_DEVICES:
            return plan
        varlen = self._optional("in one call", kernel_checks.varlen(network), "by completion")
        return plan.with_choice("packs attend", varlen, layout=SharedLayout(prefixes=shares, varlen=varlen.value))

    def for_packs_of(self, plan: Plan, length: int) -> Plan:
        """Some models read a token's index only in long packs, and must then leave the shared layout."""
        with without_layers(plan.applied_to(self.network), plan.skipped) as few:
            fault = fault_of(self.ranks, checks.places(few, length))
        if fault is None:
            return plan
        layout = choose(self.ranks, self._unpacked_layouts(plan.applied_to(self.network)))
        layout = replace(layout, rejected={"shared": fault, **layout.rejected})
        fused = plan.fused if isinstance(plan.fused, fusion.FusedParts) else None
        return plan.with_choice("layout", layout, layout=layout.value, fused=fused, reads_token_index=True)

    def with_fusion(self, plan: Plan, whole_layers: bool) -> Plan:
        """Compiles whole layers if it may and can, and otherwise their parts."""
        plan = replace(plan, takes_fla=False)  # the comparison in float32 would tune its kernels again
        network = plan.applied_to(self.network)
        layers = fusion.FusedUpdate(network.layers)
        parts = fusion.FusedParts(fusion.parts_of(network.layers))

        def choose_on(few: Network) -> Plan:
            candidates: list[tuple[str, Check[fusion.FusedUpdate | None]]] = [
                ("fused", kernel_checks.fused_layers(few, plan.layout, layers, plan.routing is not None)),
                ("partly fused", kernel_checks.fused_parts(few, plan.layout, parts)),
                ("plain", unchecked(None)),
            ]
            choice = choose(self.ranks, candidates if whole_layers else candidates[1:])
            return plan.with_choice("layers", choice, fused=choice.value)

        def on_the_whole(fused: Plan) -> Check[None]:
            return unchecked(None) if fused.fused is None else self._on_the_whole(fused, fuse=True)

        return on_few_layers(network, plan.skipped, self.ranks, choose_on, on_the_whole)

    def with_fla(self, plan: Plan) -> Plan:
        """Its kernels are run only as training will run them."""

        def check() -> Check[bool]:
            with devices.first_launch(self.network.device):
                faults = list(self._on_the_whole(replace(plan, takes_fla=True), fuse=True))
            yield from faults
            return True

        choice = self._optional("by fla", check(), "by transformers' own code")
        return plan.with_choice("recurrences", choice, takes_fla=choice.value)

    def with_images(self, plan: Plan, prompts: list[Prompt]) -> Plan:
        """At the first prompts with images, which ranks need not meet together."""
        network = plan.applied_to(self.network)
        shortest = sorted(prompts, key=lambda prompt: len(prompt.ids))
        checks.check_images(network, plan.layout, shortest[0])
        if not isinstance(plan.layout, SharedLayout):
            return plan
        two = (shortest * 2)[:2]
        # Under FSDP2 the other ranks answer each pass with one through all layers.
        with without_layers(network, {} if self.in_step else plan.skipped) as few:
            choice = self._optional("share passes", checks.packed_images(few, plan.layout, two), "go alone")
        return plan.with_choice("prompts with images", choice, layout=replace(plan.layout, images=choice.value))
