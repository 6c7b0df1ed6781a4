"""The model in training, with the paths chosen for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_grpo.distributed import Ranks
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Precision, Uncast, settle_dtypes
from lightning_grpo.model.fusion import FusedParts
from lightning_grpo.model.head import FusedHead
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import nonzero_adapter
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy.checks import Yardstick
from lightning_grpo.policy.layouts import Layout, PaddedLayout, SharedLayout, split_into_micro_batches
from lightning_grpo.policy.plan import Plan, Planner, Wishes, conditions_of
from lightning_grpo.records import MicroBatch, Prompt, Sample, samples_in
from lightning_grpo.settings import Paths, Sizes

T = TypeVar("T")


class Policy(Uncast):
    """One whole copy of the model, as on a single device or under DDP. `ShardedPolicy` is the FSDP2 form."""

    sharded = False
    is_whole = True  # a forward pass needs no other rank
    shard_ranks = Ranks()  # those that share these weights, and so run every pass together

    def __init__(self, model: Any, sizes: Sizes, paths: Paths, precision: Precision, router_loss: bool) -> None:
        super().__init__()
        self.model = anatomy.uncompiled(model)
        self.network = Network(model, sizes, precision.autocast, router_loss)
        self.paths = paths
        self.plan = Plan()
        self.compiled: set[str] = set()  # "update", "decoding" and "fla", where this run repays compiling them
        self.trained_prompts: set[int] = set()  # their keys, from every stage and run behind these weights
        self.announced = ""  # the paths that the start-up has last printed
        self._wishes = Wishes()
        self._yardstick: tuple[int, Yardstick] | None = None  # with the version of the weights
        self._checked_length = 128
        self._checked_images = False

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def chosen(self) -> dict[str, str]:
        """The path of each part, with why it is not a faster one."""
        return {part: str(choice) for part, choice in self.plan.choices.items()}

    def forward(self, work: Callable[[], T]) -> T:
        """All work on the weights goes through here, where FSDP2 gathers those that no layer owns."""
        return work()

    def use_precision(self, precision: Precision) -> None:
        """For a later Trainer."""
        if not self.sharded:
            settle_dtypes(self.model, precision)
        if self.network.gathered_dtype in (None, precision.autocast):
            self.network.autocast = precision.autocast
        else:
            log.warning("This module was sharded to compute in %s, and keeps to that.", self.network.autocast)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    # The plan

    def _follow(self, plan: Plan) -> None:
        self.plan = plan
        self.network = plan.applied_to(self.network)

    def _planner(self, ranks: Ranks) -> Planner:
        return Planner(self.network, self._wishes, ranks, self.sharded, self.yardstick)

    def checking(self, work: Callable[[], T]) -> T:
        """Runs start-up checks, with an adapter that hides no fault. All ranks must call it."""
        with torch.inference_mode(False), torch.no_grad(), nonzero_adapter(self.model):
            return self.probe(work)

    def yardstick(self, plan: Plan) -> Yardstick:
        """Of the whole model. The checks of the update and of generation share it."""
        version = self.network.weights_version
        if self._yardstick is None or self._yardstick[0] != version:
            network = plan.applied_to(self.network).sized(mlp_slice_tokens=None)
            self._yardstick = version, Yardstick.of(network, with_gradient=not isinstance(plan.layout, PaddedLayout))
        return self._yardstick[1]

    def make_plan(self, ranks: Ranks, float32_head: bool = False, replays_routing: bool = False) -> None:
        """For a call of the Trainer. An earlier call's plan is kept if nothing that it rests on has changed."""
        self._wishes = Wishes(self.paths, float32_head, replays_routing)
        self._yardstick = None
        if not all(ranks.gather(self.plan.conditions == conditions_of(self.network, self._wishes))):
            self._follow(self.checking(self._planner(ranks).plan))
            self._checked_length = 128
            self._checked_images = False
        if self.paths.compile_layers is False:
            choices = {part: choice for part, choice in self.plan.choices.items() if part != "layers"}
            self._follow(replace(self.plan, fused=None, choices=choices))

    def fuse(self, ranks: Ranks) -> None:
        """Compiles the layers, unless they are. MLPs in slices allow only their parts."""
        slices = self.network.slices_mlps
        is_whole_fused = self.plan.fused is not None and not isinstance(self.plan.fused, FusedParts)
        if "layers" not in self.plan.choices or (slices and is_whole_fused):
            if ranks.rank == 0:
                log.info("Compiling the layers. To skip that, set paths.compile_layers=False.")
            self._follow(self.checking(partial(self._planner(ranks).with_fusion, self.plan, not slices)))

    def try_fla(self, ranks: Ranks) -> None:
        """Its kernels are chosen by timing, so a deterministic run does without."""
        if self.network.fla_sources and not self.plan.takes_fla and not torch.are_deterministic_algorithms_enabled():
            if ranks.rank == 0:
                log.info("fla tunes its kernels, which may take minutes.")
            self._follow(self.checking(partial(self._planner(ranks).with_fla, self.plan)))

    def run_beside_threads(self) -> None:
        """For a run whose rewards compute during the update, and so share torch's switches."""
        if self.network.vision is not None:  # a resume encodes its prompts in flight in other company
            self.network.vision.can_batch = False
        if isinstance(self.plan.head, FusedHead):
            self._follow(replace(self.plan, head=replace(self.plan.head, may_switch_precision=False)))

    def check_packs(self, samples: list[Sample]) -> None:
        """Checks a pack that is much longer than any before. A lone sequence has no offset to go wrong."""
        packs = [batch for batch in self.micro_batches(samples) if sum(map(len, batch)) > 1]
        length = self.shard_ranks.most(max(map(self.layout.tokens, packs), default=0))
        if isinstance(self.layout, SharedLayout) and length > self._checked_length:
            longer = max(2 * self._checked_length, length * 5 // 4)
            self._follow(self.probe(partial(self._planner(self.shard_ranks).for_packs_of, self.plan, longer)))
            self._checked_length = longer
            if not isinstance(self.layout, SharedLayout):
                log.warning("In packs of %d tokens, the layout is now %s.", length, self.chosen["layout"])

    def must_check_images(self, prompts: list[Prompt]) -> bool:
        return not self._checked_images and any(prompt.images is not None for prompt in prompts)

    def check_images(self, prompts: list[Prompt]) -> None:
        """Needs `inference()` around it."""
        if self.must_check_images(prompts):
            shown = [prompt for prompt in prompts if prompt.images is not None]
            self._follow(self._planner(Ranks()).with_images(self.plan, shown))
            self._checked_images = True
            if isinstance(self.layout, SharedLayout) and not self.layout.images:
                log.warning("Prompts with images %s.", self.chosen["prompts with images"])

    def micro_batches(self, samples: list[Sample]) -> list[MicroBatch]:
        network = self.network
        return split_into_micro_batches(samples, self.layout, network.sizes.micro_batch_tokens, network.rope.band)

    def inference(self, work: Callable[[], T]) -> T:
        """Runs any number of forward passes without gradients. All ranks must call it."""
        with torch.inference_mode(False), torch.no_grad():
            return work()

    def generation(self, work: Callable[[], T]) -> T:
        """As `inference`, for a rollout."""
        return self.inference(work)

    def gathered(self, layers: list[nn.Module]) -> AbstractContextManager[None]:
        """Inside `probe`: these layers need no other rank for a pass without gradients."""
        return nullcontext()

    def probe(self, work: Callable[[], T]) -> T:
        """Runs made-up work that is the same on all ranks, which must all call it."""
        return self(work)

    def evaluate(self, samples: list[Sample], temperature: float, entropy: bool = False) -> dict[Sample, TokenScores]:
        """Needs `inference()` around it."""
        results: dict[Sample, TokenScores] = {}
        with self.network.running(self.layout.attention, fuse=True):
            for batch in self.micro_batches(samples):
                scores = self.layout.run(self.network, batch).logprobs(self.network, batch, temperature, entropy)
                members = samples_in(batch)
                counts = [len(sample.targets) for sample in members]
                results.update(zip(members, scores.split(counts), strict=True))
        return results

    def accumulate(self, batches: list[MicroBatch], loss_of: Callable[[MicroBatch], Tensor]) -> None:
        """Adds the gradient of each micro-batch's loss to the weights'. All ranks must call it."""
        network = self.network
        network.vision.drop_gradients()
        last_use = {run[0].prompt: batch for batch in batches for run in batch}
        with torch.enable_grad(), network.running(self.layout.attention, fuse=True), self._in_step(len(batches)):
            for batch in batches:
                self._backward(partial(loss_of, batch))
                for prompt in (prompt for prompt, last in last_use.items() if last is batch):
                    network.vision.backward(prompt)

    def _in_step(self, passes: int) -> AbstractContextManager[None]:
        return nullcontext()

    def _backward(self, work: Callable[[], Tensor]) -> None:
        loss = self(work)
        if loss.requires_grad:  # not so for a text prompt when only the tower is trained
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward()

    def sync_loss(self) -> Tensor:
        """A zero whose backward pass makes DDP reduce, once, and gives zeros to any weight that went unused."""
        return torch.stack([parameter.flatten()[:0].sum() for parameter in self.trainable().values()]).sum()
